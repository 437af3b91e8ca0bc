"""MXFP4 weights in checkpoints."""

from typing import Any

import torch

from ..._formats import Mxfp4
from .stored import (
    BYTE_SCALES,
    MX_BLOCK,
    Config,
    Spans,
    StoredQuantised,
    Tensors,
    describe,
    exponents,
    find_scales,
    needed,
    refuse,
)


class Mxfp4Blocks(StoredQuantised):
    """Two E2M1 codes in a byte, and an E8M0 scale for each 32 inputs.

    gpt-oss names them `_blocks` and `_scales`. DeepSeek-V4 has an int8 `weight` and its `scale`,
    and compressed-tensors a `weight_packed` and its `weight_scale`.
    """

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        codes, in_blocks = tensors[name], name.endswith("_blocks")
        if codes.dtype not in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
            return None
        stem = name.removesuffix("_blocks" if in_blocks else "_packed")
        if stem == name:
            key = find_scales(name, tensors)
        else:
            key = f"{stem}_scales" if in_blocks else f"{stem}_scale"
        if key is None:
            return None
        scales, width = needed(key, name, tensors), codes.shape[-1] if codes.ndim else 0
        grid = codes.shape[:-1] if in_blocks else (*codes.shape[:-1], width // 16)
        is_whole = width == 16 if in_blocks else width % 16 == 0
        if not is_whole or len(grid) not in (2, 3) or scales.shape != grid:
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

    def _spans(self) -> Spans:
        return {"codes": (1, 2), "scales": self.block}

    def read(self, device: Any) -> Mxfp4:
        return Mxfp4(self.codes.to(device).unflatten(-1, (-1, 16)), self.scales.to(device))
