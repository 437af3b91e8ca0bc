"""The forward of transformers' experts modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._activation import Activation
from .._experts import experts
from .._plan import plan
from .._routing import route
from .._rows import combine, grouped_linear
from .._tensors import restore
from .._weights import Fp8, LoRA, Mxfp4, Weight
from .packed import weight_of
from .recognition import activation_of, function_of

NAME = "libmoe"

# By parameter: two stacks whose product is an update to it.
Adapters = dict[str, tuple[Tensor, Tensor]]


def _adapted(
    weight: Tensor | Mxfp4 | Fp8, name: str, adapters: Adapters | None, is_transposed: bool
) -> Weight:
    if not adapters or name not in adapters:
        return weight
    left, right = adapters[name]
    return LoRA(weight, left.mT, right.mT) if is_transposed else LoRA(weight, right, left)


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    parameters: tuple[Weight, Weight, Tensor | None, Tensor | None],
    activation: Activation | None,
    own_activation: Callable[[Tensor], Tensor],
    weight_on_input: bool = False,
) -> Tensor:
    """Calls the module's own activation between the two GEMMs if the library does not have it."""
    first, down, first_bias, down_bias = parameters
    base = down.base if isinstance(down, LoRA) else down
    tokens = x
    if isinstance(base, Tensor) and not torch.is_autocast_enabled(x.device.type):
        tokens = x.to(base.dtype)
    if activation is not None:
        y = experts(tokens, ids, weights, *parameters, activation, weight_on_input=weight_on_input)
        return y.to(x.dtype)
    order = plan(ids, (base if isinstance(base, Tensor) else base.scales).shape[0])
    before, after = (weights, None) if weight_on_input else (None, weights)
    z = grouped_linear(tokens, first, order, first_bias, weights=before, x_at="token")
    rows = grouped_linear(own_activation(z), down, order, down_bias)
    return restore(combine(rows, order, after).flatten(0, -2), x).to(x.dtype)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    """What `experts_implementation="libmoe"` runs."""
    first, down = [
        _adapted(weight_of(module, name), name, adapters, module.is_transposed)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    ]
    first_bias = down_bias = None
    if module.has_bias:
        first_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        down_bias = module.down_proj_bias
    parameters = (first, down, first_bias, down_bias)
    own = module._apply_gate if module.has_gate else module.act_fn
    return _run(hidden_states, top_k_index, top_k_weights, parameters, activation_of(module), own)


def llama4_experts_forward(
    module: Any,
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    def own(z: Tensor) -> Tensor:
        gate, up = z.chunk(2, dim=-1)
        return torch.mul(module.act_fn(gate), up)

    first, down = [
        _adapted(getattr(module, name).mT, name, adapters, True)
        for name in ("gate_up_proj", "down_proj")
    ]
    parameters = (first, down, None, None)
    return _run(hidden_states, ids, weights, parameters, function_of(module.act_fn), own, True)


def llama4_block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers sends every token to every expert, with a weight of zero for most."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    weights, ids = route(scores, block.top_k, "identity", renormalize=False)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits
