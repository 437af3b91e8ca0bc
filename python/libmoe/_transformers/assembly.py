"""Watches models being put together, for what `experts_implementation="libmoe"` would miss.

transformers accepts that argument for any model, and calls us only from its experts interface.
PEFT may wrap the experts much later, inside a trainer, where nobody could call `patch`.
"""

import functools
import warnings
from typing import Any

from torch import nn

from .adapters import take_wrapper, takes_adapters, wraps_experts
from .interface import NAME, is_experts, uses_interface
from .packed import packings


def _check_layers(model: Any, layers: nn.Module) -> None:
    found = [module for module in layers.modules() if is_experts(module)]
    if found and not any(map(uses_interface, found)):
        warnings.warn(
            f"{type(model).__name__} does not use transformers' experts interface, so "
            f'experts_implementation="{NAME}" does nothing; see what libmoe.patch(model) can run',
            stacklevel=1,
        )


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and wraps_experts(parent):
        inner: Any = getattr(child, "get_base_layer", lambda: child)()
        if takes_adapters(inner) or packings(inner):
            take_wrapper(parent)
    elif isinstance(child, nn.ModuleList) and hasattr(type(parent), "set_experts_implementation"):
        config = parent.__dict__.get("config")
        if getattr(config, "_experts_implementation", None) == NAME:
            _check_layers(parent, child)


@functools.cache
def watch_assembly() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)
