"""MXFP4: 4-bit floats, with a power of two for every 32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .quantised import Projection, Quantised


@dataclass(frozen=True, eq=False)
class Mxfp4(Quantised):
    """As gpt-oss ships it: uint8 `blocks` [E, out, in / 32, 16] and `scales` [E, out, in / 32]."""

    blocks: Tensor
    scales: Tensor

    def _projection(self, name: str) -> Projection:
        blocks = self._field(name, "blocks", torch.uint8)
        scales = self._field(name, "scales", torch.uint8)
        if blocks.ndim < 3 or blocks.shape[-1] != 16:
            raise ValueError(
                f"{name}.blocks: expected shape [..., out, in / 32, 16], got {list(blocks.shape)}"
            )
        return Projection(blocks.flatten(-2), scales=scales, format="mxfp4")
