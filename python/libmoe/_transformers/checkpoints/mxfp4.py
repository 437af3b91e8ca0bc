"""MXFP4 weights in checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._weights import Mxfp4
from .stored import (
    BYTE_SCALES,
    MX_BLOCK,
    Block,
    StoredQuantised,
    Tensors,
    describe,
    exponents,
    find_scales,
    refuse,
)


class Mxfp4Blocks(StoredQuantised):
    """Two E2M1 codes in a byte, and an E8M0 scale for each 32 inputs.

    gpt-oss names them `_blocks` and `_scales`. DeepSeek-V4 has an int8 `weight` and its `scale`.
    """

    PLANES = ("_blocks", "_scales")

    @classmethod
    def claim(cls, name: str, tensors: Tensors) -> StoredQuantised | None:
        codes, stem = tensors[name], name.removesuffix("_blocks")
        if codes.dtype not in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
            return None
        key = find_scales(name, tensors) if stem == name else f"{stem}_scales"
        if key is None:
            return None
        if key not in tensors:
            raise refuse(key, f"the checkpoint has {name} and needs this too, which it lacks")
        scales, groups = tensors[key], codes.shape[-1] if codes.ndim else 0
        grid = codes.shape[:-1] if stem != name else (*codes.shape[:-1], groups // 16)
        if groups % 16 or (stem != name and groups != 16) or len(grid) < 2 or scales.shape != grid:
            why = f"its {describe(scales)} do not fit {name}, {describe(codes)}, as MXFP4"
            raise refuse(key, why)
        if scales.dtype not in BYTE_SCALES:
            if stem != name or (powers := exponents(scales)) is None:
                raise refuse(key, f"expected E8M0 scales, got {describe(scales)}")
            scales = powers
        codes = codes.view(torch.uint8).reshape(*grid[:-1], -1)
        return cls(stem, (name, key), codes, scales.view(torch.uint8), (1, MX_BLOCK))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    @staticmethod
    def weight(planes: Sequence[Tensor], block: Block) -> Mxfp4:
        return Mxfp4(planes[0], planes[1])

    @classmethod
    def from_planes(cls, planes: Sequence[Tensor], block: Block) -> StoredQuantised:
        return cls("", (), planes[0].flatten(-2), planes[1], block)

    def for_kernels(self, is_flipped: bool) -> StoredQuantised | None:
        return None if is_flipped else self

    def planes(self) -> tuple[Tensor, ...]:
        return self.codes.unflatten(-1, (-1, 16)), self.scales

    def _elements(self, codes: Tensor) -> Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return torch.cat([sizes, -sizes])[nibbles.int()]
