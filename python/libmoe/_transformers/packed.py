"""Experts modules whose weights are still quantised."""

from typing import Any

import torch
from torch import Tensor, nn

from .._weights import Fp8, Mxfp4

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
NEEDS_PATCH = (
    "an update cannot be added to quantised experts: call libmoe.patch(model) once it has its "
    "adapters, and do not merge them"
)


class Outline(nn.Parameter):
    """Has the name, shape, type and device of a packed weight, for PEFT to target, but no elements.

    Its data has one more dimension, of length zero, so that copying and moving keep the shape.
    """

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.size()[:-1]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.baddbmm, Tensor.add):
            raise RuntimeError(NEEDS_PATCH)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _fp8_parts(module: Any, name: str) -> tuple[Tensor, Tensor] | None:
    """Codes and scales, as `from_pretrained` or transformers' own loader keeps them."""
    if (codes := getattr(module, f"{name}_codes", None)) is not None:
        bits = getattr(module, f"{name}_scale_bits")
        return codes.view(torch.float8_e4m3fn), bits.view(torch.float32)
    scales = getattr(module, f"{name}_scale_inv", None)
    return None if scales is None else (getattr(module, name), scales)


def weight_of(module: Any, name: str) -> Tensor | Mxfp4 | Fp8:
    """One of a module's projections, as [E, out, in]."""
    if (blocks := getattr(module, f"{name}_blocks", None)) is not None:
        return Mxfp4(blocks, getattr(module, f"{name}_scales"))
    if (parts := _fp8_parts(module, name)) is None:
        weight: Tensor = getattr(module, name)
        return weight.mT if module.is_transposed else weight
    if nn.utils.parametrize.is_parametrized(module):
        raise RuntimeError(NEEDS_PATCH)
    if not is_supported(module):
        raise NotImplementedError(
            f"{name}: libmoe takes float8_e4m3fn experts in blocks, which keep gate and up apart"
        )
    (codes, scales), (block_out, block_in) = parts, module.block_size
    return Fp8(codes.detach(), scales.detach().float(), (block_out, block_in))


def is_supported(module: Any) -> bool:
    """False for quantised experts in a format that the library does not have."""
    if (parts := _fp8_parts(module, "down_proj")) is None:
        return hasattr(module, "down_proj_blocks") or module.down_proj.element_size() > 1
    codes, scales = parts
    return (
        codes.dtype == torch.float8_e4m3fn
        and module.block_size is not None
        and scales.is_floating_point()
        # Gate and up come with blocks of their own, which must still line up once they are joined.
        and (not module.has_gate or codes.shape[2] % module.block_size[0] == 0)
    )
