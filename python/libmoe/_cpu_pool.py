"""CPU tensors for results and workspaces. Large ones come from the pool in extension/pool.c."""

import ctypes
import math
import os

import torch
from torch import Tensor

from . import _C
from ._torch_private import empty_on_cpu

LARGE = 4 << 20
_SWITCH = {"": True, "1": True, "on": True, "true": True, "0": False, "off": False, "false": False}


def serves(size: int) -> bool:
    if size < LARGE:
        return False
    setting = os.environ.get("MOE_CPU_POOL", "")
    is_on = _SWITCH.get(setting.strip().lower())
    if is_on is None:
        raise ValueError(f"MOE_CPU_POOL: expected 0 or 1, got {setting!r}")
    if not is_on:
        empty_cache()
    return is_on


def lend(size: int) -> Tensor:
    """Bytes that start on a page, and at offset 0 of their storage."""
    address, loan = _C.pool_lend(size)
    memory = (ctypes.c_char * size).from_address(address)
    memory.loan = loan  # type: ignore[attr-defined]  # the storage holds `memory` while it lives
    return torch.frombuffer(memory, dtype=torch.uint8)


def empty_cache() -> None:
    """Unmaps the large CPU buffers that libmoe has kept for reuse."""
    _C.pool_release()


def _pooled(meta: Tensor) -> Tensor:
    storage = lend(meta.nbytes).untyped_storage()
    return torch.empty(0, dtype=meta.dtype, device="cpu").set_(
        storage, 0, meta.shape, meta.stride()
    )


def empty(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if serves(math.prod(shape) * dtype.itemsize):
        return _pooled(torch.empty(shape, dtype=dtype, device="meta"))
    if len(shape) == 2:
        return empty_on_cpu(shape, (shape[1] or 1, 1), dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def empty_like(tensor: Tensor) -> Tensor:
    if serves(tensor.nbytes):
        return _pooled(torch.empty_like(tensor, device="meta"))
    return torch.empty_like(tensor)
