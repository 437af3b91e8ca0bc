"""What libmoe knows of transformers' experts interface."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from .._torch_private import constant
from .probing import SCALARS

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
def _flags_among(names: tuple[str, ...]) -> tuple[str, ...]:
    declared = _declared_flags()
    flags = (name for name in names if name in declared or name.startswith(("has_", "is_")))
    return tuple(name for name in flags if name not in _KNOWN)


@constant
def _other_flags(attributes: tuple[str, ...]) -> tuple[str, ...]:
    """The flags that we do not know: among these names, or else among those declared."""
    return _flags_among(attributes or tuple(_declared_flags()))


@constant
def _is_on(name: str, value: Any) -> bool:
    default = _declared_flags().get(name)
    return bool(value or default) and value != default


def unknown_flag(module: nn.Module) -> str | None:
    """A flag that a later transformers has added, and that this module has turned on."""
    can_list = _COMPILER_LISTS_ATTRIBUTES or not torch.compiler.is_compiling()
    for name in _other_flags(tuple(module.__dict__) if can_list else ()):
        if name in module.__dict__:
            value = getattr(module, name)
            if not isinstance(value, SCALARS) or _is_on(name, value):
                return name
    return None
