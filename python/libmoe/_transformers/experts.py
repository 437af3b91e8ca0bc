"""The forward of transformers' experts modules."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._activation import Activation, activate
from .._experts import GateUp, experts
from .._plan import plan
from .._routing import route
from .._rows import combine, grouped_linear
from .._tensors import restore
from .._torch_private import constant
from .._weights import LoRA
from .activations import activation_of
from .crossing import cross, stays_on_cpu
from .interface import eager_forward, unknown_flag
from .invariance import invariant_linears
from .packed import is_quantised, plain_weight, weight_of

OWN_ACTIVATION = ", with its own activation between the GEMMs"

# By parameter: two stacks whose product is an update to it.
Adapters = dict[str, tuple[Tensor, Tensor]]


def _adapted(weight: Any, name: str, adapters: Adapters | None, is_transposed: bool) -> Any:
    if not adapters or name not in adapters:
        return weight
    left, right = adapters[name]
    a, b = (left.mT, right.mT) if is_transposed else (right, left)
    if isinstance(weight, tuple):
        halves = b.chunk(2, 1)
        return LoRA(weight[0], a, halves[0]), LoRA(weight[1], a, halves[1])
    return LoRA(weight, a, b)


@constant
def _say(message: str) -> None:
    """Python shows each message once."""
    warnings.warn(message, stacklevel=1)


def _has_full_update(module: Any) -> bool:
    """PEFT adds it as a parametrisation, for the length of a call."""
    return "parametrizations" in module._modules and any(
        type(part).__module__.startswith("peft.") for part in module.parametrizations.modules()
    )


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    parameters: tuple[GateUp, Any, Any, Tensor | None],
    activation: Activation | Callable[[Tensor], Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """The general path calls the module's own activation, or its norm, between our kernels."""
    first, down, first_bias, down_bias = parameters
    bases = [weight.base if isinstance(weight, LoRA) else weight for weight in (first, down)]
    plain = [base for base in bases if isinstance(base, Tensor)]
    tokens = x
    if plain and not torch.is_autocast_enabled(x.device.type):
        tokens = x.to(plain[0].dtype)
    if isinstance(activation, Activation) and norm is None:
        y = experts(tokens, ids, weights, *parameters, activation, weight_on_input=weight_on_input)
        return y.to(x.dtype)
    count = (plain or [*bases[1]._tensors().values()])[0].shape[0]  # type: ignore[union-attr]
    order = plan(ids, count)
    before, after = (weights, None) if weight_on_input else (None, weights)
    halves = zip(first, first_bias or (None, None), strict=True) if isinstance(first, tuple) else ()
    parts = [
        grouped_linear(tokens, weight, order, bias, weights=before, x_at="token")
        for weight, bias in [*halves] or [(first, first_bias)]
    ]
    z = torch.cat(parts, -1) if parts[1:] else parts[0]
    a = activate(z, activation) if isinstance(activation, Activation) else activation(z)
    rows = grouped_linear(a.to(z.dtype), down, order, down_bias)
    if norm is not None:  # unused rows, which are zero and never read, pass for any expert's
        owners = ids.flatten()[order.row_to_slot].clamp(0, count - 1).long()
        rows = norm(rows, owners).to(rows.dtype)
    return restore(combine(rows, order, after).flatten(0, -2), x).to(x.dtype)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *more: Any,
    adapters: Adapters | None = None,
    **options: Any,
) -> Any:
    """What `experts_implementation="libmoe"` runs."""
    operands = hidden_states, top_k_index, top_k_weights
    if stays_on_cpu(module) and not hidden_states.is_cpu and not (more or options):
        return cross(partial(experts_forward, adapters=adapters), module, *operands)
    adapters = module._adapters if "_adapters" in module.__dict__ else adapters
    if unknown := unknown_flag(module) or ("further arguments" if more or options else None):
        why = f"{type(module).__name__} has {unknown}, which libmoe does not know"
        if adapters or is_quantised(module):
            raise NotImplementedError(why)
        _say(f"{why}: it runs as in transformers")
        return eager_forward(type(module))(module, *operands, *more, **options)
    if _has_full_update(module):
        _say(
            f"PEFT forms every expert's full update for {type(module).__name__}, which is slow: "
            "call libmoe.patch(model) to run its adapters at their low rank"
        )
    first, down = [
        _adapted(weight_of(module, name), name, adapters, module.is_transposed)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    ]
    first_bias = down_bias = None
    if module.has_bias:
        first_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        first_bias = first_bias.chunk(2, 1) if isinstance(first, tuple) else first_bias
        down_bias = module.down_proj_bias
    activation: Any = activation_of(module)
    if activation is None:
        _say(f"libmoe runs {type(module).__name__}{OWN_ACTIVATION}, which is slower")
        activation = module._apply_gate if module.has_gate else module.act_fn
    has_norm = "has_post_expert_norm" in module.__dict__ and module.has_post_expert_norm
    norm = module._apply_post_expert_norm if has_norm else None
    return _run(*operands, (first, down, first_bias, down_bias), activation, norm)


def llama4_gate(module: Any, z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return torch.mul(module.act_fn(gate), up)


def llama4_experts_forward(
    module: Any,
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    if stays_on_cpu(module) and not hidden_states.is_cpu:
        again = partial(llama4_experts_forward, adapters=adapters)
        return cross(again, module, hidden_states, ids, weights)
    first, down = [
        _adapted(plain_weight(module, name).mT, name, adapters, True)
        for name in ("gate_up_proj", "down_proj")
    ]
    activation = activation_of(module, llama4_gate) or (lambda z: llama4_gate(module, z))
    parameters = (first, down, None, None)
    return _run(hidden_states, ids, weights, parameters, activation, weight_on_input=True)


def llama4_block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers sends every token to every expert, with a weight of zero for most."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    with invariant_linears():
        (scores, logits), shared = block.router(x), block.shared_expert(x)
    weights, ids = route(scores, block.top_k, "identity", renormalize=False)
    return shared + block.experts(x, ids, weights), logits
