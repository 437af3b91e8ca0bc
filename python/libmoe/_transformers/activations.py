"""Which of the library's activations an experts module computes, if any.

No name is trusted. The module's gate is run on a stand-in, which has only the plain settings that
the gate reads. So the answer depends on nothing else, and holds for as long as they do.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._activation import Activation, activate
from .._torch_private import constant, has_hooks
from .probing import SCALARS, probe
from .takeover import is_stock

Gate = Callable[[Any, Tensor], Tensor]
# A method, the settings that it reads by name, and the same for each submodule that it calls.
Recipe = tuple[Any, tuple[tuple[str, Any], ...], tuple[tuple[str, "Recipe"], ...]]

_SETTINGS = (*SCALARS, FunctionType, BuiltinFunctionType, functools.partial)
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_QUICK_GELU = 1.702


@constant
def _names_in(method: Any) -> tuple[str, ...]:
    return method.__code__.co_names if isinstance(method, FunctionType) else ()


def _recipe(module: nn.Module, method: Any) -> Recipe:
    settings, parts = [], []
    for name in _names_in(method):
        if name in module.__dict__:
            value = getattr(module, name)
            if torch.compiler.is_compiling() and isinstance(value, (int, float)):
                value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
            if isinstance(value, _SETTINGS):
                settings.append((name, value))
        elif name in module._modules:
            part = getattr(module, name)
            if is_stock(part) and not has_hooks(part):
                parts.append((name, _recipe(part, type(part).forward)))
    return method, tuple(settings), tuple(parts)


class _StandIn:
    def __init__(self, recipe: Recipe) -> None:
        self._method, settings, parts = recipe
        vars(self).update(settings)
        vars(self).update({name: _StandIn(part) for name, part in parts})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # not an AttributeError, which getattr's default would hide


def _numbers(recipe: Recipe) -> list[float]:
    """The settings that could be a limit or an alpha."""
    own = [float(v) for _, v in recipe[1] if type(v) in (int, float) and 0 < v < math.inf]
    return own + [number for _, part in recipe[2] for number in _numbers(part)]


def _candidates(gating: str, numbers: list[float]) -> Iterator[Activation]:
    functions: list[tuple[str, float | None]] = [(name, None) for name in _FUNCTIONS]
    functions += [("silu", alpha) for alpha in (*numbers, _QUICK_GELU)]
    if gating == "none":
        return (Activation(name, gating, alpha) for name, alpha in functions)
    choices = itertools.product((0.0, 1.0), (None, *numbers), functions)
    return (Activation(name, gating, alpha, limit, up) for up, limit, (name, alpha) in choices)


def _pairs(numbers: list[float]) -> Tensor:
    """[n, n, 2]: every pair of values from tiny to huge, with some on both sides of each number."""
    sizes = [0.003, 0.11, 0.37, 0.83, 1.3, 1.9, 2.7, 3.7, 5.3, 8.9, 17, 130, 2100, 7e4, 3e9]
    sizes += [number * factor for number in numbers for factor in (0.97, 1.03)]
    values = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)
    return torch.stack(torch.meshgrid(values, values, indexing="ij"), -1)


def _with_slopes(function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[Tensor, Tensor]:
    z = z.clone().requires_grad_()
    a = function(z.clone())
    return a.detach().double(), torch.autograd.grad(a.sum(), z)[0]


def _lay_out(pairs: Tensor, gating: str) -> Tensor:
    if gating == "none":
        return pairs[..., 0].contiguous()
    return (pairs.mT if gating == "halves" else pairs).flatten(1)


def _is_near(ours: Tensor, theirs: Tensor, noise: Tensor) -> bool:
    is_near = (ours - theirs).abs() <= 1e-6 * theirs.abs() + noise
    return ours.shape == theirs.shape and bool(is_near.all())


def _match(recipe: Recipe, has_gate: bool) -> Activation | None:
    numbers = _numbers(recipe)
    pairs = _pairs(numbers)
    # What fp32 may lose where a function's terms cancel, as GELU's do below zero.
    gate, up = pairs.abs().unbind(-1)
    noise = 1e-6 * (gate.clamp(max=20) + 1) * (up + 1 if has_gate else 1)
    for gating in ("halves", "interleaved") if has_gate else ("none",):
        z, slope_noise = (_lay_out(t, gating) for t in (pairs, 10 * torch.stack([noise] * 2, -1)))
        a, slopes = _with_slopes(_StandIn(recipe), z)
        for candidate in _candidates(gating, numbers):
            ours = functools.partial(activate, activation=candidate)
            if _is_near(ours(z), a, noise) and _is_near(
                _with_slopes(ours, z)[1], slopes, slope_noise
            ):
                return candidate
    return None


@functools.lru_cache(maxsize=1024)
def _cached(recipe: Recipe, has_gate: bool) -> Activation | None:
    return probe(lambda: _match(recipe, has_gate))


@constant
def _recognise(recipe: Recipe, has_gate: bool) -> tuple[Any, ...] | None:
    found = _cached(recipe, has_gate)
    return None if found is None else tuple(found)


def ungated(module: Any, z: Tensor) -> Any:
    return module.act_fn(z)


def activation_of(module: Any, gate: Gate | None = None) -> Activation | None:
    """What `gate(module, z)` computes. By default the gate is that of the experts interface."""
    if gate is None and not module.has_gate:
        gate = ungated
    elif gate is None:
        if "_apply_gate" in module.__dict__:
            return None
        gate = type(module)._apply_gate
    found = _recognise(_recipe(module, gate), gate is not ungated)
    return None if found is None else Activation(*found)
