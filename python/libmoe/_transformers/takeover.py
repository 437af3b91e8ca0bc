"""Gives a module a forward of ours, which its copies, pickles and replicas have as their own."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from .probing import origin

Forward = Callable[..., Any]
Methods = tuple[tuple[str, Forward], ...]


def replacement(module: nn.Module) -> Any:
    """What someone has set on this one module in place of its class's forward, if anything."""
    if "forward" not in module.__dict__:
        return None
    current: Any = module.forward
    if "_old_forward" in module.__dict__ and isinstance(current, functools.partial):
        current = module._old_forward  # accelerate's hook, which calls this
    is_own = isinstance(current, MethodType) and current.__func__ is type(module).forward
    return None if is_own else current


def is_replaced(module: nn.Module) -> bool:
    return replacement(module) is not None


def is_parallel(module: nn.Module) -> bool:
    """transformers' own parallelism also sets a forward on a module, but that calls the old one."""
    return origin(replacement(module)).endswith(("tp_forward", "ep_forward"))


def is_stock(module: nn.Module) -> bool:
    """Whether it computes what its class does. A kernel from the Hub promises to."""
    return "_kernel_repo" in module.__dict__ or not is_replaced(module)


def original_forward(module: nn.Module) -> Forward:
    """Its class's forward, from before any takeover."""
    kind: Any = type(module)
    is_ours = kind.forward is getattr(kind, "_libmoe_forward", None)
    forward: Forward = (kind._libmoe_base if is_ours else kind).forward
    return forward


def _blank(base: Any, forward: Forward, others: Methods) -> nn.Module:
    return object.__new__(_subclass(base, forward, others))


@functools.cache
def _subclass(base: Any, forward: Forward, others: Methods) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (base, forward, others), module.__getstate__()

    members = {
        **dict(others),
        "forward": forward,
        "_libmoe_base": base,
        "_libmoe_forward": staticmethod(forward),
        "__reduce_ex__": reduce,  # pickle could not find this class by its name
    }
    return type(base.__name__, (base,), members)


def override(module: nn.Module, **methods: Forward) -> None:
    """Moves the module to a subclass that has these, and whichever forward it has now."""
    kind: Any = type(module)
    base = getattr(kind, "_libmoe_base", kind)
    module.__class__ = _subclass(base, kind.forward, tuple(methods.items()))


def take_over(module: nn.Module, forward: Forward, **others: Forward) -> None:
    """Moves the module to a subclass of the same name.

    A forward set on the module itself would be bound to it, so a replica, which starts from a copy
    of the module's attributes, would go on using the original's parameters.
    """
    base: Any = type(module)
    if base.forward is not forward:
        module.__class__ = _subclass(base, forward, tuple(others.items()))
    module.__dict__.pop("_kernel_repo", None)
    if "_old_forward" in module.__dict__:
        module.__dict__["_old_forward"] = MethodType(forward, module)
    else:
        module.__dict__.pop("forward", None)
