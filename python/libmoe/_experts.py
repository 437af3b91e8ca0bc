"""The experts, with ids and weights given."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._activation import Activation, resolve
from ._arguments import check_tensor
from ._call import Results
from ._own_buffers import run_with_buffers
from ._parallel import ExpertParallel, Group, as_parallel, prepare_slots, run_in_parallel
from ._plan import Capacity, Keep, make_capacity, within_capacity
from ._staging import StagedOperator
from ._tensors import indices, per_token, restore, vectors
from ._torch_private import never_compiled
from ._weights import Projection, Weight, make_projection

GateUp = Weight | tuple[Weight, Weight]
OneOrTwo = Tensor | tuple[Tensor, Tensor]


class Mlp(NamedTuple):
    gate_up: Projection
    up: Projection | None
    down: Projection
    activation: Activation


def _pair(name: str, value: object, which: str) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name}: expected a pair, {which}")
    return value[0], value[1]


def make_mlp(
    x: Tensor,
    gate_up: GateUp,
    down: Weight,
    gate_up_bias: OneOrTwo | None,
    down_bias: Tensor | None,
    activation: str | Activation,
    sums: tuple[OneOrTwo, Tensor] | None = None,
    scope: str = "",
) -> Mlp:
    gate_up_sum, down_sum = _pair("accumulate_into", sums, "for gate_up and down")
    last = make_projection(scope + "down", down, down_bias, down_sum, x)
    name, function = scope + "gate_up", resolve(activation)
    if not isinstance(gate_up, (tuple, list)):
        if isinstance(gate_up_bias, tuple) or isinstance(gate_up_sum, tuple):
            raise TypeError(f"{name}: is one tensor, so its bias and its sum may not be pairs")
        first = make_projection(name, gate_up, gate_up_bias, gate_up_sum, x)
        return Mlp(first, None, last, function)
    weights = _pair(name, gate_up, "the gate and up")
    biases = _pair(name + "_bias", gate_up_bias, "as gate_up is")
    totals = _pair("accumulate_into[0]", gate_up_sum, "as gate_up is")
    gate, up = [
        make_projection(f"{name}[{i}]", weights[i], biases[i], totals[i], x) for i in range(2)
    ]
    return Mlp(gate, up, last, function)


class ExpertsArgs(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: Mlp
    expert_map: Tensor | None
    live_tokens: Tensor | None
    capacity: Capacity | None
    weight_on_input: bool


def _experts_results(args: ExpertsArgs) -> Results:
    return {"y": (args.x.shape, args.x.dtype)}


_experts = StagedOperator(
    "moe_experts_forward",
    ExpertsArgs,
    _experts_results,
    top_k=lambda args: args.ids.shape[1],
    defers_d_x=lambda args: not args.weight_on_input,  # or the weights' gradient needs its GEMM
    differentiable=("x", "weights", "parameters", "y"),
    keeps=("saved",),
    casts=("x", "parameters"),
    per_token=("x", "ids", "weights"),
)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: GateUp,
    down: Weight,
    gate_up_bias: OneOrTwo | None = None,
    down_bias: Tensor | None = None,
    activation: str | Activation = "swiglu",
    *,
    weight_on_input: bool = False,
    capacity: int | None = None,
    keep: Keep = "lowest_slot",
    expert_map: Tensor | None = None,
    live_tokens: Tensor | None = None,
    accumulate_into: tuple[OneOrTwo, Tensor] | None = None,
    group: Group | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts: x [..., H] with ids and weights [..., k].

    `gate_up` is [E, 2I, H], or a pair of [E, I, H], or [E, I, H] if the activation has no gate;
    `down` is [E, H, I]. Pass `.mT` views of weights that are stored the other way round. Each
    weight may also be a quantised one or a `LoRA`. An id outside [0, E) is absent.
    `weight_on_input` weights the experts' input, as Llama-4 does. `accumulate_into` is that of
    `grouped_linear`, for gate_up and down. The other options are those of `plan`.

    With `group`, a process group or an `ExpertParallel`, the ids count every rank's experts and the
    weights are this rank's own. Every rank must make the call, and its backward.

    For inference without a group, `out` takes the result, and `workspace` is a contiguous tensor of
    at least `workspace_size` bytes for the call's temporaries. With both, nothing is allocated.
    """
    has_buffers = out is not None or workspace is not None
    mlp = gate_up, down, gate_up_bias, down_bias, activation, accumulate_into
    given = x, ids, weights, mlp, expert_map, live_tokens, capacity, keep, weight_on_input
    if group is not None:
        make_args = _refuse_buffers if has_buffers else partial(_make_args, *given)
        return restore(in_parallel(as_parallel(group), (down, x), make_args), x)
    if not has_buffers:
        return restore(_experts(_make_args(*given))[0], x)
    y = run_with_buffers(_experts, _make_args(*given), x, out, workspace)[0]
    return restore(y, x) if out is None else out


def _make_args(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    mlp: tuple[Any, ...],
    expert_map: Tensor | None,
    live_tokens: Tensor | None,
    capacity: int | None,
    keep: Keep,
    weight_on_input: bool,
) -> ExpertsArgs:
    """Not a closure in `experts`, whose cells would add a microsecond to every call."""
    return ExpertsArgs(
        vectors("x", x),
        per_token("ids", ids, x),
        per_token("weights", weights, x),
        make_mlp(x, *mlp),
        indices("expert_map", expert_map),
        indices("live_tokens", live_tokens),
        make_capacity(capacity, keep),
        weight_on_input,
    )


def _refuse_buffers() -> ExpertsArgs:
    raise ValueError("group: cannot be combined with out or workspace")


def _check_sums(leaves: list[Any]) -> None:
    """The library would do so only in backward, when the other ranks can no longer be told."""
    for i, j in _experts.sum_of.items():
        weight, total = leaves[i], leaves[j]
        if total is None:
            continue
        check_tensor("accumulate_into", total)
        types = leaves[0].dtype, torch.float32
        if (total.shape, total.device) != (weight.shape, weight.device) or total.dtype not in types:
            raise ValueError(
                f"accumulate_into: expected the shape and device of {_experts.arguments[i]}, "
                f"in {types[0]} or fp32"
            )


@never_compiled
def in_parallel(
    parallel: ExpertParallel,
    operands: tuple[object, ...],
    make_args: Callable[[], ExpertsArgs],
    capacity: tuple[Tensor, Keep] | None = None,
) -> Tensor:
    """Every rank hears of it if `make_args` fails on one. `operands` hint at the device, and
    `capacity` is one that only the device knows."""
    with parallel._before_exchange(*operands):
        args = make_args()
        if args.expert_map is not None:
            raise ValueError("expert_map: with a group, give ExpertParallel a placement instead")
        down = args.experts.down.weight
        if down.device != args.x.device:
            raise ValueError(f"x: expected a tensor on {down.device}, got one on {args.x.device}")
        slots, held = prepare_slots(parallel, args.x, args.ids, args.weights), len(down)
        leaves = _experts.schema.flatten(args._replace(x=slots[0]))
        _check_sums(leaves)

    def local(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if capacity is not None:
            ids = within_capacity(ids, weights, held, *capacity)
        return _experts(args._replace(x=x, ids=ids, weights=weights, live_tokens=None))[0]

    trainable = [leaves[i] for i in _experts.trainable if leaves[i] is not None]
    return run_in_parallel(parallel, slots, args.live_tokens, trainable, held, local)
