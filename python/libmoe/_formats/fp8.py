"""FP8: 8-bit floats, with a scale for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._arguments import check_count
from .quantised import Projection, Quantised


@dataclass(frozen=True, eq=False)
class Fp8(Quantised):
    """As DeepSeek-V3 ships it: a float8_e4m3fn `weight` [E, out, in], and an fp32 multiplier in
    `scales` for each `block` of (outputs, inputs)."""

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
        scales = self._field(name, "scales", torch.float32)
        outputs, inputs = self.block
        return Projection(weight, scales=scales, block_out=outputs, block_in=inputs, format="fp8")
