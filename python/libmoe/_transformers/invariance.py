"""Under `set_batch_invariant`, a router's product runs on the library's GEMM.

PyTorch's own picks its kernel, and so the order of its sums, by the number of tokens.
"""

import contextlib
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._device import Device
from .._rows import grouped_linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if Device.flags:
        return grouped_linear(input, weight, None, bias)
    return F.linear(input, weight, bias)


class _Linears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))


def invariant_linears() -> contextlib.AbstractContextManager[Any]:
    """For products inside a submodule, which is still called for its hooks and adapters."""
    return _Linears() if Device.flags else contextlib.nullcontext()
