"""MXFP4: 4-bit floats, with a power of two for every 32."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .fp8 import multipliers
from .quantised import Block, Projection
from .scaled import Scaled, e2m1_codes, e2m1_values, float_steps


@dataclass(frozen=True, eq=False)
class Mxfp4(Scaled):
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

    def _block(self) -> Block:
        return 1, 32

    def _multipliers(self) -> Tensor:
        return multipliers(self.scales)

    def _elements(self) -> Tensor:
        return e2m1_values(self.blocks.flatten(-2))

    def _with_elements(self, elements: Tensor) -> "Mxfp4":
        return replace(self, blocks=e2m1_codes(elements).unflatten(-1, (-1, 16)))

    def _steps(self, elements: Tensor) -> Tensor:
        return float_steps(elements, 0.5, 1)

    def _block_fields(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        """The least power of two that brings the block under 7, where 6 is still the nearest."""
        exponents = (high.maximum(-low) / 3.5).view(torch.int32) >> 23 & 255
        return {"scales": exponents.clamp(min=1).to(torch.uint8)}
