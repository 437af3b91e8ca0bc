"""Takes over the MoE modules of a transformers model."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .activations import activation_of
from .adapters import take_wrapper, takes_adapters, wraps_experts
from .experts import OWN_ACTIVATION, llama4_block_forward, llama4_experts_forward
from .interface import NAME, is_dispatcher, is_experts, unknown_flag, uses_interface
from .packed import is_plain, is_supported
from .probing import origin
from .router_probes import Probes
from .routers import ROUTERS
from .takeover import is_parallel, is_replaced, is_stock, original_forward, take_over

_REPLACED = "its forward is already replaced"
_DIFFERS = "on a probe, it does not compute what libmoe would"
_QUANTISED = "quantised in a format that libmoe lacks"
_AS_IT_WAS = "it runs as in transformers"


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


def _leave(changes: Changes, name: str, module: nn.Module, why: str) -> None:
    changes.left[name] = f"{type(module).__name__}: {why}"


def _is_bypassed(module: nn.Module) -> bool:
    if is_replaced(module):
        return not is_parallel(module)
    return bool(origin(type(module))) and not origin(type(module).forward)


def _obstacle(module: nn.Module, block: nn.Module) -> str | None:
    """Why experts that use the interface would not run on libmoe, though their config says so."""
    if _is_bypassed(module) or not is_dispatcher(type(module).forward):
        return _REPLACED
    if _is_bypassed(block):
        return "the forward of its block is already replaced"
    flag = unknown_flag(module)
    return flag and f"it has {flag}, which libmoe does not know"


def block_of(name: str) -> str:
    """The module that calls these experts, past any adapters around them."""
    return re.sub(r"(\.base_layer)+$", "", name).rpartition(".")[0]


def _switch_experts(model: nn.Module, changes: Changes) -> None:
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if uses_interface(m)}
    if not all(map(is_supported, found.values())):
        for name, module in found.items():
            _leave(changes, name, module, _QUANTISED)
        return
    for name, module in found.items():
        if why := _obstacle(module, model.get_submodule(block_of(name))):
            _leave(changes, name, module, why)
        else:
            note = "" if activation_of(module) else OWN_ACTIVATION
            changes.changed[name] = type(module).__name__ + note
    if found:
        for module in model.modules():
            if uses_interface(module) or hasattr(type(module), "set_experts_implementation"):
                module.config._experts_implementation = NAME  # type: ignore[union-attr]


def _take_llama4(model: nn.Module, changes: Changes) -> None:
    """Its block and its experts are taken over together or not at all."""
    probes = Probes()
    for name, experts in model.named_modules():
        if not name or origin(original_forward(experts)) != "Llama4TextExperts.forward":
            continue
        block = model.get_submodule(block_of(name))
        is_known = origin(original_forward(block)) == "Llama4TextMoe.forward"
        if is_replaced(experts) or is_replaced(block) or not is_known:
            _leave(changes, name, experts, _REPLACED)
        elif not is_plain(experts, "gate_up_proj") or not is_plain(experts, "down_proj"):
            _leave(changes, name, experts, _QUANTISED)
        elif not probes.agrees(block, llama4_block_forward, experts):
            _leave(changes, name, experts, _DIFFERS)
        else:
            take_over(block, llama4_block_forward)
            take_over(experts, llama4_experts_forward)
            changes.changed[block_of(name)] = "Llama4TextMoe"
            changes.changed[name] = type(experts).__name__


def _take_adapters(model: nn.Module, changes: Changes) -> None:
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if not wraps_experts(module) or names[module.get_base_layer()] not in changes.changed:
            continue
        if is_replaced(module) or not takes_adapters(module.get_base_layer()):
            _leave(changes, name, module, _REPLACED)
        else:
            take_wrapper(module)
            changes.changed[name] = f"LoRA on {module.parameter_name}, at its low rank"


def take_experts(model: nn.Module) -> Changes:
    """All of `patch` but the routers."""
    changes = Changes()
    _switch_experts(model, changes)
    _take_llama4(model, changes)
    for name, module in model.named_modules():
        if is_experts(module) and name not in changes.changed and name not in changes.left:
            _leave(changes, name, module, "it does not use transformers' experts interface")
    _take_adapters(model, changes)
    return changes


def _routers(model: nn.Module) -> dict[str, nn.Module]:
    """Whatever is named as a router is, by its class or by its place beside experts."""
    found = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith(("Router", "TopKGating")):
            found[name] = module
        elif name and is_experts(module):
            block = block_of(name)
            for child, router in model.get_submodule(block).named_children():
                if child in ("gate", "router") and not hasattr(router, "get_base_layer"):
                    found[f"{block}.{child}".lstrip(".")] = router
    return found


def _take_routers(model: nn.Module, changes: Changes) -> None:
    probes = Probes()
    for name, router in _routers(model).items():
        kind = origin(original_forward(router)).removesuffix(".forward")
        if not is_stock(router):
            _leave(changes, name, router, _REPLACED)
        elif kind not in ROUTERS or nn.utils.parametrize.is_parametrized(router):
            _leave(changes, name, router, _AS_IT_WAS)
        elif forward := next((f for f in ROUTERS[kind] if probes.agrees(router, f)), None):
            take_over(router, forward)
            changes.changed[name] = type(router).__name__
        else:
            _leave(changes, name, router, _DIFFERS)


def patch(model: nn.Module) -> Changes:
    """Runs a transformers model's experts on libmoe, and its routers too where they are known.

    PEFT's LoRA on the experts' parameters takes the low-rank path. A module that is taken over
    moves to a subclass with our `forward`. Parameters, hooks and state dicts stay as they are, and
    every module is still called.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model)}")
    changes = take_experts(model)
    _take_routers(model, changes)
    return changes
