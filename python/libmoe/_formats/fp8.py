"""FP8: 8-bit floats, with a scale for each block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._arguments import check_count
from .quantised import FLOATS, Block, Projection, block_in
from .scaled import Scaled, float_steps

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def multipliers(scales: Tensor) -> Tensor:
    """In fp32. A byte is E8M0, and stands for 2^(byte - 127)."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@dataclass(frozen=True, eq=False)
class Fp8(Scaled):
    """A float8_e4m3fn `weight` [E, out, in], and a multiplier in `scales` for each `block` of
    (outputs, inputs): fp32, 16-bit, or E8M0 as uint8 or float8_e8m0fnu.

    DeepSeek-V3's blocks are the default. A scale for each channel is (1, in), one for each expert
    is (out, in), and MXFP8 is (1, 32).
    """

    weight: Tensor
    scales: Tensor
    block: tuple[int, int] = (128, 128)

    def _projection(self, name: str) -> Projection:
        if not isinstance(self.block, (tuple, list)) or len(self.block) != 2:
            raise TypeError(
                f"{name}.block: expected a pair (outputs, inputs) such as (128, 128), "
                f"got {self.block!r}"
            )
        for length in self.block:
            check_count(name + ".block", length)
        weight = self._field(name, "weight", torch.float8_e4m3fn)
        scales = self._field(name, "scales", *FLOATS, torch.uint8, torch.float8_e8m0fnu)
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        outputs = self.block[0]
        inputs = block_in(name + ".block", self.block[1], weight.shape[-1] if weight.ndim else 0)
        return Projection(weight, scales=scales, block_out=outputs, block_in=inputs, format="fp8")

    def _block(self) -> Block:
        return self.block

    def _multipliers(self) -> Tensor:
        return multipliers(self.scales)

    def _elements(self) -> Tensor:
        return self.weight.float()

    def _with_elements(self, elements: Tensor) -> "Fp8":
        return replace(self, weight=elements.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn))

    def _steps(self, elements: Tensor) -> Tensor:
        return float_steps(elements, 2**-9, 3)

    def _block_fields(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        return {"scales": high.maximum(-low) / LARGEST}
