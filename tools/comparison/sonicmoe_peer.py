"""SonicMoE 0.1.2's training step, with the ids given. Its first step at a shape tunes it."""

from collections.abc import Callable

import torch
from torch import Tensor

import libmoe

from .peers import installed, module, or_left_out
from .timing import require_close
from .workload import Operands, training


def step_of(operands: Operands, d_y: Tensor) -> Callable[[], list[Tensor]]:
    sonicmoe, activations = module("sonicmoe"), module("sonicmoe.enums").ActivationType
    tokens, top_k = operands.ids.shape
    token_of_slot = torch.arange(tokens, device=d_y.device).repeat_interleave(top_k).int()

    def experts(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        y: Tensor = sonicmoe.moe_general_routing_inputs(
            x,
            router_scores=weights.flatten(),
            token_indices=token_of_slot,
            expert_indices=ids.flatten(),
            w1=gate_up.permute(1, 2, 0),
            b1=None,
            w2=down.permute(1, 2, 0),
            b2=None,
            E=len(down),
            stream_id=torch.cuda.current_stream().cuda_stream,
            activation_type=activations.SWIGLU,
            concat_layout=True,
        )[0]
        return y

    return training(experts, operands._replace(ids=operands.ids.int()), d_y)


def sonicmoe_step(name: str, operands: Operands) -> Callable[[], list[Tensor]] | None:
    """The step, if SonicMoE is installed, runs, and gives libmoe's result and gradients."""
    if installed("sonicmoe"):
        d_y = torch.randn_like(operands.x)
        expected = training(libmoe.experts, operands, d_y)()
        with or_left_out(f"SonicMoE for {name}"):
            step = step_of(operands, d_y)
            require_close("beside libmoe", step(), expected)
            return step
    return None
