"""Formats in which a value is an element times its block's multiplier: all but GGUF's."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Self

from .quantised import Block, Quantised

_EXACT = 1e-4  # of a step: an element that is so near to a code's stays there


def spread(grid: Tensor, block: Block, shape: tuple[int, ...]) -> Tensor:
    """A number for each block, as one for each of a matrix's values."""
    for dim in 0, 1:
        if min(block[dim], shape[dim]) > 1:
            grid = grid.repeat_interleave(min(block[dim], shape[dim]), dim)
    return grid[: shape[0], : shape[1]]


def _tiles(matrix: Tensor, block: Block) -> Tensor:
    """With each block in dimensions 1 and 3. Partial blocks are filled with zeros."""
    rows, columns = matrix.shape
    height, width = min(block[0], rows), min(block[1], columns)
    if rows % height or columns % width:
        matrix = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    return matrix.reshape(-1, height, matrix.shape[1] // width, width)


def nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def from_nibbles(codes: Tensor) -> Tensor:
    return torch.add(codes[..., ::2], codes[..., 1::2], alpha=16)


def e2m1_values(codes: Tensor) -> Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
    return torch.cat([sizes, -sizes])[nibbles(codes).int()]


def e2m1_codes(elements: Tensor) -> Tensor:
    """The nearest, and of two the even one. The step is 0.5 up to 2, 1 up to 4, and then 2."""
    size = elements.abs()
    codes = (size * 2).round_().minimum(size.round().add_(2)).minimum((size / 2).round_().add_(4))
    return from_nibbles(codes.clamp_(max=7).to(torch.uint8) | elements.signbit().byte() << 3)


def float_steps(elements: Tensor, least: float, mantissa_bits: int) -> Tensor:
    """The gap between the two floats around each element, in a type whose smallest is `least`."""
    powers = (elements.view(torch.int32) & 0x7F800000).view(torch.float32)
    return (powers / (1 << mantissa_bits)).clamp_(min=least)


class Scaled(Quantised):
    """These methods are for a single matrix, and its values are fp32."""

    @abstractmethod
    def _multipliers(self) -> Tensor:
        """One for each block."""

    @abstractmethod
    def _elements(self) -> Tensor: ...

    @abstractmethod
    def _with_elements(self, elements: Tensor) -> Self:
        """With the codes that are nearest to these."""

    @abstractmethod
    def _block_fields(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        """The scales, and any zero points, for blocks whose values have these bounds."""

    @abstractmethod
    def _steps(self, elements: Tensor) -> Tensor | int:
        """The gap between the two codes' elements around each of these."""

    def _with_room_for(self, values: Tensor) -> Self:
        """With the same values, and able to have blocks of these."""
        return self

    def _values(self) -> Tensor:
        elements = self._elements()
        return elements * spread(self._multipliers(), self._block(), elements.shape)

    def _rounded(self, values: Tensor, generator: torch.Generator | None = None) -> Self:
        """To the nearest. With a generator: up or down at random, and right on average."""
        elements = values / spread(self._multipliers(), self._block(), values.shape)
        elements.nan_to_num_(0, 0, 0)  # a block of zeros may have no scale
        if generator is not None:
            steps = self._steps(elements)
            noise = torch.empty_like(elements).uniform_(_EXACT, 1 - _EXACT, generator=generator)
            elements = (elements / steps + noise).floor_() * steps
        return self._with_elements(elements)

    def _fields_for(self, values: Tensor) -> dict[str, Tensor]:
        tiles = _tiles(values, self._block())
        return self._block_fields(tiles.amin((1, 3)).clamp(max=0), tiles.amax((1, 3)).clamp(min=0))

    def _quantised(self, values: Tensor) -> Self:
        """These values, in this weight's format."""
        roomy = self._with_room_for(values)
        return replace(roomy, **roomy._fields_for(values))._rounded(values)  # type: ignore[type-var]

    def _updated(self, values: Tensor, generator: torch.Generator) -> Self:
        """Likewise, for values near its own.

        Rounding to the nearest would undo every change of under half a step, so it is at random.
        A block keeps its scale unless a new one is better, as that would move all its values.
        """
        old = self._with_room_for(values)
        fields = old._fields_for(values)
        old_error, new_error = (
            _tiles(each._rounded(values)._values() - values, self._block()).square().sum((1, 3))
            for each in (old, replace(old, **fields))  # type: ignore[type-var]
        )
        for name, new in fields.items():
            kept = getattr(old, name)
            fields[name] = new.float().where(new_error < old_error, kept.float()).to(kept.dtype)
        return replace(old, **fields)._rounded(values, generator)  # type: ignore[type-var]
