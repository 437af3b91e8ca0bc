"""Inference into an output and a workspace that the caller owns, as a serving engine does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _C, _device, _error_names
from ._arguments import check_storage, check_tensor
from ._call import REFUSALS
from ._operator import Operator
from ._torch_private import needs_dispatcher

_ALIGNMENT = _C.MOE_BUFFER_ALIGNMENT


class _SizeQuery:
    """Passed as a workspace, it takes the size and stops the call from running."""

    size = 0


def workspace_size(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> int:
    """The bytes of `workspace` that `function(*args, **kwargs)` needs, for `experts` or `layer`.

    Nothing is computed, so the tensors' values do not matter. The size is also enough for the same
    call with fewer tokens.
    """
    query = _SizeQuery()
    with torch.no_grad():
        function(*args, **kwargs, workspace=query)
    return query.size + _ALIGNMENT  # as the caller's tensor may start anywhere


def _aligned(workspace: Tensor, size: int) -> Tensor:
    start = -workspace.data_ptr() % _ALIGNMENT
    if workspace.nbytes < start + size:
        raise ValueError(f"workspace: expected {size + _ALIGNMENT} bytes, got {workspace.nbytes}")
    return workspace.view(-1).view(torch.uint8)[start : start + size]


def _check_workspace(workspace: Tensor, x: Tensor) -> None:
    check_tensor("workspace", workspace)
    if workspace.device != x.device or not workspace.is_contiguous():
        raise ValueError(f"workspace: expected a contiguous tensor on {x.device}")
    check_storage("workspace", workspace)


def _as_matrix(out: Tensor, x: Tensor, flat: Tensor) -> Tensor:
    check_tensor("out", out)
    if out.shape != x.shape:
        raise ValueError(f"out: expected shape {[*x.shape]}, got {[*out.shape]}")
    if out.ndim != 2 and not out.is_contiguous():
        raise ValueError("out: expected a contiguous tensor, or a matrix")
    return out if out.ndim == 2 else out.view(flat.shape)


def run_with_buffers(
    op: Operator[Any], args: Any, x: Tensor, out: Tensor | None, workspace: Any
) -> Sequence[Tensor]:
    """The outputs of `op`, the first being a matrix over `out`. `x` is as the user gave it."""
    y = None if out is None else _as_matrix(out, x, args.x)
    if torch.is_grad_enabled() and (
        op.wants_gradient(op.schema.flatten(args)) or (y is not None and y.requires_grad)
    ):
        name = "workspace" if out is None else "out"
        raise ValueError(f"{name}: is for inference, so make the call under torch.no_grad()")
    if needs_dispatcher(x):  # a compiler plans the memory itself, and autocast makes copies anyway
        outputs = op(args)
        if y is not None and (y.dtype, y.device) != (outputs[0].dtype, x.device):
            raise ValueError(f"out: expected {outputs[0].dtype} on {x.device}")
        return outputs if y is None else [y.copy_(outputs[0]), *outputs[1:]]

    device = _device.find(x.device, "x")
    named = op.allocate(args, device) if y is None else {"y": y, **op.allocate(args, device, "y")}
    if workspace is not None and not isinstance(workspace, _SizeQuery):
        _check_workspace(workspace, x)
    try:
        if isinstance(workspace, _SizeQuery):
            workspace.size = device.run_in(None, op.entry, args, named)
        else:
            allocate = device.allocate if workspace is None else partial(_aligned, workspace)
            device.run_in(allocate, op.entry, args, named)
    except REFUSALS as error:
        _error_names.rename(op.name, error)
        raise
    if y is not None:
        torch.autograd.graph.increment_version(y)  # in case autograd has saved what it held
    return [*named.values()]
