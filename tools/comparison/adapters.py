"""What training low-rank adapters costs, beside frozen experts alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import libmoe

from .serving import BYTES, Weight, draw_weights
from .timing import Row, in_turns, require_close
from .workload import MODELS, draw_routing, normal, training

RANKS = (8, 16, 32, 64)


def adapted(x: Tensor, ids: Tensor, weights: Tensor, *projections: tuple[Any, ...]) -> Tensor:
    gate_up, down = (libmoe.LoRA(*parts) for parts in projections)
    return libmoe.experts(x, ids, weights, gate_up, down)


def with_factors(base: Weight, values: Tensor, rank: int) -> tuple[Weight, Tensor, Tensor]:
    experts, outputs, inputs = values.shape
    a = normal(experts, rank, inputs, scale=inputs**-0.5)
    return base, a, normal(experts, outputs, rank, scale=0.3 * rank**-0.5)


def adapters(name: str, compiles: bool) -> Iterator[Row]:
    """A step that trains adapters ÷ one through the frozen experts alone, by rank"""
    shape = MODELS[name]
    x = normal(shape.tokens, shape.hidden)
    operands, d_y = (x, *draw_routing(shape)), torch.randn_like(x)
    for label in BYTES:
        drawn, values = draw_weights(label, shape)
        frozen = [each.detach() if isinstance(each, Tensor) else each for each in drawn]
        steps = {"frozen": training(libmoe.experts, (*operands, *frozen), d_y)}
        for rank in RANKS:
            parts = [with_factors(*pair, rank) for pair in zip(frozen, values, strict=True)]
            steps[str(rank)] = training(adapted, (*operands, *parts), d_y)
            merged = [(w + b @ a).detach() for w, (_, a, b) in zip(values, parts, strict=True)]
            expected = training(libmoe.experts, (*operands, *merged), d_y)()
            require_close(name, steps[str(rank)]()[: len(expected)], expected)
        times = in_turns(steps)
        alone = times.pop("frozen")
        yield {"weights": label, "frozen, ms": alone, **{r: ms / alone for r, ms in times.items()}}
