"""The stages between tokens and rows: dispatch, the grouped GEMM and combine."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ._arguments import check_choice
from ._call import Results
from ._operator import Operator
from ._plan import Plan, PlanArrays, arrays_of
from ._tensors import indices, matrix, per_token, restore, vectors
from ._weights import Projection, Weight, make_projection


class _DispatchArgs(NamedTuple):
    x: Tensor
    plan: PlanArrays


def _dispatch_results(args: _DispatchArgs) -> Results:
    assert args.plan.row_to_slot is not None
    return {"rows": ((args.plan.row_to_slot.shape[0], args.x.shape[1]), args.x.dtype)}


_dispatch = Operator(
    "moe_dispatch_forward",
    _DispatchArgs,
    _dispatch_results,
    differentiable=("x", "rows"),
    forgets=("x",),
)


def dispatch(x: Tensor, plan: Plan) -> Tensor:
    """Copies each token of x [..., H] to its rows. Returns [rows, H], with zeros in unused rows."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan: expected a Plan, got {type(plan)}")
    return _dispatch(_DispatchArgs(vectors("x", x), arrays_of(plan)))[0]


class _CombineArgs(NamedTuple):
    rows: Tensor
    index: Tensor  # type: ignore[assignment]
    weights: Tensor | None
    distinct: bool


def _combine_results(args: _CombineArgs) -> Results:
    return {"y": ((args[1].shape[0], args.rows.shape[1]), args.rows.dtype)}


_combine = Operator(
    "moe_combine_forward", _CombineArgs, _combine_results, differentiable=("rows", "weights", "y")
)


def combine(
    rows: Tensor, index: Tensor | Plan, weights: Tensor | None = None, *, distinct: bool = False
) -> Tensor:
    """y[t] = the sum over j of weights[t, j] * rows[index[t, j]], from rows [R, H].

    A slot whose index is outside [0, R) or whose weight is zero is skipped. `distinct` promises
    that no two other slots name one row, which makes backward faster. A plan stands for its
    `slot_to_row` and that promise.
    """
    if isinstance(index, Plan):
        index, distinct = index.slot_to_row, True
    slots = matrix("index", index)
    scale = None if weights is None else per_token("weights", weights, index)
    args = _CombineArgs(vectors("rows", rows), slots, scale, distinct)
    return restore(_combine(args)[0], weights if weights is not None and index.ndim == 2 else index)


class _ProductArgs(NamedTuple):
    rows: Tensor
    index: Tensor  # type: ignore[assignment]
    d_y: Tensor


def _product_results(args: _ProductArgs) -> Results:
    return {"product": ((*args[1].shape, args.rows.shape[1]), args.rows.dtype)}


_product = Operator("moe_product_build", _ProductArgs, _product_results)


def combine_product(rows: Tensor, index: Tensor, d_y: Tensor) -> Tensor:
    """Paddle's unreduced weight gradient, d_y[t] * rows[index[t, j]], as [T, k, H].

    It is a piece of a backward pass, and has no gradient of its own.
    """
    flat = vectors("d_y", d_y)
    return _product(_ProductArgs(vectors("rows", rows), per_token("index", index, d_y), flat))[0]


class _GemmArgs(NamedTuple):
    x: Tensor
    weights: Tensor | None
    projection: Projection
    plan: PlanArrays | None
    in_at: str
    out_at: str
    py_dtype: torch.dtype | None


def _gemm_results(args: _GemmArgs) -> Results:
    rows = args.x.shape[0]
    if args.in_at == "token" and args.plan is not None and args.plan.slot_to_row is not None:
        rows = rows * args.plan.slot_to_row.shape[1]
    shape = args.projection.weight.shape
    return {"out": ((rows, shape[-2] if len(shape) > 1 else 0), args.py_dtype or args.x.dtype)}


_gemm = Operator(
    "moe_gemm_forward",
    _GemmArgs,
    _gemm_results,
    differentiable=("x", "weights", "parameters", "out"),
    casts=("x", "parameters"),
)


def grouped_linear(
    x: Tensor,
    weight: Weight,
    plan: Plan | Tensor | None,
    bias: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    x_at: Literal["row", "slot", "token"] = "row",
    out_at: Literal["row", "slot"] = "row",
    dtype: torch.dtype | None = None,
    accumulate_into: Tensor | None = None,
) -> Tensor:
    """weights[s] * (weight[e] @ x + bias[e]) for each slot s of expert e, as [T*k, out].

    `weight` is [E, out, in]. `x_at` and `out_at` say how the vectors are ordered: sorted by
    expert, by slot, or one for each token. Absent slots give zeros. From rows to rows, `plan` may
    be just the offsets [E + 1]; with None, `weight` is one matrix [out, in] and the result has x's
    leading dimensions. `dtype` may ask for an fp32 result from 16-bit operands. With
    `accumulate_into`, shaped as `weight` and in its type or fp32, backward adds the weight's
    gradient there and gives autograd none. The weight must still require a gradient.
    """
    flat, arrays = vectors("x", x), None
    if not isinstance(plan, Plan) and (x_at != "row" or out_at != "row"):
        raise ValueError("plan: x_at and out_at need a Plan, unless both are 'row'")
    check_choice("out_at", out_at, ("row", "slot"))
    if isinstance(plan, Plan):
        arrays, rows = arrays_of(plan), plan.row_to_slot.shape[0]
        if x_at == "row" and flat.shape[0] != rows:
            raise ValueError(
                f"x: expected the plan's {rows} rows, got {flat.shape[0]}; is x_at right?"
            )
    elif plan is not None:
        arrays = PlanArrays(indices("plan", plan), None, None, False)
    scale = None
    if weights is not None:
        scale = per_token("weights", weights, x if x_at == "token" or plan is None else flat)
    projection = make_projection("weight", weight, bias, accumulate_into, x)
    out = _gemm(_GemmArgs(flat, scale, projection, arrays, x_at, out_at, dtype))[0]
    return restore(out, x) if plan is None else out
