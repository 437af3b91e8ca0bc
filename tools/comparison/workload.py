"""The models' shapes, their random operands, and each way of running the experts on them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from .timing import Job

Experts = Callable[..., Tensor]  # takes Operands


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


MODELS = {
    "gpt-oss-test": Shape(4096, 2880, 2880, 8, 2),
    "gpt-oss-20b": Shape(8192, 2880, 2880, 32, 4),
    "qwen3-30b": Shape(8192, 2048, 768, 128, 8),
    "qwen3.5-35b": Shape(8192, 2048, 512, 256, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "fine-7b": Shape(24576, 1536, 256, 128, 8),
    "deepseek-v3-ep8": Shape(8192, 7168, 2048, 32, 8),
    "deepseek-v3-tp8": Shape(8192, 7168, 256, 256, 8),
}


class Operands(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=scale).requires_grad_()


def draw_routing(shape: Shape, skewed: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and weights from random logits. If skewed, every first choice is expert 0."""
    logits = torch.randn(shape.tokens, shape.experts, device="cuda")
    if skewed:
        logits[:, 0] = logits.amax(dim=1) + 0.1
    chosen, ids = logits.topk(shape.top_k)
    return ids, chosen.softmax(dim=1).requires_grad_()


def draw(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> Operands:
    tokens, hidden, width, experts, _ = shape
    return Operands(
        normal(tokens, hidden, dtype=dtype),
        *draw_routing(shape),
        normal(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5),
        normal(experts, hidden, width, dtype=dtype, scale=width**-0.5),
    )


def swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def transformers_default(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    module = SimpleNamespace(
        num_experts=len(down),
        gate_up_proj=gate_up,
        down_proj=down,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        _apply_gate=swiglu,
    )
    return grouped_mm_experts_forward(cast(Any, module), x, ids, weights)


def sorted_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """What torch.compile is given: a sort, two grouped GEMMs and the inverse gather."""
    tokens, top_k = ids.shape
    owners, slots = ids.flatten().sort()
    experts = torch.arange(len(down), device=ids.device)
    ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
    z = torch._grouped_mm(x[slots // top_k], gate_up.mT, ends)
    rows = torch._grouped_mm(swiglu(z), down.mT, ends)
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))
    return (rows[places].view(tokens, top_k, -1) * weights[..., None]).sum(dim=1).to(x.dtype)


def training(
    experts: Experts, operands: tuple[Any, ...], d_y: Tensor
) -> Callable[[], list[Tensor]]:
    """A job that gives y, and the gradient of every operand that has one."""
    tensors = [t for item in operands for t in (item if isinstance(item, tuple) else (item,))]
    leaves = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]

    def step() -> list[Tensor]:
        y = experts(*operands)
        return [y, *torch.autograd.grad(y, leaves, d_y)]

    return step


def inference(experts: Experts, operands: tuple[Any, ...]) -> Job:
    return torch.no_grad()(lambda: experts(*operands))


def bound(shape: Shape, operands: Operands, backward: bool = True) -> Job:
    """The same FLOPs as cuBLAS batched GEMMs over even experts, with nothing else."""
    rows = max(shape.tokens * shape.top_k // shape.experts, 1)
    x, a, z = (
        normal(shape.experts, rows, width, dtype=operands.x.dtype)
        for width in (shape.hidden, shape.intermediate, 2 * shape.intermediate)
    )
    products = [(x, operands.gate_up.mT), (a, operands.down.mT)]
    if backward:
        products += [(x, operands.down), (x.mT, a), (z, operands.gate_up), (z.mT, x)]

    @torch.no_grad()
    def run() -> None:
        for left, right in products:
            torch.bmm(left, right)

    return run
