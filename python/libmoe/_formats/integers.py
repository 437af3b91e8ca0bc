"""Integers in groups of inputs: a value is (code - zero point) * scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .quantised import FLOATS, Projection, Quantised, block_in


@dataclass(frozen=True, eq=False)
class _Integers(Quantised):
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
