"""The table of quantised weights, beside the same values in bf16."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import libmoe

from .timing import ROUTINGS, Row, in_turns, replayed, require_close
from .workload import MODELS, draw_routing, inference, normal, training

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def mxfp4(
    experts: int, outputs: int, inputs: int, device: str = "cuda"
) -> tuple[libmoe.Mxfp4, Tensor]:
    """Random codes, and their values."""
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, device=device)
    scales = torch.randint(118, 121, shape, dtype=torch.uint8, device=device)
    table = torch.tensor(E2M1 + [-value for value in E2M1], dtype=torch.bfloat16, device=device)
    values = table[torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2).int()]
    values *= torch.exp2(scales - 127.0)[..., None]
    return libmoe.Mxfp4(blocks, scales), values.flatten(-2)


def fp8(experts: int, outputs: int, inputs: int) -> tuple[libmoe.Fp8, Tensor]:
    codes = normal(experts, outputs, inputs, scale=64).detach().to(torch.float8_e4m3fn)
    scales = torch.rand(experts, -(-outputs // 128), -(-inputs // 128), device="cuda") + 0.5
    scales *= inputs**-0.5 / 64
    spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :outputs, :inputs]
    return libmoe.Fp8(codes, scales), (codes.float() * spread).bfloat16()


def quantised(name: str, compiles: bool) -> Iterator[Row]:
    """Quantised weights beside bf16, µs: MXFP4 for gpt-oss's shapes, and FP8 for the others"""
    shape = MODELS[name]
    draw, label = (mxfp4, "MXFP4") if name.startswith("gpt-oss") else (fp8, "FP8")
    gate_up = draw(shape.experts, 2 * shape.intermediate, shape.hidden)
    down = draw(shape.experts, shape.hidden, shape.intermediate)
    ways = {"quantised": (gate_up[0], down[0]), "bf16": (gate_up[1], down[1])}

    def row(work: str, times: dict[str, float]) -> Row:
        speed = times["bf16"] / times["quantised"]
        return {"weights": label, "work": work, **times, "speed-up": speed}

    @torch.no_grad()
    def decode(way: str, routing: int) -> Tensor:
        return libmoe.experts(x, *routings[routing], *ways[way])

    for tokens in (1, 16, 128, 1024):
        x = normal(tokens, shape.hidden)
        routings = [draw_routing(shape._replace(tokens=tokens)) for _ in range(ROUTINGS)]
        require_close(name, [decode("quantised", 0)], [decode("bf16", 0)])
        yield row(
            f"forward from a graph, T {tokens}",
            replayed({way: partial(decode, way) for way in ways}),
        )

    x = normal(shape.tokens, shape.hidden)
    operands, d_y = (x, *draw_routing(shape)), torch.randn_like(x)
    steps = {way: training(libmoe.experts, (*operands, *ways[way]), d_y) for way in ways}
    require_close(name, steps["quantised"](), steps["bf16"]())
    forwards = {way: inference(libmoe.experts, (*operands, *ways[way])) for way in ways}
    for work, jobs in ("forward", forwards), ("forward, d_x and d_weights", steps):
        times = {way: 1000 * ms for way, ms in in_turns(jobs).items()}
        yield row(f"{work}, T {shape.tokens}", times)
