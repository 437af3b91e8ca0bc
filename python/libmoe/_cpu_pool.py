"""Large CPU buffers that need few page faults.

A weight's gradient is fresh memory at every step, and faulting it in can take as long as computing
it. So large buffers get huge pages, and are kept for the next step when their last tensor has gone.
Linux is told that it may take a kept buffer's pages back, which it does when memory is short.
"""

import ctypes
import math
import mmap
import weakref

import torch
from torch import Tensor

LARGE = 4 << 20
_HUGE_PAGE = 2 << 20
# What compiled graphs allocate with: half the time of torch.empty, which shows in decoding.
_empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _first_page(tensor: Tensor) -> int:
    return tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE


def _advise(tensor: Tensor, advice: str) -> None:
    """Of the whole huge pages in a dense tensor."""
    start = _first_page(tensor)
    length = tensor.data_ptr() + tensor.nbytes - start
    if hasattr(mmap, advice):
        _madvise(start, length - length % _HUGE_PAGE, getattr(mmap, advice))


class Pool:
    """A block may come back on any thread and amid any call, so there is no lock to wait for."""

    def __init__(self) -> None:
        self.spare: dict[int, Tensor] = {}  # by address, the oldest first
        self.lent: dict[int, int] = {}  # bytes, likewise
        self.most_lent = 0

    def lend(self, size: int) -> Tensor:
        """Bytes that start on a page, and at offset 0 of their storage."""
        unit = max(_HUGE_PAGE, 1 << size.bit_length() >> 4)  # so that nearby sizes share a block
        block = self._find(size + -size % unit + _HUGE_PAGE)
        self.lent[block.data_ptr()] = block.nbytes
        self.most_lent = max(self.most_lent, sum(self.lent.copy().values()))
        # The tensor's storage holds this object for as long as it lives.
        memory = (ctypes.c_char * size).from_address(_first_page(block))
        weakref.finalize(memory, self._take_back, block).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _find(self, size: int) -> Tensor:
        spare = self.spare.copy()
        for address, block in reversed(spare.items()):
            if block.nbytes == size and self.spare.pop(address, None) is block:
                return block
        # Before growing, cut the spare blocks down to the most that was ever in use at once.
        excess = sum(block.nbytes for block in spare.values()) - self.most_lent
        for address, block in spare.items():
            if excess > 0:
                self.spare.pop(address, None)
            excess -= block.nbytes
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
        _advise(block, "MADV_HUGEPAGE")
        return block

    def _take_back(self, block: Tensor) -> None:
        _advise(block, "MADV_FREE")
        del self.lent[block.data_ptr()]
        self.spare[block.data_ptr()] = block


pool = Pool()


def _pooled(meta: Tensor) -> Tensor:
    storage = pool.lend(meta.nbytes).untyped_storage()
    return torch.empty(0, dtype=meta.dtype, device="cpu").set_(
        storage, 0, meta.shape, meta.stride()
    )


def empty(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if math.prod(shape) * dtype.itemsize >= LARGE:
        return _pooled(torch.empty(shape, dtype=dtype, device="meta"))
    if _empty_strided and len(shape) == 2:
        matrix: Tensor = _empty_strided(shape, (shape[1] or 1, 1), dtype)
        return matrix
    return torch.empty(shape, dtype=dtype, device=device)


def empty_like(tensor: Tensor) -> Tensor:
    if tensor.nbytes < LARGE:
        return torch.empty_like(tensor)
    return _pooled(torch.empty_like(tensor, device="meta"))
