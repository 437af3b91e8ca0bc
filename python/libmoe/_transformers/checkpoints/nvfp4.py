"""NVFP4 weights in checkpoints."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._formats import Nvfp4
from .stored import Config, Spans, StoredQuantised, Tensors, describe, is_wide, needed, refuse


@dataclass(frozen=True, eq=False)
class Nvfp4Blocks(StoredQuantised):
    """Two E2M1 codes in a byte, an FP8 `weight_scale` for each 16 inputs, and one more scale.

    ModelOpt multiplies `weight` by `weight_scale_2`. compressed-tensors divides `weight_packed` by
    `weight_global_scale`. The block is that last scale's rows, by 16.
    """

    tensor_scale: Tensor
    divides: bool

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        codes, stem = tensors[name], name.removesuffix("_packed")
        keys = name, f"{stem}_scale", f"{stem}_scale_2" if stem == name else f"{stem}_global_scale"
        has_fp8_scales = keys[1] in tensors and tensors[keys[1]].dtype == torch.float8_e4m3fn
        if codes.dtype != torch.uint8 or not (has_fp8_scales or keys[2] in tensors):
            return None
        scales, overall = (needed(key, name, tensors) for key in keys[1:])
        fits = codes.ndim in (2, 3) and codes.shape[-1] % 8 == 0
        if not (fits and has_fp8_scales) or scales.shape != codes[..., ::8].shape:
            why = f"its {describe(scales)} do not fit {name}, {describe(codes)}, as NVFP4"
            raise refuse(keys[1], why)
        stack = codes.shape[:-2]
        if not is_wide(overall) or overall.numel() not in (1, stack.numel()):
            raise refuse(keys[2], f"expected a float for each matrix, got {describe(overall)}")
        overall = overall.flatten().expand(stack.numel()).view(*stack, 1, 1)
        return cls(stem, keys, codes, scales, (codes.shape[-2], 16), overall, stem != name)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    def _spans(self) -> Spans:
        return {"codes": (1, 2), "scales": (1, 16)}

    def read(self, device: Any) -> Nvfp4:
        overall = self.tensor_scale.to(device, torch.float32)
        overall = overall.reciprocal() if self.divides else overall
        return Nvfp4(self.codes.to(device), self.scales.to(device), overall)
