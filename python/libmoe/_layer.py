"""The whole layer: router, routing, experts and shared expert."""

from typing import Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._activation import Activation
from ._arguments import check_tensor
from ._call import Results
from ._experts import GateUp, Mlp, OneOrTwo, make_mlp
from ._own_buffers import run_with_buffers
from ._plan import Capacity, Keep, make_capacity
from ._routing import GroupScore, Order, Routing, Score, make_routing
from ._staging import StagedOperator
from ._tensors import indices, per_token, real_dtype, restore, vectors
from ._weights import Projection, Weight


class SharedExpert(NamedTuple):
    """An expert that every token visits: `gate_up` [2I, H] or a pair, and `down` [H, I]."""

    gate_up: GateUp
    down: Weight
    gate_up_bias: OneOrTwo | None = None
    down_bias: Tensor | None = None
    gate: Tensor | None = None
    """[1, H]: its output is multiplied by sigmoid(gate @ x)."""
    activation: str | Activation | None = None
    """By default, that of the routed experts."""


class LayerRouting(NamedTuple):
    """What a layer's router did. Only the logits carry a gradient."""

    logits: Tensor
    ids: Tensor
    weights: Tensor
    counts: Tensor
    """[E]: each expert's slots, before any dropping."""


class _LayerArgs(NamedTuple):
    x: Tensor
    router: Projection
    routing: Routing
    experts: Mlp
    shared: Mlp | None
    shared_gate: Projection | None
    live_tokens: Tensor | None
    capacity: Capacity | None
    weight_on_input: bool
    py_reports: bool


def _layer_results(args: _LayerArgs) -> Results:
    results: Results = {"y": (args.x.shape, args.x.dtype)}
    if args.py_reports:
        tokens, experts = args.x.shape[0], args.router.weight.shape[0]
        real, slots = real_dtype(args.x.dtype), (tokens, args.routing.top_k)
        results["logits"] = ((tokens, experts), real)
        results["ids"] = (slots, torch.int64)
        results["weights"] = (slots, real)
        results["counts"] = ((experts,), torch.int32)
    return results


_layer = StagedOperator(
    "moe_layer_forward",
    _LayerArgs,
    _layer_results,
    top_k=lambda args: args.routing.top_k,
    defers_d_x=lambda args: False,
    differentiable=("x", "parameters", "y", "logits"),
    keeps=("saved",),
    forgets=("routing.bias",),
    casts=("x", "parameters"),
    per_token=("x", "routing.given_ids"),
)


class LayerOptions(TypedDict, total=False):
    """The keywords of `layer`, for type checkers."""

    router_bias: Tensor | None
    gate_up_bias: OneOrTwo | None
    down_bias: Tensor | None
    activation: str | Activation
    shared: SharedExpert | None
    score: Score
    renormalize: bool
    scale: float
    selection_bias: Tensor | None
    groups: int
    keep_groups: int
    group_score: GroupScore
    order: Order
    ids: Tensor | None
    weight_on_input: bool
    capacity: int | None
    keep: Keep
    live_tokens: Tensor | None
    out: Tensor | None
    workspace: Tensor | None


@overload
def layer(
    x: Tensor,
    router: Tensor,
    gate_up: GateUp,
    down: Weight,
    k: int,
    *,
    return_routing: Literal[False] = False,
    **options: Unpack[LayerOptions],
) -> Tensor: ...


@overload
def layer(
    x: Tensor,
    router: Tensor,
    gate_up: GateUp,
    down: Weight,
    k: int,
    *,
    return_routing: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Tensor, LayerRouting]: ...


def layer(
    x: Tensor,
    router: Tensor,
    gate_up: GateUp,
    down: Weight,
    k: int,
    *,
    return_routing: bool = False,
    router_bias: Tensor | None = None,
    gate_up_bias: OneOrTwo | None = None,
    down_bias: Tensor | None = None,
    activation: str | Activation = "swiglu",
    shared: SharedExpert | None = None,
    score: Score = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    group_score: GroupScore = "top2",
    order: Order = "score",
    ids: Tensor | None = None,
    weight_on_input: bool = False,
    capacity: int | None = None,
    keep: Keep = "lowest_slot",
    live_tokens: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor | tuple[Tensor, LayerRouting]:
    """`route` on the fp32 logits x @ router.T + router_bias, then `experts`, plus `shared`.

    `router` is [E, H]. The other options are those of `route`, whose `bias` is `selection_bias`
    here, and of `experts`. `return_routing` adds what the losses and the statistics need.
    """
    check_tensor("router", router)
    shared_mlp = shared_gate = None
    if shared is not None:
        if not isinstance(shared, SharedExpert):
            raise TypeError(f"shared: expected a SharedExpert, got {type(shared)}")
        function = activation if shared.activation is None else shared.activation
        biases = shared.gate_up_bias, shared.down_bias
        shared_mlp = make_mlp(x, shared.gate_up, shared.down, *biases, function, scope="shared.")
        shared_gate = None if shared.gate is None else Projection(shared.gate, None)
    args = _LayerArgs(
        vectors("x", x),
        Projection(router, router_bias),
        make_routing(
            k,
            score,
            renormalize,
            scale,
            selection_bias,
            groups,
            keep_groups,
            group_score,
            order,
            None if ids is None else per_token("ids", ids, x),
        ),
        make_mlp(x, gate_up, down, gate_up_bias, down_bias, activation),
        shared_mlp,
        shared_gate,
        indices("live_tokens", live_tokens),
        make_capacity(capacity, keep),
        weight_on_input,
        return_routing,
    )
    if out is None and workspace is None:
        outputs = _layer(args)
    else:
        outputs = run_with_buffers(_layer, args, x, out, workspace)
    y = restore(outputs[0], x) if out is None else out
    if not return_routing:
        return y
    logits, chosen, weights = [restore(output, x) for output in outputs[1:4]]
    return y, LayerRouting(logits, chosen, weights, outputs[4])
