"""Confirms that a forward of ours computes what a router, or Llama-4's block, does.

The module's own parameters may be on any device or none, so both run on a stand-in with random
ones, on the CPU.
"""

import inspect
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .experts import llama4_block_forward, llama4_experts_forward
from .probing import SCALARS, probe
from .takeover import Forward, original_forward, take_over

# Tokens come in a run for each size of logits. The larger ones reach any clamp.
_SIZES = (0.1, 1.0, 8.0, 64.0)
_RUN = 16


def _random(like: Tensor, dtype: torch.dtype, experts: int) -> Tensor:
    shape = getattr(like, "ds_shape", like.shape)  # DeepSpeed keeps a sharded one's shape there
    if not like.is_floating_point():  # a table of each token's experts
        return (torch.randint(experts, (shape[0], 1)) + torch.arange(shape[1])) % experts
    return (torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 0.3)).to(dtype)


def _stand_in(module: nn.Module, dtype: torch.dtype, experts: int) -> Any:
    """Has the module's class and settings, and none of its hooks."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    skipped = {*vars(twin), "forward", "_old_forward", "_hf_hook"}
    vars(twin).update({name: value for name, value in vars(module).items() if name not in skipped})
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        vars(twin)[name] = None if tensor is None else _random(tensor, dtype, experts)
    for name, part in module.named_children():
        twin._modules[name] = _stand_in(part, dtype, experts)
    return twin


def _tokens(width: int) -> Tensor:
    sizes = torch.tensor(_SIZES).repeat_interleave(_RUN)
    return torch.randn(len(sizes), width) * sizes[:, None]


def _near(ours: Tensor, theirs: Tensor, bound: float) -> Tensor:
    """For each size of logits, how many tokens agree."""
    error = (ours - theirs).abs().amax(1)
    return (error <= bound * theirs.abs().amax(1)).view(-1, _RUN).sum(1)


def _kinds(results: Any) -> list[tuple[torch.dtype, torch.Size]]:
    return [(result.dtype, result.shape) for result in results]


def _outcome(results: Any, x: Tensor, slopes: Tensor) -> list[Tensor]:
    """The logits, each expert's weight, and x's gradient: all free of the order of the slots."""
    logits, weights, ids = results if results[0].is_floating_point() else results[::-1]
    dense = torch.zeros_like(slopes).scatter_add(1, ids, weights.float())
    (d_x,) = torch.autograd.grad(((dense + logits) * slopes).sum(), x)
    return [logits, dense, d_x[:-_RUN]]  # the largest logits give some routers NaN gradients


def _router_agrees(router: nn.Module, ours: Forward) -> bool:
    theirs = original_forward(router)
    names = [*inspect.signature(theirs).parameters][2:]
    if names != [*inspect.signature(ours).parameters][2 : 2 + len(names)]:
        return False
    shapes = (getattr(p, "ds_shape", p.shape) for p in router.parameters())
    experts, width = next(shape for shape in shapes if len(shape) == 2)
    x, slopes = _tokens(width).requires_grad_(), torch.randn(len(_SIZES) * _RUN, experts)
    others = {
        "input_ids": torch.arange(len(x)) % len(getattr(router, "tid2eid", x)),
        "e_score_correction_bias": 0.1 * torch.randn(experts),
    }
    more = [others[name] for name in names]

    twin = _stand_in(router, torch.bfloat16, experts)
    if _kinds(ours(twin, x.bfloat16(), *more)) != _kinds(theirs(twin, x.bfloat16(), *more)):
        return False
    twin = _stand_in(router, torch.float32, experts)
    for is_training in False, True:
        twin.train(is_training)
        got, want = (_outcome(f(twin, x.float(), *more), x, slopes) for f in (ours, theirs))
        # A near-tie may send one token elsewhere.
        if any(_near(*pair, 1e-4).min() < _RUN - 1 for pair in zip(got, want, strict=True)):
            return False
    return True


def _llama4_agrees(block: Any, experts: nn.Module) -> bool:
    """Its experts are too large to stand in for, so this builds a small block of its class."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_local_experts": block.num_experts}
    config = SimpleNamespace(**sizes, num_experts_per_tok=block.top_k, hidden_act="silu")
    twin = type(block)(config).float()
    if original_forward(twin.experts) is not original_forward(experts):
        return False
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.normal_(std=32**-0.5)
        twin.router.weight /= 16  # sigmoids that reach 1 would tie
        x = _tokens(32)
        twin.__class__ = next(c for c in type(twin).__mro__ if not hasattr(c, "_libmoe_base"))
        wanted = [twin.train(is_training)(x.clone()) for is_training in (False, True)]
        take_over(twin.experts, llama4_experts_forward)
        got = llama4_block_forward(twin, x)
    pairs = [pair for want in wanted for pair in zip(got, want, strict=True)]
    return all(_near(*pair, 1e-4).min() >= _RUN - 1 for pair in pairs)


def _likeness(module: nn.Module) -> Hashable:
    return tuple(
        (
            type(part),
            *(item for item in vars(part).items() if isinstance(item[1], SCALARS)),
            *(tensor.shape for tensor in part.parameters(recurse=False)),
        )
        for part in module.modules()
    )


class Probes:
    """Remembers its answers, as the layers of a model are mostly alike."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, bool] = {}

    def agrees(self, module: nn.Module, ours: Forward, experts: nn.Module | None = None) -> bool:
        """`experts` are those of a Llama-4 block."""
        key = ours, _likeness(module)
        if key not in self.answers:
            self.answers[key] = bool(
                probe(lambda: _router_agrees(module, ours))
                if experts is None
                else probe(lambda: _llama4_agrees(module, experts))
            )
        return self.answers[key]
