"""Experts that stay on the CPU in a model on another device, so that only activations cross."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._device import this_thread
from .packed import is_quantised
from .takeover import override

Conversion = Callable[[Tensor], Tensor]
FEW_TOKENS = 4  # with more, the experts take far longer than the Python around them


def stays_on_cpu(experts: nn.Module) -> bool:
    return "_stays_on_cpu" in experts.__dict__


def _without_leaving(convert: Conversion, tensor: Tensor) -> Tensor:
    like = convert(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    return convert(tensor) if like.is_cpu or like.is_meta else tensor.to("cpu", like.dtype)


def apply_on_cpu(module: Any, convert: Conversion, *args: Any, **kwargs: Any) -> Any:
    """For experts, or adapters around them: the `_apply` behind `to`, `cuda` and `half`.

    Trainers move a whole model to their device without being asked.
    """
    if stays_on_cpu(module.get_base_layer() if hasattr(module, "base_layer") else module):
        convert = partial(_without_leaving, convert)
    return module._libmoe_base._apply(module, convert, *args, **kwargs)


def hold_on_cpu(experts: nn.Module) -> None:
    override(experts, _apply=apply_on_cpu)
    vars(experts)["_stays_on_cpu"] = True


class _Return(torch.autograd.Function):
    """A copy to the device. Its backward reads a saved tensor, so that a checkpointed layer is
    recomputed before the CPU's part begins. Autograd runs each device on a thread of its own, and
    the CPU's could otherwise start a second recomputation, beside that for a shared expert."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, device: torch.device) -> Tensor:
        ctx.save_for_backward(y.new_empty(0))
        return y.to(device)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        (like,) = ctx.saved_tensors
        return d_y.to(like.device), None


_return: Callable[..., Tensor] = _Return.apply


def _fetch(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies to the CPU, with one wait and not three. A compiler could move that wait."""
    queued = x.is_cuda and not torch.compiler.is_compiling()
    ids, weights = (each.to("cpu", non_blocking=queued) for each in (ids, weights))
    return x.cpu(), ids, weights  # x's copy is last on the stream, and waits


def _sparing_this_thread(forward: Callable[..., Tensor], *args: Any) -> Tensor:
    """This thread drives the GPU, several times more slowly once weights have filled its caches."""
    this_thread.flags = _C.MOE_SPARE_CALLER
    try:
        return forward(*args)
    finally:
        this_thread.flags = 0


def cross(
    forward: Callable[..., Tensor], experts: nn.Module, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Plain experts compute in their own type, as autocast would copy them at every call."""
    kind = x.device.type
    if not torch.compiler.is_compiling() and ids.shape[:-1].numel() <= FEW_TOKENS:
        forward = partial(_sparing_this_thread, forward)
    casts = torch.is_autocast_enabled(kind) and is_quantised(experts)
    with torch.autocast("cpu", torch.get_autocast_dtype(kind)) if casts else nullcontext():
        y = forward(experts, *_fetch(x, ids, weights))
    if y.requires_grad:
        return _return(y, x.device)
    return y.to(x.device, non_blocking=x.is_cuda)  # CUDA has read pageable memory when this returns
