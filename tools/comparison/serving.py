"""Forward passes from a CUDA graph, at every batch size and in each precision."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

import libmoe

from .experts import COPY_BYTES_PER_US
from .peers import or_left_out
from .quantised import fp8, mxfp4
from .timing import FP8_ARITHMETIC_ERROR, ROUTINGS, Row, replayed, require_close
from .vllm_peer import Contender, contenders
from .workload import MODELS, Shape, draw_routing, normal

TOKENS = (1, 4, 16, 32, 64, 128, 256, 1024, 4096, 8192)
BYTES = {"bf16": 2, "FP8": 1, "MXFP4": 17 / 32}  # of a weight
IN_FP8 = {"FP8": "FP8 arithmetic", "MXFP4": "MXFP4, FP8 arithmetic"}  # the rows' names
Weight = Tensor | libmoe.Fp8 | libmoe.Mxfp4


def draw_weights(label: str, shape: Shape) -> tuple[tuple[Weight, ...], tuple[Tensor, ...]]:
    """Both projections in that format, and their values in bf16."""
    _, hidden, width, experts, _ = shape
    sizes = (experts, 2 * width, hidden), (experts, hidden, width)
    if label == "bf16":
        plain = tuple(normal(*size, scale=size[2] ** -0.5) for size in sizes)
        return plain, plain
    first, second = ((fp8 if label == "FP8" else mxfp4)(*size) for size in sizes)
    return (first[0], second[0]), (first[1], second[1])


def cool_down() -> None:
    """Long calls lower the card's clock, which would slow the short ones that follow."""
    torch.cuda.synchronize()
    time.sleep(0.5)


def time_batch(
    label: str,
    shape: Shape,
    weights: tuple[Weight, ...],
    values: tuple[Tensor, ...],
    peers: Mapping[str, Contender],
    hot: bool = False,
) -> dict[str, float]:
    """The time in µs, with FP8 arithmetic too where that applies, vLLM's best, and the floor."""
    x = normal(shape.tokens, shape.hidden)
    count = ROUTINGS if shape.tokens <= 256 else 2  # a large batch uses every expert
    routings = [draw_routing(shape, hot) for _ in range(count)]

    def run(stored: tuple[Weight, ...], in_fp8: bool, routing: int) -> Tensor:
        libmoe.set_fp8_arithmetic(in_fp8)
        y = libmoe.experts(x, *routings[routing], stored[0], stored[1])
        libmoe.set_fp8_arithmetic(False)
        return y

    libmoe.set_batch_invariant(True)  # so that another kernel gives the expected result
    expected = run(values, False, 0)
    libmoe.set_batch_invariant(False)
    jobs: dict[str, Callable[[int], Tensor]] = {label: partial(run, weights, False)}
    require_close(f"{label} at {shape}", [jobs[label](0)], [expected])
    if way := IN_FP8.get(label):
        jobs[way] = partial(run, weights, True)
        require_close(f"{way} at {shape}", [jobs[way](0)], [expected], FP8_ARITHMETIC_ERROR)
    for name, peer in peers.items():  # all before any graph, as their shared workspace may move
        with or_left_out(f"{name} for {label} at {shape}"):
            jobs[name] = peer.checked(x, routings)
    times = replayed(jobs, count)
    if theirs := [times.pop(name) for name in peers if name in times]:
        times[f"{label} vLLM"] = min(theirs)
    used = sum(len(ids.unique()) for ids, _ in routings) / count
    read = used * 3 * shape.hidden * shape.intermediate * BYTES[label]
    return {**times, f"{label} floor": read / COPY_BYTES_PER_US}


@torch.no_grad()
def serve(name: str, compiles: bool) -> Iterator[Row]:
    """Forward from a graph with the ids given, µs, by the number of tokens"""
    for label in BYTES:
        shape = MODELS[name]
        weights, values = draw_weights(label, shape)
        peers = contenders(label, shape, weights, partial(draw_weights, label))
        cool_down()
        times = {
            str(tokens): time_batch(label, shape._replace(tokens=tokens), weights, values, peers)
            for tokens in TOKENS
        }
        for way in dict.fromkeys(way for cell in times.values() for way in cell):
            yield {"weights": way, **{tokens: cell.get(way, "") for tokens, cell in times.items()}}


@torch.no_grad()
def nearby(name: str, compiles: bool) -> Iterator[Row]:
    """Time ÷ floor with a hot expert or other widths, over the same for the model as it is"""
    usual = MODELS[name]
    shapes = {"usual": usual, "one hot expert": usual}
    for step in -64, 64:
        shapes[f"H and I {step:+}"] = usual._replace(
            hidden=usual.hidden + step, intermediate=usual.intermediate + step
        )
    for label in BYTES:
        ratios: dict[str, dict[str, float]] = {}
        for way, shape in shapes.items():
            weights, ratios[way] = draw_weights(label, shape), {}
            cool_down()
            for tokens in 4, 16, 64, 256:
                cell = time_batch(label, shape._replace(tokens=tokens), *weights, {}, "hot" in way)
                ratios[way][str(tokens)] = cell[label] / cell[f"{label} floor"]
        base = ratios.pop("usual")
        for way, row in ratios.items():
            yield {"weights": label, "with": way, **{key: row[key] / base[key] for key in row}}
