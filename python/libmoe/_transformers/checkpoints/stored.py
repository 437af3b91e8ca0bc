"""How a weight may be stored: what the formats share.

A quantised format claims its tensors by their names and types, checks them against each other,
and dequantises them. If the kernels have it, it also gives planes: integer tensors with a row for
each output, which can be stacked and joined as the weight itself would be.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._weights import Fp8, Mxfp4

Block = tuple[int, int]
Tensors = Mapping[str, Tensor]

BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
MX_BLOCK = 32
WHOLE = 1 << 30  # the side of a block that spans a matrix


def refuse(name: str, why: str) -> ValueError:
    return ValueError(f"{name}: {why}")


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def is_wide(tensor: Tensor) -> bool:
    """Whether it holds values, where one byte would be a code."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def multipliers(scales: Tensor) -> Tensor:
    """In fp32. A byte is E8M0, and stands for 2^(byte - 127)."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        return self.codes.to(device, dtype)


@dataclass(frozen=True, eq=False)
class StoredQuantised(Stored):
    scales: Tensor
    block: Block

    PLANES: ClassVar[tuple[str, ...]]
    """What a module adds to a projection's name, for the parameter that holds each plane."""

    @classmethod
    def claim(cls, name: str, tensors: Tensors) -> "StoredQuantised | None":
        """The weight whose codes are `tensors[name]`, if they are of this format."""
        raise NotImplementedError

    @classmethod
    def settle(
        cls, weights: Sequence[Any], config: Mapping[str, Any]
    ) -> Sequence["StoredQuantised"]:
        """Checks weights that should be alike against each other, and against the config."""
        return weights

    @staticmethod
    def weight(planes: Sequence[Tensor], block: Block) -> Mxfp4 | Fp8:
        """What the kernels take, from the planes that a module holds."""
        raise NotImplementedError

    @classmethod
    def from_planes(cls, planes: Sequence[Tensor], block: Block) -> "StoredQuantised":
        """As [E, out, in], from the planes that a module holds."""
        raise NotImplementedError

    def for_kernels(self, is_flipped: bool) -> "StoredQuantised | None":
        """As [..., out, in], if the kernels take that. `is_flipped`: it is [..., in, out] now."""
        raise NotImplementedError

    def planes(self) -> tuple[Tensor, ...]:
        """The last has the scales, repeated for every row of their block."""
        raise NotImplementedError

    def _elements(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _scale_rows(self) -> Tensor:
        rows = torch.arange(self.codes.shape[-2], device=self.scales.device) // self.block[0]
        return multipliers(self.scales)[..., rows, :]

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        """A matrix at a time, as a stack in fp32 may be too large to hold."""
        result = torch.empty(self.shape, device=device, dtype=dtype)
        columns = torch.arange(self.shape[-1], device=device) // self.block[1]
        stacks = (t.reshape(-1, *t.shape[-2:]) for t in (result, self.codes, self._scale_rows()))
        for matrix, codes, scales in zip(*stacks, strict=True):
            matrix.copy_(self._elements(codes.to(device)) * scales.to(device)[:, columns])
        return result
