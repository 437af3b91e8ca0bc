"""Under `set_batch_invariant`, a router's sums run on the library's GEMM.

PyTorch picks its own kernels, and so the order of their sums, by the number of tokens.
"""

import contextlib
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._C import MOE_BATCH_INVARIANT
from .._device import Device
from .._rows import grouped_linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if Device.flags & MOE_BATCH_INVARIANT:
        return grouped_linear(input, weight, None, bias)
    return F.linear(input, weight, bias)


class _Linears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.mean and args[1:] == (-1,) and kwargs == {"keepdim": True}:  # a norm's
            width = args[0].shape[-1]
            return linear(args[0], args[0].new_ones(1, width)) / width
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))


def invariant_linears() -> contextlib.AbstractContextManager[Any]:
    """For products and norms in a submodule, which is still called for its hooks and adapters."""
    return _Linears() if Device.flags & MOE_BATCH_INVARIANT else contextlib.nullcontext()
