"""Routing, the load-balancing losses and the selection bias's update."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _C, _device
from ._arguments import MOST_CHOICES, check_count, check_tensor
from ._call import Results
from ._operator import Operator
from ._tensors import indices, per_token, real_dtype, restore, vectors
from ._torch_private import needs_dispatcher

Score = Literal["softmax", "sigmoid", "sqrt_softplus", "identity"]
GroupScore = Literal["top2", "max"]
Order = Literal["score", "id"]


class Routing(NamedTuple):
    top_k: int
    score: str
    weighting: bool  # true: as scored, not renormalised
    scale: float
    groups: int
    keep_groups: int
    group_score: str
    order: str
    bias: Tensor | None
    given_ids: Tensor | None


def make_routing(
    k: int,
    score: str,
    renormalize: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    keep_groups: int,
    group_score: str,
    order: str,
    ids: Tensor | None,
) -> Routing:
    for name, count in ("k", k), ("groups", groups), ("keep_groups", keep_groups):
        check_count(name, count, 2**31 - 1)
    if isinstance(bias, Tensor):
        bias = bias.float().contiguous()
    return Routing(
        k, score, not renormalize, scale, groups, keep_groups, group_score, order, bias, ids
    )


class _RouteArgs(NamedTuple):
    logits: Tensor
    live_tokens: Tensor | None
    routing: Routing
    py_dtype: torch.dtype
    py_id_dtype: torch.dtype


def _route_results(args: _RouteArgs) -> Results:
    shape = (args.logits.shape[0], args.routing.top_k)
    return {"weights": (shape, args.py_dtype), "ids": (shape, args.py_id_dtype)}


_route = Operator(
    "moe_route_forward",
    _RouteArgs,
    _route_results,
    differentiable=("logits", "weights"),
    keeps=("ids",),
    forgets=("routing.bias",),
)


@functools.lru_cache(maxsize=64, typed=True)
def _options(dtype: torch.dtype, id_dtype: torch.dtype, k: int, *routing: Any) -> bytes:
    check_count("k", k, MOST_CHOICES)  # as the outputs are allocated before the library sees k
    weights, ids = (torch.empty(0, dtype=kind, device="meta") for kind in (dtype, id_dtype))
    fields = {"routing": make_routing(k, *routing), "weights": weights, "ids": ids}
    return _C.route_options(_route.entry, fields)


def _route_directly(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    dtype: torch.dtype,
    id_dtype: torch.dtype,
    options: bytes,
) -> tuple[Tensor, Tensor] | None:
    """Routing a few tokens takes a GPU less time than `_route` spends in Python.

    None leaves the call to `_route`, which converts operands, finds a workspace, or raises.
    """
    place, tokens = logits.device, logits.shape[0]
    device = _device.find(place, "logits")
    weights, ids = device.matrices(tokens, k, dtype, id_dtype)
    stream, threads = device.stream_and_threads()
    is_done = _C.route(
        device.handle,
        place,
        stream,
        threads,
        options,
        logits,
        bias,
        weights.data_ptr(),
        ids.data_ptr(),
    )
    return (weights, ids) if is_done else None


def route(
    logits: Tensor,
    k: int,
    score: Score = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    group_score: GroupScore = "top2",
    order: Order = "score",
    ids: Tensor | None = None,
    live_tokens: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    id_dtype: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:
    """Chooses k experts for each token of `logits` [..., E]. Returns weights and ids, [..., k].

    - `score`: the function that turns logits into scores.
    - `renormalize`, `scale`: the chosen scores are divided by their sum, and multiplied by `scale`.
    - `bias`: [E], added to the scores to choose the experts, but not to weight them.
    - `groups`, `keep_groups`: divides the experts into equal groups, and chooses only from the best
      `keep_groups` of them. `group_score` judges a group by its two best scores or by its best.
    - `order`: lists a token's experts by falling score or by rising id.
    - `ids`: uses these experts instead of choosing.
    - `live_tokens`: a count on the device. Later tokens get id -1 and weight 0.
    - `dtype`: may be the logits' type. By default the weights are fp32, or fp64 for fp64 logits.
    """
    is_plain = ids is None and live_tokens is None and not needs_dispatcher(logits)
    if is_plain and logits.ndim == 2 and not logits.requires_grad:
        dtype = dtype or real_dtype(logits.dtype)
        try:
            options = _options(
                dtype, id_dtype, k, score, renormalize, scale, None,
                groups, keep_groups, group_score, order, None,
            )  # fmt: skip
        except (TypeError, ValueError):
            pass  # the long way says why
        else:
            if routed := _route_directly(logits, bias, k, dtype, id_dtype, options):
                return routed

    flat = vectors("logits", logits)
    given = None if ids is None else per_token("ids", ids, logits)
    routing = make_routing(
        k, score, renormalize, scale, bias, groups, keep_groups, group_score, order, given
    )
    dtype = dtype or real_dtype(flat.dtype)
    weights, chosen = _route(
        _RouteArgs(flat, indices("live_tokens", live_tokens), routing, dtype, id_dtype)
    )
    if flat is logits:
        return weights, chosen
    return restore(weights, logits), restore(chosen, logits)


class _LossesArgs(NamedTuple):
    logits: Tensor
    counts: Tensor | None
    live_tokens: Tensor | None
    top_k: int
    score: str


def _losses_results(args: _LossesArgs) -> Results:
    name = "z_loss" if args.counts is None else "balance_loss"
    return {name: ((1,), real_dtype(args.logits.dtype))}


_losses = Operator(
    "moe_losses_forward",
    _LossesArgs,
    _losses_results,
    differentiable=("logits", "balance_loss", "z_loss"),
)


def balance_loss(
    logits: Tensor,
    counts: Tensor,
    k: int,
    score: Score = "softmax",
    live_tokens: Tensor | None = None,
) -> Tensor:
    """E times the sum over experts of their share of slots times their mean normalised score.

    It is 1 when the load is even; transformers reports k times this. `counts` [E] are the slots
    of each expert before any dropping.
    """
    check_tensor("counts", counts)
    check_count("k", k)
    args = _LossesArgs(
        vectors("logits", logits),
        indices("counts", counts),
        indices("live_tokens", live_tokens),
        k,
        score,
    )
    return _losses(args)[0].view(())


def z_loss(logits: Tensor, live_tokens: Tensor | None = None) -> Tensor:
    """The mean over tokens of the squared log-sum-exp of their logits."""
    args = _LossesArgs(
        vectors("logits", logits), None, indices("live_tokens", live_tokens), 0, "softmax"
    )
    return _losses(args)[0].view(())


@torch.library.custom_op("libmoe::update_bias", mutates_args=("bias",))
def _update_bias(bias: Tensor, counts: Tensor, rate: float) -> None:
    operands = {"bias": bias, "counts": counts.contiguous(), "rate": rate}
    _device.find(bias.device, "bias").run(_C.entries["moe_bias_update"], {}, operands)


def update_bias(bias: Tensor, counts: Tensor, rate: float) -> None:
    """Balances load with no loss: adds rate * sign(mean(counts) - counts) to the fp32 `bias`."""
    check_tensor("bias", bias)
    check_tensor("counts", counts)
    if counts.device != bias.device:  # with a meta tensor, PyTorch would skip the update
        raise ValueError(f"counts: expected a tensor on {bias.device}, got one on {counts.device}")
    with torch.no_grad():
        _update_bias(bias, counts, rate)
