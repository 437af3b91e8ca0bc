"""Huge pages for large results on the CPU, which PyTorch's allocator does not ask for.

A weight's gradient is fresh memory at every step, and faulting it in 4 KiB at a time can take as
long as computing it.
"""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(*fresh: Tensor) -> None:
    """Takes dense tensors that have just been allocated."""
    for tensor in fresh:
        if _ADVICE is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
            start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
            length = tensor.data_ptr() + tensor.nbytes - start
            _madvise(start, length - length % _HUGE_PAGE, _ADVICE)
