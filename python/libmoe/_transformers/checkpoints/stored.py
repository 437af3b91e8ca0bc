"""How a weight may be stored: what the formats share.

A quantised format claims its tensors by their names and types, and checks them against each other.
It reads them only when asked, as one of the classes that the kernels take.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from ..._formats.quantised import Block, Quantised

Config = Mapping[str, Any]
Tensors = Mapping[str, Tensor]
Spans = dict[str, tuple[int, int | Fraction]]
Window = tuple[slice, slice]  # rows and columns, each with a start and a stop

BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
MX_BLOCK = 32
WHOLE = 1 << 30  # the side of a block that spans a matrix


def refuse(name: str, why: str) -> ValueError:
    return ValueError(f"{name}: {why}")


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def needed(key: str, beside: str, tensors: Tensors) -> Tensor:
    if key not in tensors:
        raise refuse(key, f"the checkpoint has {beside} and needs this too, which it lacks")
    return tensors[key]


def method_of(config: Config) -> str:
    method = config.get("quant_method", "")
    return str(getattr(method, "value", method)).lower()


def declared(config: Any, key: str) -> list[Any]:
    """Every value that the config gives this key, at any depth, but those for activations."""
    if not isinstance(config, Mapping):
        return []
    inner = [
        part for name, part in config.items() if not name.endswith(("_activations", "_scheme"))
    ]
    own = [] if config.get(key) is None else [config[key]]
    return own + [value for part in inner for value in declared(part, key)]


def is_wide(tensor: Tensor) -> bool:
    """Whether it holds values, where one byte would be a code."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def exponents(scales: Tensor) -> Tensor | None:
    """As E8M0, if they are all powers of two."""
    result = scales.float().to(torch.float8_e8m0fnu)
    return result if torch.equal(result.float(), scales.float()) else None


def _scale_names(name: str) -> list[str]:
    stem = name.removesuffix("weight")
    others = [f"{stem}scale", f"{stem}qscale_weight"] if stem.endswith(".") else []
    return [f"{name}_scale_inv", f"{name}_scale", *others]


def find_scales(name: str, tensors: Tensors) -> str | None:
    found = next((key for key in _scale_names(name) if key in tensors), None)
    if found and not is_wide(tensors[found]) and tensors[found].dtype not in BYTE_SCALES:
        raise refuse(
            found, f"expected floating-point or E8M0 scales, got {describe(tensors[found])}"
        )
    return found


@dataclass(frozen=True, eq=False)
class Stored:
    """An unquantised weight, or any other tensor."""

    name: str
    """What an unquantised checkpoint would call it."""
    keys: tuple[str, ...]
    """Its tensors' names in this one."""
    codes: Tensor

    is_turned: ClassVar[bool] = False
    """Whether its tensors have a column for each of the matrix's rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def is_packed_along_inputs(self) -> bool:
        """Then it is [..., out, in], even where an unquantised checkpoint has [..., in, out]."""
        return self.keys[0].endswith(("_blocks", "_packed"))

    def matrix(self, index: int) -> Self:
        """One of a stack. A single matrix is its own first."""
        if len(self.shape) < 3:
            return self
        tensors = {name: t[index] for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def _spans(self) -> Spans:
        """By field: how many of a matrix's rows and columns one element of it is for."""
        return {"codes": (1, 1)}

    def _with_shape(self, rows: int, columns: int) -> Self:
        """For a format whose tensors do not tell."""
        return self

    def around(self, window: Window) -> tuple[Self, Window]:
        """The least part of a matrix that has this window and cuts no block or word, and the
        window's place in it. Its tensors are views, so nothing is read."""
        spans, outer = self._spans(), []
        for dim, (wanted, length) in enumerate(zip(window, self.shape, strict=True)):
            grain = math.lcm(*(s[dim].numerator for s in spans.values() if s[dim] < length))
            start, stop = wanted.start // grain * grain, -(-wanted.stop // grain) * grain
            outer.append(slice(start, min(stop, length)))
        fields = {}
        for field, span in spans.items():
            cut = [slice(o.start // n, -(-o.stop // n)) for o, n in zip(outer, span, strict=True)]
            fields[field] = getattr(self, field)[tuple(cut[::-1] if self.is_turned else cut)]
        pairs = zip(window, outer, strict=True)
        rows, columns = (slice(w.start - o.start, w.stop - o.start) for w, o in pairs)
        part = replace(self, **fields)._with_shape(*(o.stop - o.start for o in outer))
        return part, (rows, columns)

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        return self.codes.to(device, dtype)


@dataclass(frozen=True, eq=False)
class StoredQuantised(Stored):
    """All its tensors have a stack's first dimension, if it is one."""

    scales: Tensor
    block: Block

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> "StoredQuantised | None":
        """The weight whose codes are `tensors[name]`, if they are of this format."""
        raise NotImplementedError

    @classmethod
    def settle(cls, weights: Sequence[Any], config: Config) -> Sequence["StoredQuantised"]:
        """Checks weights that should be alike against each other, and against the config."""
        return weights

    def for_kernels(self, is_flipped: bool) -> "StoredQuantised | None":
        """As [..., out, in], if the kernels take that. `is_flipped`: it is [..., in, out] now."""
        return None if is_flipped else self

    def layout(self) -> tuple[Any, ...]:
        """What weights must agree in, to be rows of one projection."""
        return type(self), self.block[1]

    def read(self, device: Any) -> Quantised:
        """On the meta device it reads nothing. Elsewhere it copies only what it must."""
        raise NotImplementedError

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        """A matrix at a time, as a stack in fp32 may be too large to hold."""
        result = torch.empty(self.shape, device=device, dtype=dtype)
        for index, matrix in enumerate(result.view(-1, *self.shape[-2:])):
            matrix.copy_(self.matrix(index).read(device)._values())
        return result
