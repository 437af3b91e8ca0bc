"""Sees, or replaces, the experts that a router chooses, whatever its family.

Nearly every router ends in a top-k over the experts, and computes its weights from what that
returns. So the top-k is intercepted, and the router's code gives the weights and their gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .interface import is_experts, uses_interface
from .patching import block_of
from .probing import origin
from .routers import choose
from .takeover import original_forward

# From a router's own ids [tokens, k], and how many it chooses among, to those that it must use.
Chooser = Callable[[Tensor, int], Tensor]


class Layer(NamedTuple):
    name: str
    router: nn.Module
    """The module that takes the top-k: the block itself, if its router is only a projection."""
    experts: int

    def __str__(self) -> str:
        return f"{type(self.router).__name__} ({self.name})"


def _layer(model: nn.Module, name: str, experts: Any) -> Layer:
    is_llama4 = origin(original_forward(experts)) == "Llama4TextExperts.forward"
    if not uses_interface(experts) and not is_llama4:
        kind = type(experts).__name__
        raise NotImplementedError(f"{kind}: does not use transformers' experts interface")
    block: Any = model.get_submodule(block_of(name))
    router: Any = getattr(block, "gate", None) or getattr(block, "router", block)
    inner = router.get_base_layer() if hasattr(router, "get_base_layer") else router
    # Expert parallelism leaves only this rank's number in `num_experts`.
    count = max([experts.num_experts, *(p.shape[0] for p in experts.parameters(recurse=False))])
    return Layer(block_of(name), block if type(inner) is nn.Linear else router, count)


def layers_of(model: nn.Module) -> tuple[nn.Module, list[Layer]]:
    """The stack of layers that holds the model's experts, and each of its MoE layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model)}")
    modules = dict(model.named_modules())
    layers = [_layer(model, name, each) for name, each in modules.items() if is_experts(each)]
    stacks = [name for name, m in modules.items() if hasattr(type(m), "set_experts_implementation")]
    owners = {
        max((s for s in stacks if not s or layer.name.startswith(f"{s}.")), key=len, default=None)
        for layer in layers
    }
    if not owners or None in owners:
        raise ValueError(f"model: {type(model).__name__} is not a transformers model with experts")
    if len(owners) > 1:
        names = " and ".join(sorted(map(str, owners)))
        raise NotImplementedError(f"{type(model).__name__}: has experts in {names}; pass one")
    return modules[str(owners.pop())], layers


class Interception(TorchFunctionMode):
    """Active during one call of one router."""

    def __init__(self, layer: Layer, chooser: Chooser) -> None:
        super().__init__()
        self.layer, self.chooser = layer, chooser
        self.masked: tuple[Tensor, Tensor] | None = None

    def _choose(self, own: Tensor, among: int) -> Tensor:
        flat = own.reshape(-1, own.shape[-1])
        chosen = self.chooser(flat, among)
        return own if chosen is flat else chosen.view(own.shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is Tensor.masked_fill:
            self.masked = result, args[0]
        elif func is choose:
            ids = self._choose(result[1], args[0].shape[-1])
            return result if ids is result[1] else func(*args, **{**kwargs, "ids": ids})
        elif func is Tensor.__getitem__ and args[0] is getattr(self.layer.router, "tid2eid", None):
            return self._choose(result, self.layer.experts)  # a hash router's table
        elif func in (torch.topk, Tensor.topk) and args[0].shape[-1] >= self.layer.experts:
            scores, ids = args[0], self._choose(result.indices, args[0].shape[-1])
            if ids is not result.indices:
                # A replayed expert keeps its score even if its group has lost.
                if self.masked and self.masked[0] is scores:
                    scores = self.masked[1]
                return type(result)((scores.gather(-1, ids), ids))
        return result
