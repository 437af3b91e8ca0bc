"""Experts modules whose weights are still quantised."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_private import as_plain_tensors
from .._weights import Fp8, Mxfp4
from .checkpoints.formats import WHOLE, Block, Fp8Blocks, StoredQuantised, multipliers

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Outline, (self.data, False)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.baddbmm, Tensor.add):
            raise RuntimeError(NEEDS_PATCH)
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))


class Packing(NamedTuple):
    """How a module holds one projection. Its planes are integers, which a cast leaves alone."""

    kind: type[StoredQuantised]
    block: Block


def is_quantised(module: Any) -> bool:
    return "_packing" in module.__dict__ or hasattr(module, "down_proj_scale_inv")


def _from_transformers(module: Any, name: str, scales: Tensor) -> Mxfp4 | Fp8 | None:
    """A projection of its FP8Experts, if the kernels take it as it is."""
    codes, scales = getattr(module, name).detach(), scales.detach()
    _, rows, columns = codes.shape
    if codes.dtype == torch.int8 and scales.element_size() == 1:
        return Mxfp4(codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8))
    height, width = module.block_size or (WHOLE, WHOLE)
    if codes.dtype != torch.float8_e4m3fn or width % 32:
        return None
    is_joined = scales.shape[1:] == (-(-rows // height), -(-columns // width))
    is_cut = name == "gate_up_proj" and rows // 2 % height != 0
    if is_joined and not is_cut and width != WHOLE:
        return Fp8(codes, multipliers(scales), (height, width))
    if is_joined and is_cut and scales.shape[1] == 2 * -(-(rows // 2) // height):
        return None  # gate and up may have had blocks of their own, and nothing says whether
    stored = Fp8Blocks(name, (name, f"{name}_scale_inv"), codes, scales, (height, width))
    fitted = stored.in_blocks((height, width))
    ready = fitted and fitted.for_kernels(is_flipped=False)
    return Fp8(codes, multipliers(ready.scales), ready.block) if ready else None


def weight_of(module: Any, name: str) -> Tensor | Mxfp4 | Fp8:
    """One of a module's projections, as [E, out, in]."""
    if "_packing" in module.__dict__ and name in module._packing:
        packing: Packing = module._packing[name]
        kind, block = packing
        return kind.weight([getattr(module, name + suffix) for suffix in kind.PLANES], block)
    if (scales := getattr(module, f"{name}_scale_inv", None)) is None:
        weight: Tensor = getattr(module, name)
        return weight.mT if module.is_transposed else weight
    if nn.utils.parametrize.is_parametrized(module):
        raise RuntimeError(NEEDS_PATCH)
    if (quantised := _from_transformers(module, name, scales)) is None:
        raise NotImplementedError(
            f"{name}: libmoe cannot take these {type(module).__name__} as transformers has loaded "
            "them; use libmoe.from_pretrained"
        )
    return quantised


def is_supported(module: Any) -> bool:
    """False for quantised experts in a format that the library does not have."""
    for name in "gate_up_proj" if module.has_gate else "up_proj", "down_proj":
        if (scales := getattr(module, f"{name}_scale_inv", None)) is not None:
            if _from_transformers(module, name, scales) is None:
                return False
        elif name not in getattr(module, "_packing", ()):
            weight = getattr(module, name, None)
            if weight is None or weight.element_size() == 1:
                return False
    return True
