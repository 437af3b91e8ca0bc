"""Where `experts_device` puts each part of a model. All of it is loaded on the CPU first."""

from typing import Any

import torch
from torch import nn

from .crossing import hold_on_cpu
from .interface import is_experts
from .patching import take_experts


def _device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError(f"{name}: expected a single device, got {value!r}") from None


def device_of_the_rest(experts_device: Any, options: dict[str, Any]) -> torch.device:
    """Takes `device_map` out of the loader's options. accelerate would read "cpu" in one as a place
    from which to copy the weights at every call."""
    if _device("experts_device", experts_device).type != "cpu":
        raise ValueError(f"experts_device: expected 'cpu', got {experts_device!r}")
    for key in "distributed_config", "tp_plan", "tp_size", "device_mesh":
        if options.get(key) is not None:
            raise ValueError(f"experts_device: cannot be combined with {key}")
    given, default = options.pop("device_map", None), torch.get_default_device()
    if default.type != "cpu":
        options["device_map"] = "cpu"
    if isinstance(given, dict) and given.keys() == {""}:
        given = given[""]
    if given is not None and given != "auto":
        rest = _device("device_map, beside experts_device", given)
    elif default.type == "cpu":
        rest = torch.accelerator.current_accelerator(check_available=True) or default
    else:
        rest = default
    return torch.empty(0, device=rest).device  # a missing device fails now, and not after the load


def place(model: nn.Module, rest: torch.device) -> None:
    changes = take_experts(model)
    found = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not found:
        raise NotImplementedError(f"experts_device: {type(model).__name__} has no routed experts")
    for name, experts in found.items():
        if name in changes.left:
            raise NotImplementedError(f"experts_device: libmoe cannot run {changes.left[name]}")
        hold_on_cpu(experts)
    model.to(rest)
