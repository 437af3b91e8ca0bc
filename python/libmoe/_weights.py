"""What may stand for a weight: a tensor, a quantised one, or either with an adapter."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import check_count, check_tensor


@dataclass(frozen=True, eq=False)
class Mxfp4:
    """As gpt-oss ships it: uint8 `blocks` [E, out, in / 32, 16] and `scales` [E, out, in / 32]."""

    blocks: Tensor
    scales: Tensor


@dataclass(frozen=True, eq=False)
class Fp8:
    """As DeepSeek-V3 ships it: a float8_e4m3fn `weight` [E, out, in], and an fp32 multiplier in
    `scales` for each `block` of (outputs, inputs)."""

    weight: Tensor
    scales: Tensor
    block: tuple[int, int] = (128, 128)


@dataclass(frozen=True, eq=False)
class LoRA:
    """base + scale * b @ a, which is never formed: `a` is [E, r, in] and `b` is [E, out, r]."""

    base: Tensor | Mxfp4 | Fp8
    a: Tensor
    b: Tensor
    scale: float = 1.0


Weight = Tensor | Mxfp4 | Fp8 | LoRA


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    py_sum: Tensor | None = None  # what the weight's gradient is added to
    scales: Tensor | None = None
    block_out: int | None = None
    block_in: int | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


def _check_type(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    check_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise ValueError(f"{name}: expected {dtype}, got {tensor.dtype}")


def _from_mxfp4(name: str, weight: Mxfp4, bias: Tensor | None) -> Projection:
    blocks = weight.blocks
    _check_type(name + ".blocks", blocks, torch.uint8)
    _check_type(name + ".scales", weight.scales, torch.uint8)
    if blocks.ndim < 3 or blocks.shape[-1] != 16:
        raise ValueError(
            f"{name}.blocks: expected shape [..., out, in / 32, 16], got {list(blocks.shape)}"
        )
    return Projection(blocks.flatten(-2), bias, None, weight.scales)


def _from_fp8(name: str, weight: Fp8, bias: Tensor | None) -> Projection:
    _check_type(name + ".weight", weight.weight, torch.float8_e4m3fn)
    _check_type(name + ".scales", weight.scales, torch.float32)
    if not isinstance(weight.block, (tuple, list)) or len(weight.block) != 2:
        raise TypeError(
            f"{name}.block: expected a pair (outputs, inputs) such as (128, 128), "
            f"got {weight.block!r}"
        )
    for length in weight.block:
        check_count(name + ".block", length)
    if torch.is_grad_enabled() and (weight.weight.requires_grad or weight.scales.requires_grad):
        raise ValueError(
            f"{name}: a quantised weight has no gradient; freeze it and its scales, "
            "and train a LoRA beside it"
        )
    return Projection(weight.weight, bias, None, weight.scales, *weight.block)


def make_projection(
    name: str, weight: Weight, bias: Tensor | None, total: Tensor | None, x: Tensor
) -> Projection:
    """`total` is what the weight's gradient is added to. Adapters are cast to x's type."""
    if isinstance(weight, Tensor):
        return Projection(weight, bias, total)
    if not isinstance(weight, (Mxfp4, Fp8, LoRA)):
        raise TypeError(f"{name}: expected a tensor, Mxfp4, Fp8 or LoRA, got {type(weight)}")
    if total is not None:
        raise ValueError(f"accumulate_into: needs {name} to be a plain tensor")
    if isinstance(weight, Mxfp4):
        return _from_mxfp4(name, weight, bias)
    if isinstance(weight, Fp8):
        return _from_fp8(name, weight, bias)
    if isinstance(weight.base, LoRA):
        raise TypeError(f"{name}.base: is a LoRA itself; join the two adapters along their rank")
    base = make_projection(name + ".base", weight.base, bias, None, x)
    check_tensor(name + ".a", weight.a)
    check_tensor(name + ".b", weight.b)
    is_one = not isinstance(weight.scale, Tensor) and weight.scale == 1  # a tensor may be learning
    b = weight.b if is_one else weight.b * weight.scale
    adapter = weight.a.to(x.dtype).contiguous(), b.to(x.dtype).contiguous()
    return Projection(base.weight, bias, None, base.scales, base.block_out, base.block_in, *adapter)
