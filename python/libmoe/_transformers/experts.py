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
from .recognition import activation_of, function_of

NAME = "libmoe"


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    activation: Activation | None,
    own_activation: Callable[[Tensor], Tensor],
    weight_on_input: bool = False,
) -> Tensor:
    """Calls the module's own activation between the two GEMMs if the library does not have it."""
    first, down, first_bias, down_bias = parameters
    tokens = x if torch.is_autocast_enabled(x.device.type) else x.to(first.dtype)
    if activation is not None:
        y = experts(tokens, ids, weights, *parameters, activation, weight_on_input=weight_on_input)
        return y.to(x.dtype)
    order = plan(ids, down.shape[0])
    before, after = (weights, None) if weight_on_input else (None, weights)
    z = grouped_linear(tokens, first, order, first_bias, weights=before, x_at="token")
    rows = grouped_linear(own_activation(z), down, order, down_bias)
    return restore(combine(rows, order, after).flatten(0, -2), x).to(x.dtype)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What `experts_implementation="libmoe"` runs."""
    first, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if module.is_transposed:
        first, down = first.mT, down.mT
    first_bias = down_bias = None
    if module.has_bias:
        first_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        down_bias = module.down_proj_bias
    parameters = (first, down, first_bias, down_bias)
    own = module._apply_gate if module.has_gate else module.act_fn
    return _run(hidden_states, top_k_index, top_k_weights, parameters, activation_of(module), own)


def llama4_experts_forward(
    module: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    def own(z: Tensor) -> Tensor:
        gate, up = z.chunk(2, dim=-1)
        return torch.mul(module.act_fn(gate), up)

    parameters = (module.gate_up_proj.mT, module.down_proj.mT, None, None)
    return _run(hidden_states, ids, weights, parameters, function_of(module.act_fn), own, True)


def llama4_block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers sends every token to every expert, with a weight of zero for most."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    weights, ids = route(scores, block.top_k, "identity", renormalize=False)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits
