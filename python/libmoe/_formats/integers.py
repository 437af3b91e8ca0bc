"""Integers in groups of inputs: a value is (code - zero point) * scale."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from typing_extensions import Self

from .quantised import FLOATS, Block, Projection, block_in
from .scaled import Scaled, from_nibbles, nibbles, spread


@dataclass(frozen=True, eq=False)
class _Integers(Scaled):
    codes: Tensor
    scales: Tensor
    group: int
    zero_points: Tensor | None = None

    def _in_groups(self, name: str, codes: Tensor, codes_in_a_byte: int, kind: str) -> Projection:
        inputs = codes.shape[-1] * codes_in_a_byte if codes.ndim else 0
        zero_points = None
        if self.zero_points is not None:
            zero_points = self._field(name, "zero_points", codes.dtype).view(torch.uint8)
        return Projection(
            codes.view(torch.uint8),
            scales=self._field(name, "scales", *FLOATS),
            block_in=block_in(name + ".group", self.group, inputs),
            zero_points=zero_points,
            format=kind,
        )

    def _block(self) -> Block:
        return 1, self.group

    def _range(self) -> tuple[int, int]:
        limits = torch.iinfo(self.codes.dtype)
        return (0, 15) if isinstance(self, Int4) else (limits.min, limits.max)

    def _middle(self) -> int:
        return (sum(self._range()) + 1) // 2

    def _zeros(self) -> Tensor | int:
        """For each group, or for all."""
        return self._middle() if self.zero_points is None else self.zero_points.float()

    def _each_zero(self, shape: tuple[int, ...]) -> Tensor | int:
        zeros = self._zeros()
        return zeros if isinstance(zeros, int) else spread(zeros, self._block(), shape)

    def _multipliers(self) -> Tensor:
        return self.scales.float()

    def _elements(self) -> Tensor:
        codes = nibbles(self.codes) if isinstance(self, Int4) else self.codes
        return codes.float() - self._each_zero(codes.shape)

    def _with_elements(self, elements: Tensor) -> Self:
        codes = elements.round().add_(self._each_zero(elements.shape)).clamp_(*self._range())
        codes = codes.to(self.codes.dtype)
        return replace(self, codes=from_nibbles(codes) if isinstance(self, Int4) else codes)

    def _steps(self, elements: Tensor) -> int:
        return 1

    def _block_fields(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        least, most = self._range()
        span = 2 * high.maximum(-low) if self.zero_points is None else high - low
        scales = (span / (most - least)).to(self.scales.dtype)
        if self.zero_points is None:
            return {"scales": scales}
        zeros = (least - (low / scales).nan_to_num(0)).round().clamp(least, most)
        return {"scales": scales, "zero_points": zeros.to(self.codes.dtype)}


@dataclass(frozen=True, eq=False)
class Int4(_Integers):
    """uint8 `codes` [E, out, in / 2], each two numbers from 0 to 15 with the first in the low bits.

    Every `group` of inputs has a multiplier in `scales` [E, out, in / group], and a uint8 in
    `zero_points`, or else 8. compressed-tensors' `weight_packed` is these codes, seen as uint8.
    """

    def _projection(self, name: str) -> Projection:
        return self._in_groups(name, self._field(name, "codes", torch.uint8), 2, "uint4")


@dataclass(frozen=True, eq=False)
class Int8(_Integers):
    """int8 or uint8 `codes` [E, out, in].

    Every `group` of inputs has a multiplier in `scales` [E, out, in / group], and a number of the
    codes' type in `zero_points`, or else the middle of that type's range: 0 or 128.
    """

    def _projection(self, name: str) -> Projection:
        codes = self._field(name, "codes", torch.int8, torch.uint8)
        return self._in_groups(name, codes, 1, "int8" if codes.dtype == torch.int8 else "uint8")
