"""The quantiser."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_choice, check_tensor
from .fp8 import Fp8
from .integers import Int4
from .mxfp4 import Mxfp4
from .nvfp4 import Nvfp4

Made = Fp8 | Int4 | Mxfp4 | Nvfp4

# By name, with the number that must divide a row's inputs.
MULTIPLES = {"nvfp4": 16, "mxfp4": 32, "int4": 32, "fp8": 1}


def blank(name: str, format: str, rows: int, columns: int, device: Any) -> Made:
    """A matrix of zeros, whose `_quantised` gives any other."""
    if columns % MULTIPLES[format]:
        raise ValueError(
            f"{name}: {format} needs a multiple of {MULTIPLES[format]} inputs, got {columns}"
        )

    def zeros(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    if format == "fp8":
        scales = zeros(-(-rows // 128), -(-columns // 128), dtype=torch.float32)
        return Fp8(zeros(rows, columns, dtype=torch.float8_e4m3fn), scales)
    codes, groups = zeros(rows, columns // 2), columns // MULTIPLES[format]
    if format == "int4":
        return Int4(codes, zeros(rows, groups, dtype=torch.bfloat16), 32)
    if format == "mxfp4":
        return Mxfp4(codes.view(rows, groups, 16), zeros(rows, groups))
    least = torch.full((1, 1), 2.0**-64, dtype=torch.float32, device=device)
    return Nvfp4(codes, zeros(rows, groups, dtype=torch.float8_e4m3fn), least)


def finite(name: str, matrix: Tensor) -> Tensor:
    """In fp32."""
    values = matrix.detach().float().contiguous()
    if not values.abs().amax().isfinite():
        raise ValueError(f"{name}: has an infinity or a NaN, which cannot be quantised")
    return values


def quantize(weight: Tensor, format: str) -> Made:
    """Rounds `weight`, [E, out, in] or [out, in], to the nearest values of a format.

    "nvfp4" and "mxfp4" give an `Nvfp4` and an `Mxfp4`. "int4" gives an `Int4` in groups of 32, with
    bf16 scales and no zero points. "fp8" gives an `Fp8` in blocks of 128 x 128, with fp32 scales.
    It works on the weight's device, one expert at a time, and needs no calibration data.
    """
    check_tensor("weight", weight)
    check_choice("format", format, tuple(MULTIPLES))
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise ValueError(f"weight: expected floats of 16 bits or more, got {weight.dtype}")
    if weight.ndim not in (2, 3) or not weight.numel():
        raise ValueError(f"weight: expected shape [E, out, in] or [out, in], got {[*weight.shape]}")
    *stack, rows, columns = weight.shape
    empty = blank("weight", format, rows, columns, weight.device)
    fields = {name: t.new_empty(*stack, *t.shape) for name, t in empty._tensors().items()}
    for index in range(len(weight)) if stack else [...]:
        for name, tensor in empty._quantised(finite("weight", weight[index]))._tensors().items():
            fields[name][index] = tensor
    if "tensor_scale" in fields:
        fields["tensor_scale"] = fields["tensor_scale"].flatten()
    return replace(empty, **fields)  # type: ignore[arg-type]
