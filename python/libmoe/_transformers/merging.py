"""Merges PEFT's adapters into a model whose experts may be packed."""

from typing import Any

import torch
from torch import nn

from .._formats import Gguf
from .adapters import check_finite, factors, wraps_experts
from .packed import check_whole, expert_in, packings, planes_in


def _pending(layer: Any) -> list[str]:
    """The adapters that a merge would add."""
    own = getattr(layer, "lora_A", {})
    return [a for a in layer.active_adapters if a in own and a not in layer.merged_adapters]


def _check(model: nn.Module, requantize: bool) -> None:
    for module in model.modules():
        check_whole(module, "merge_adapters")
    for name, parameter in model.named_parameters():
        if "lora_" in name and not parameter.isfinite().all():
            raise ValueError(f"{name}: has an infinity or a NaN")
    for name, wrapper in model.named_modules():
        for adapter in _pending(wrapper) if wraps_experts(wrapper) else ():
            check_finite(name, wrapper, adapter)
            packing = packings(wrapper.get_base_layer()).get(wrapper.parameter_name)
            if requantize and packing and packing.kind is Gguf:
                raise NotImplementedError(f"{name}: libmoe cannot quantise to GGUF's types")


@torch.no_grad()
def _requantise(wrapper: Any, seed: int) -> None:
    """Into new planes, as the old may be shared with a copy or a state dict."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    packing, updates = packings(experts)[name], [factors(wrapper, a) for a in _pending(wrapper)]
    planes = [torch.empty_like(plane) for plane in planes_in(experts, name)]
    generator = torch.Generator(planes[0].device).manual_seed(seed)
    for index in range(len(planes[0])):
        old = expert_in(experts, name, index)
        values = old._values()
        for left, right in updates:
            laid_out = values.T if experts.is_transposed else values
            laid_out += left[index].float() @ right[index].float()
        parts = packing.planes_of(old._updated(values, generator))
        for plane, part in zip(planes, parts, strict=True):
            plane[index] = part
    for suffix, plane in zip(packing.suffixes, planes, strict=True):
        setattr(experts, name + suffix, nn.Parameter(plane, requires_grad=False))
    for adapter in _pending(wrapper):
        del wrapper.lora_A[adapter]  # so that PEFT has nothing left to merge here


def merge_adapters(model: Any, requantize: bool = False) -> Any:
    """A PeftModel's `merge_and_unload()`, but a merge that is refused has changed nothing.

    Packed experts that have an adapter become plain, or with `requantize` are rounded again to the
    format that they have: up or down at random, from fixed seeds, so that small updates survive on
    average. It returns the base model, which it changes.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(
            f"model: expected a PeftModel with LoRA adapters, got {type(model).__name__}; "
            "load saved ones with peft.PeftModel.from_pretrained"
        )
    _check(model, requantize)
    for seed, wrapper in enumerate([*filter(wraps_experts, model.modules())] if requantize else ()):
        if wrapper.parameter_name in packings(wrapper.get_base_layer()) and _pending(wrapper):
            _requantise(wrapper, seed)
    return model.merge_and_unload()
