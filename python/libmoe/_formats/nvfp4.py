"""NVFP4: 4-bit floats, with an 8-bit float for every 16 and a scale for each expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .quantised import Projection, Quantised


@dataclass(frozen=True, eq=False)
class Nvfp4(Quantised):
    """uint8 `codes` [E, out, in / 2], float8_e4m3fn `scales` [E, out, in / 16], and an fp32
    multiplier for each expert in `tensor_scale` [E].

    That is ModelOpt's `weight_scale_2`, or 1 / compressed-tensors' `weight_global_scale`.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor

    def _projection(self, name: str) -> Projection:
        return Projection(
            self._field(name, "codes", torch.uint8),
            scales=self._field(name, "scales", torch.float8_e4m3fn),
            tensor_scale=torch.atleast_1d(self._field(name, "tensor_scale", torch.float32)),
            format="nvfp4",
        )
