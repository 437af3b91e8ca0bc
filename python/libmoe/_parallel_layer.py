"""`MoE` with a process group: the layer in parts, with an exchange around the experts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._activation import activate
from ._arguments import check_choice
from ._experts import ExpertsArgs, in_parallel, make_mlp
from ._layer import LayerRouting
from ._plan import KEEPS, plan
from ._routing import route
from ._rows import grouped_linear
from ._shards import EXPERT_PARAMETERS
from ._tensors import matrix, real_dtype, restore, vectors
from ._torch_private import never_compiled

if TYPE_CHECKING:
    from ._module import MoE


class _Averaged(torch.autograd.Function):
    """Divides a parameter's gradient by the number of ranks, and sums it over them for a copy."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: dist.ProcessGroup, is_copy: bool) -> Tensor:
        ctx.group, ctx.is_copy = group, is_copy
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gradient.div_(ctx.group.size())  # it comes fresh from one of our calls
        if ctx.is_copy:
            dist.all_reduce(gradient, group=ctx.group)
        return gradient, None, None


def _parameter(moe: MoE, name: str) -> Any:
    parameter, is_copy = getattr(moe, name), name not in EXPERT_PARAMETERS
    if parameter is None or not (moe.average_gradients or (moe._is_under_ddp and not is_copy)):
        return parameter
    assert moe.group is not None
    return _Averaged.apply(parameter, moe.group.group, is_copy)  # type: ignore[no-untyped-call]


def _linear(moe: MoE, x: Tensor, name: str, is_wide: bool = False) -> Tensor:
    bias = None if name == "shared_gate" else _parameter(moe, name + "_bias")
    dtype = real_dtype(x.dtype) if is_wide else None
    return grouped_linear(x, _parameter(moe, name), None, bias, dtype=dtype)


def _shared_expert(moe: MoE, x: Tensor) -> Tensor | None:
    if moe.shared_down is None:
        return None
    y = _linear(moe, activate(_linear(moe, x, "shared_gate_up"), moe.activation), "shared_down")
    return y if moe.shared_gate is None else y * _linear(moe, x, "shared_gate", True).sigmoid()


def _capacity(moe: MoE, x: Tensor, factor: float) -> Tensor:
    """From all ranks' tokens. It stays on the device, so a step with fixed rows never waits."""
    assert moe.group is not None
    own = math.prod(x.shape[:-1]) if isinstance(x, Tensor) else 0  # else x is refused in a moment
    slots = torch.full((), own * moe.k, device=moe.group._device_for(moe.down, x))
    dist.all_reduce(slots, group=moe.group.group)
    return (factor * slots.double()).div(slots.new_full((), moe.num_experts)).ceil()


@never_compiled
def parallel_layer(moe: MoE, x: Tensor, reports: bool) -> tuple[Tensor, LayerRouting | None]:
    assert moe.group is not None
    shared: Tensor | None = None
    routing: LayerRouting | None = None

    def all_but_the_experts() -> ExpertsArgs:
        nonlocal shared, routing
        check_choice("keep", moe.keep, KEEPS)
        flat = vectors("x", x)
        logits = _linear(moe, x, "router", is_wide=True)
        weights, ids = route(
            logits, moe.k, moe.score, moe.renormalize, moe.scale, moe.selection_bias,
            moe.groups, moe.keep_groups, moe.group_score,
        )  # fmt: skip
        shared = _shared_expert(moe, x)
        if reports:
            routing = LayerRouting(logits, ids, weights.detach(), plan(ids, moe.num_experts).counts)
        gate_up, down, gate_up_bias, down_bias = [
            _parameter(moe, name) for name in ("gate_up", "down", "gate_up_bias", "down_bias")
        ]
        mlp = make_mlp(x, gate_up, down, gate_up_bias, down_bias, moe.activation)
        slots = matrix("ids", ids), matrix("weights", weights)
        return ExpertsArgs(flat, *slots, mlp, None, None, None, moe.weight_on_input)

    factor = moe.capacity_factor
    capacity = None if factor is None else (_capacity(moe, x, factor), moe.keep)
    y = restore(in_parallel(moe.group, (moe.down, x), all_but_the_experts, capacity), x)
    return y if shared is None else (y + shared).to(y.dtype), routing
