"""Adding a weight's gradient to its `.grad` inside the GEMM, where nothing needs it apart."""

from typing import Any

import torch
from torch import Tensor

from ._torch_private import has_gradient_hooks, will_accumulate

is_fused = False


def set_fused_accumulation(enabled: bool) -> None:
    """Lets backward add weights' gradients straight to `.grad`, in the whole process.

    Over micro-batches, that saves a second copy of each gradient and the pass that adds it. A
    weight with hooks is left to autograd. Hooks that PyTorch does not reveal, on a weight's `.mT`
    view or before its accumulator node, get None for a gradient.
    """
    global is_fused
    is_fused = enabled


def _grad_of(node: Any, weight: Tensor) -> Tensor | None:
    """`weight` is an operand, and `node` takes its gradient. Gives `.grad`, laid out as it is."""
    is_transposed = node.name() == "TransposeBackward0"
    if is_transposed:
        node = node.next_functions[0][0]
    parameter = getattr(node, "variable", None)
    if parameter is None or has_gradient_hooks(parameter) or not will_accumulate(node):
        return None
    grad: Tensor = parameter.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.requires_grad:
        return None
    grad = grad.mT if is_transposed else grad
    is_alike = (grad.shape, grad.stride(), grad.dtype) == (
        weight.shape,
        weight.stride(),
        weight.dtype,
    )
    return grad if is_alike else None


def fused_sums(weights: dict[int, tuple[Any, Tensor]]) -> dict[int, Tensor]:
    """For a backward pass, as `.grad` may have changed since forward.

    `weights` has each one's autograd node and value, and the answer has the same keys.
    """
    sums: dict[int, Tensor] = {}
    for key, (node, weight) in weights.items():
        grad = _grad_of(node, weight)
        if grad is not None and all(grad.data_ptr() != other.data_ptr() for other in sums.values()):
            torch.autograd.graph.increment_version(grad)
            sums[key] = grad
    return sums
