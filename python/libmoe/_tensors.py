"""From tensors as users have them to the matrices that the library takes. Views where possible."""

import math

import torch
from torch import Tensor

from ._arguments import check_tensor


def matrix(name: str, tensor: Tensor) -> Tensor:
    """Merges the leading dimensions."""
    if type(tensor) is not Tensor:
        check_tensor(name, tensor)
    rank = tensor.ndim
    if rank == 2:
        return tensor
    if rank == 0:
        raise ValueError(f"{name}: expected at least one dimension")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def vectors(name: str, tensor: Tensor) -> Tensor:
    """A matrix with a unit inner stride."""
    tensor = matrix(name, tensor)
    return tensor if tensor.stride()[1] == 1 else tensor.contiguous()


def per_token(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """A matrix with a row for each token of `x`. Merging would hide a transposed batch."""
    flat = matrix(name, tensor)
    if flat is not tensor and tensor.ndim == x.ndim > 2 and tensor.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name}: expected the leading dimensions {[*x.shape[:-1]]}, got {[*tensor.shape[:-1]]}"
        )
    return flat


def restore(result: Tensor, like: Tensor) -> Tensor:
    """Gives a matrix the leading dimensions of `like`."""
    return result if like.ndim == 2 else result.view(*like.shape[:-1], result.shape[-1])


def indices(name: str, tensor: Tensor | None) -> Tensor | None:
    """A dense int32 list, from a list or a single number of either integer type."""
    if tensor is None:
        return None
    check_tensor(name, tensor)
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1).to(torch.int32)
    return tensor.view(1) if tensor.ndim == 0 else tensor.contiguous()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return dtype if dtype == torch.float64 else torch.float32
