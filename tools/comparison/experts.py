"""The tables that time the experts."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import libmoe
from libmoe import _staging

from .sonicmoe_peer import sonicmoe_step
from .timing import ROUTINGS, Job, Row, in_turns, peak_mib, replayed, require_close
from .workload import (
    MODELS,
    Experts,
    Operands,
    Shape,
    bound,
    draw,
    draw_routing,
    inference,
    normal,
    sorted_experts,
    training,
    transformers_default,
)

COPY_BYTES_PER_US = 3.0e6  # what a copy reaches on an H100
# Of SonicMoE 0.1.2 on an H100, measured as `memory` does, for where it is not installed.
SONICMOE_PEAK_MIB = {
    "fine-7b": 771,
    "qwen3-30b": 449,
    "qwen3.5-35b": 385,
    "olmoe": 1026,
    "gpt-oss-20b": 541,
    "deepseek-v3-ep8": 1409,
}


def compiled_experts() -> Experts:
    torch.compiler.reset()
    return torch.compile(sorted_experts, dynamic=False)


def checked_training(name: str, operands: Operands) -> dict[str, Job]:
    d_y = torch.randn_like(operands.x)
    peer, ours = (training(f, operands, d_y) for f in (transformers_default, libmoe.experts))
    require_close(name, ours(), peer())
    return {"transformers": peer, "libmoe": ours}


def train(name: str, compiles: bool) -> Iterator[Row]:
    """Forward and every gradient, bf16, ms"""
    shape = MODELS[name]
    operands = draw(shape)
    jobs = checked_training(name, operands)
    if compiles:
        jobs["compiled"] = training(compiled_experts(), operands, torch.randn_like(operands.x))
    if sonicmoe := sonicmoe_step(name, operands):
        jobs["SonicMoE"] = sonicmoe
    times = in_turns({**jobs, "bound": bound(shape, operands)})
    yield {"T, H, I, E, k": str(shape), **times, "÷ bound": times["libmoe"] / times["bound"]}


def forward(name: str, compiles: bool) -> Iterator[Row]:
    """Forward alone, bf16, ms"""
    operands = draw(MODELS[name])
    jobs = {
        "transformers": inference(transformers_default, operands),
        "libmoe": inference(libmoe.experts, operands),
    }
    require_close(name, [libmoe.experts(*operands)], [transformers_default(*operands)])
    yield {**in_turns({**jobs, "bound": bound(MODELS[name], operands, backward=False)})}


def kept_mib(experts: Experts, operands: Operands) -> float:
    before = torch.cuda.memory_allocated()
    y = experts(*operands)
    return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def in_one_call(step: Callable[[], list[Tensor]]) -> list[Tensor]:
    with mock.patch.dict(_staging.STAGED_FROM, clear=True):
        return step()


def memory(name: str, compiles: bool) -> Iterator[Row]:
    """Memory kept for backward, and at a step's peak beyond its operands and results, MiB"""
    operands = draw(MODELS[name])
    results = (operands.x.nbytes + sum(t.nbytes for t in operands if t.requires_grad)) / 2**20
    row: Row = {}
    for who, experts in ("transformers", transformers_default), ("libmoe", libmoe.experts):
        row[f"{who} keeps"] = kept_mib(experts, operands)
        step = training(experts, operands, torch.randn_like(operands.x))
        row[f"{who} peak"] = peak_mib(step) - results
    if sonicmoe := sonicmoe_step(name, operands):
        row["SonicMoE peak"] = peak_mib(sonicmoe) - results
    if peak := row.get("SonicMoE peak", SONICMOE_PEAK_MIB.get(name)):
        row["÷ SonicMoE's"] = float(row["libmoe peak"]) / float(peak)
    single = partial(in_one_call, step)
    if not all(map(torch.equal, step(), single())):
        raise SystemExit(f"{name}: backward gave other bits in one call than in several")
    row["peak with one backward call"] = peak_mib(single) - results
    times = in_turns({"several": step, "one": single})
    yield row | {"time ÷ that with one": times["several"] / times["one"]}


def transposed(weight: Tensor) -> Tensor:
    return weight.detach().mT.contiguous().mT.requires_grad_()


def invariant_training(job: Job) -> None:
    libmoe.set_batch_invariant(True)
    job()
    libmoe.set_batch_invariant(False)


def variants(name: str, compiles: bool) -> Iterator[Row]:
    """A training step's time over that of plain bf16"""
    shape = MODELS[name]
    plain, half = draw(shape), draw(shape, torch.float16)
    d_y = torch.randn_like(plain.x)
    flipped = plain._replace(gate_up=transposed(plain.gate_up), down=transposed(plain.down))
    apart = tuple(w.detach().clone().requires_grad_() for w in plain.gate_up.chunk(2, dim=1))
    biases = [normal(*weight.shape[:2], scale=0.1) for weight in (plain.gate_up, plain.down)]
    step = partial(training, libmoe.experts, d_y=d_y)
    times = in_turns(
        {
            "plain": step(plain),
            "fp16": training(libmoe.experts, half._replace(ids=plain.ids), d_y.half()),
            "[E,in,out]": step(flipped),
            "gate and up apart": step((*plain[:3], apart, plain.down)),
            "gpt-oss": training(
                partial(libmoe.experts, activation="gpt_oss"), (*flipped, *biases), d_y
            ),
            "one hot expert": step((plain.x, *draw_routing(shape, skewed=True), *plain[3:])),
            "batch-invariant": partial(invariant_training, step(plain)),
        }
    )
    yield {key: time / times["plain"] for key, time in times.items() if key != "plain"}


def sweep(name: str, compiles: bool) -> Iterator[Row]:
    """A training step at other token counts and widths, bf16, ms"""
    base = MODELS[name]
    shapes = [base._replace(tokens=4**power) for power in range(9)]
    shapes += [base._replace(intermediate=width) for width in (704, 1408, 1856)]
    for shape in shapes:
        times = in_turns(checked_training(str(shape), draw(shape)))
        yield {"T, H, I, E, k": str(shape), **times}


def decode_row(shape: Shape, operands: Operands) -> Row:
    x = operands.x[: shape.tokens]
    routings = [draw_routing(shape) for _ in range(ROUTINGS)]

    def run(experts: Experts, routing: int) -> Tensor:
        return experts(x, *routings[routing], operands.gate_up, operands.down)

    peer, ours = partial(run, transformers_default), partial(run, libmoe.experts)
    require_close(str(shape), [ours(0)], [peer(0)])
    times = replayed({"transformers": peer, "libmoe": ours})
    libmoe.set_batch_invariant(True)
    times |= replayed({"batch-invariant": ours})
    libmoe.set_batch_invariant(False)
    used = sum(len(ids.unique()) for ids, _ in routings) / ROUTINGS
    read = used * (operands.gate_up[0].nbytes + operands.down[0].nbytes)
    return {"T": str(shape.tokens), **times, "floor": read / COPY_BYTES_PER_US}


def decode(name: str, compiles: bool) -> Iterator[Row]:
    """Decoding: bf16 forward with the ids given, from a graph, µs"""
    operands = draw(MODELS[name])
    for tokens in (1, 16, 128):
        with torch.no_grad():
            row = decode_row(MODELS[name]._replace(tokens=tokens), operands)
        yield row
