"""NVFP4: 4-bit floats, with an 8-bit float for every 16 and a scale for each expert."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .fp8 import LARGEST
from .quantised import Block, Projection
from .scaled import Scaled, e2m1_codes, e2m1_values, float_steps


@dataclass(frozen=True, eq=False)
class Nvfp4(Scaled):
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

    def _block(self) -> Block:
        return 1, 16

    def _row_scales(self) -> Tensor:
        """A matrix that joins a gate and an up may have a tensor scale for each half."""
        each = len(self.scales) // self.tensor_scale.numel()
        return self.tensor_scale.reshape(-1, 1).repeat_interleave(each, 0)

    def _multipliers(self) -> Tensor:
        return self.scales.float() * self._row_scales()

    def _elements(self) -> Tensor:
        return e2m1_values(self.codes)

    def _with_elements(self, elements: Tensor) -> "Nvfp4":
        return replace(self, codes=e2m1_codes(elements))

    def _steps(self, elements: Tensor) -> Tensor:
        return float_steps(elements, 0.5, 1)

    def _block_fields(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        scales = high.maximum(-low) / (6 * self._row_scales())
        return {"scales": scales.clamp(max=LARGEST).to(torch.float8_e4m3fn)}

    def _with_room_for(self, values: Tensor) -> "Nvfp4":
        """Doubling keeps a power of two one, whose reciprocal is then exact in a checkpoint."""
        parts = self.tensor_scale.reshape(-1, 1).double()
        largest = values.reshape(len(parts), -1).abs().amax(1, keepdim=True)
        reach = 6 * LARGEST * 17 / 16  # clamping so far costs no more than rounding a scale does
        factors = (largest / (reach * parts)).log2().ceil().clamp(min=0).exp2()
        scales = self.scales.double().unflatten(0, (len(parts), -1)) / factors[:, None]
        grown = (parts * factors).float().view(self.tensor_scale.shape)
        return replace(self, scales=scales.flatten(0, 1).to(self.scales.dtype), tensor_scale=grown)
