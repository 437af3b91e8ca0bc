"""What libmoe knows of transformers' experts interface."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from .._torch_private import constant

NAME = "libmoe"
PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")

_KNOWN = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_COMPILER_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # it compares as a version


def uses_interface(module: nn.Module) -> bool:
    return "is_concatenated" in module.__dict__


def is_experts(module: nn.Module) -> bool:
    """Whether it holds routed experts, with or without the interface."""
    kind = type(module).__name__
    return uses_interface(module) or (kind.endswith("Experts") and "Shared" not in kind)


@constant
def is_dispatcher(forward: Any) -> bool:
    """Whether this is the forward that the interface's decorator gives a class."""
    return "experts_interface" in getattr(getattr(forward, "__code__", None), "co_freevars", ())


@constant
def _depth(kind: type) -> int:
    return [is_dispatcher(vars(each).get("forward")) for each in kind.__mro__].index(True)


def eager_forward(kind: Any) -> Any:
    """The forward that the decorator wrapped."""
    return kind.__mro__[_depth(kind)].forward.__wrapped__


def _declared_flags() -> dict[str, Any]:
    decorator = sys.modules["transformers.integrations.moe"].use_experts_implementation
    return decorator.__kwdefaults__ or {}


@functools.lru_cache(maxsize=256)
def _flags_among(names: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    declared = _declared_flags()
    return tuple(
        (name, declared.get(name))
        for name in names
        if name not in _KNOWN and (name in declared or name.startswith(("has_", "is_")))
    )


@constant
def _other_flags(attributes: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    """The flags that we do not know, with their defaults: among these names, or else declared."""
    return _flags_among(attributes or tuple(_declared_flags()))


def unknown_flag(module: nn.Module) -> str | None:
    """A flag that a later transformers has added, and that this module has turned on."""
    can_list = _COMPILER_LISTS_ATTRIBUTES or not torch.compiler.is_compiling()
    for name, default in _other_flags(tuple(module.__dict__) if can_list else ()):
        value = getattr(module, name) if name in module.__dict__ else default
        if (value or default) and value != default:
            return name
    return None
