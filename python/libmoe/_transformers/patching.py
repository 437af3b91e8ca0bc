"""Takes over the MoE modules of a transformers model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from .adapters import wrapper_forward, wraps_experts
from .experts import NAME, llama4_block_forward, llama4_experts_forward
from .packed import is_supported
from .recognition import activation_of, origin
from .routers import forward_for


@dataclass
class Changes:
    """What `patch` did to each module, by its name. Printing it gives a summary."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"libmoe {verb} {count} x {what}"
            for verb, modules in (("runs", self.changed), ("left", self.left))
            for what, count in Counter(modules.values()).items()
        ]
        return "\n".join(lines) or "libmoe found no MoE module that it knows"


def _slot(module: nn.Module) -> str:
    """accelerate wraps a module's forward, and keeps the original under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _is_free(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """False if someone else has replaced this module's forward."""
    current = getattr(module, _slot(module))
    return getattr(current, "func", None) is forward or current == type(module).forward.__get__(
        module
    )


def _replace(module: nn.Module, forward: Callable[..., Any]) -> None:
    # Unlike a bound method, a partial survives copying and pickling the model.
    setattr(module, _slot(module), partial(forward, module))


def _plan(module: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
    """The replacements that start at this module, which are made together or not at all."""
    if forward := forward_for(module):
        return [(module, forward)]
    if origin(type(module).forward) == "Llama4TextMoe.forward":
        for inner in module.modules():  # an adapter may wrap the experts
            if origin(type(inner).forward) == "Llama4TextExperts.forward":
                return [(module, llama4_block_forward), (inner, llama4_experts_forward)]
    return []


def _switch_experts(model: nn.Module, changes: Changes) -> None:
    found: dict[str, Any] = {
        name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")
    }
    if not all(map(is_supported, found.values())):
        why = "quantised in a format that libmoe lacks"
        changes.left |= {name: f"{type(m).__name__}: {why}" for name, m in found.items()}
        return
    for module in model.modules() if found else ():
        if hasattr(type(module), "set_experts_implementation"):
            module.config._experts_implementation = NAME  # type: ignore[union-attr]
    for name, module in found.items():
        module.config._experts_implementation = NAME
        note = "" if activation_of(module) else ", with its own activation between the GEMMs"
        changes.changed[name] = type(module).__name__ + note


def patch(model: nn.Module) -> Changes:
    """Runs a transformers model's experts on libmoe, and its routers too where they are known.

    PEFT's LoRA on the experts' parameters, if the model has it by now, takes the low-rank path.
    Only `forward` methods are replaced. Modules, parameters, hooks and state dicts stay as they
    are, and every module is still called.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model)}")
    changes = Changes()
    _switch_experts(model, changes)
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        kind, replacements = type(module).__name__, _plan(module)
        if not all(_is_free(target, forward) for target, forward in replacements):
            changes.left[name] = f"{kind}: its forward is already replaced"
            continue
        for target, forward in replacements:
            _replace(target, forward)
            changes.changed[names[target]] = type(target).__name__
        if not replacements and kind.endswith("Router"):
            changes.left[name] = f"{kind}: it runs as in transformers"
    for module, name in names.items():
        is_ours = wraps_experts(module) and names[module.get_base_layer()] in changes.changed
        if is_ours and _is_free(module, wrapper_forward):
            _replace(module, wrapper_forward)
            changes.changed[name] = f"LoRA on {module.parameter_name}, at its low rank"
    return changes
