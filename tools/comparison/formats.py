"""Each further weight format, beside the one that the serving table has for its width."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import libmoe

from .serving import TOKENS, cool_down
from .timing import ROUTINGS, Row, replayed, require_close
from .workload import MODELS, Shape, draw_routing, normal

Weight = libmoe.Fp8 | libmoe.Mxfp4 | libmoe.Nvfp4 | libmoe.Int4 | libmoe.Gguf

# The values and bytes of a block, where its fp16 factors are, and a value's size if they are 1.
GGUF = {"Q4_K": (256, 144, [0, 1], 300), "Q6_K": (256, 210, [104], 1400), "Q8_0": (32, 34, [0], 74)}


def any_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def scales_for(size: tuple[int, ...], block: tuple[int, int], typical: float) -> Tensor:
    """Scales that keep a sum near 1, for codes of that typical size."""
    shape = size[0], -(-size[1] // block[0]), -(-size[2] // block[1])
    scales: Tensor = (torch.rand(shape, device="cuda") + 0.5) / (typical * size[2] ** 0.5)
    return scales


def as_e8m0(scales: Tensor) -> Tensor:
    return (scales.log2() + 127.5).to(torch.uint8)


def mxfp4(*size: int) -> Weight:
    scales = as_e8m0(scales_for(size, (1, 32), 3))
    return libmoe.Mxfp4(any_bytes(*scales.shape, 16), scales)


def nvfp4(*size: int) -> Weight:
    scales = (64 * size[2] ** 0.5 * scales_for(size, (1, 16), 3)).to(torch.float8_e4m3fn)
    each = torch.full(size[:1], 1 / (64 * size[2] ** 0.5), device="cuda")
    return libmoe.Nvfp4(any_bytes(*size[:2], size[2] // 2), scales, each)


def int4(group: int, has_zeros: bool, *size: int) -> Weight:
    scales = scales_for(size, (1, group), 5).bfloat16()
    zeros = any_bytes(*scales.shape) % 4 + 6 if has_zeros else None
    return libmoe.Int4(any_bytes(*size[:2], size[2] // 2), scales, group, zeros)


def fp8(block: tuple[int, int] | None, stored: Callable[[Tensor], Tensor], *size: int) -> Weight:
    block = block or (1, size[2])
    codes = normal(*size, scale=64).detach().to(torch.float8_e4m3fn)
    return libmoe.Fp8(codes, stored(scales_for(size, block, 64)), block)


def gguf(kind: str, *size: int) -> Weight:
    values, length, factors, typical = GGUF[kind]
    blocks = any_bytes(*size[:2], size[2] // values, length)
    scales = scales_for(size, (1, values), typical).half()
    for at, multiple in zip(factors, (1, 7.5), strict=False):  # the second centres the values
        blocks.view(torch.float16)[..., at] = multiple * scales
    return libmoe.Gguf(blocks.flatten(2), kind)


BASES: dict[str, Callable[..., Weight]] = {
    "MXFP4": mxfp4,
    "FP8": partial(fp8, (128, 128), Tensor.float),
}
FORMATS: dict[str, tuple[str, Callable[..., Weight]]] = {
    "NVFP4": ("MXFP4", nvfp4),
    "int4 in 32s": ("MXFP4", partial(int4, 32, False)),
    "int4 in 128s, with zero points": ("MXFP4", partial(int4, 128, True)),
    "FP8 by channel": ("FP8", partial(fp8, None, Tensor.bfloat16)),
    "MXFP8": ("FP8", partial(fp8, (1, 32), as_e8m0)),
    **{kind: ("MXFP4", partial(gguf, kind)) for kind in GGUF},
}


def both(draw: Callable[..., Weight], shape: Shape) -> tuple[Weight, Weight]:
    _, hidden, width, experts, _ = shape
    return draw(experts, 2 * width, hidden), draw(experts, hidden, width)


def ratio(label: str, shape: Shape, ways: dict[str, tuple[Weight, Weight]]) -> float:
    x = normal(shape.tokens, shape.hidden)
    count = ROUTINGS if shape.tokens <= 256 else 2
    routings = [draw_routing(shape) for _ in range(count)]

    def run(way: str, routing: int) -> Tensor:
        return libmoe.experts(x, *routings[routing], *ways[way])

    libmoe.set_batch_invariant(True)  # which dequantises first
    expected = run("own", 0)
    libmoe.set_batch_invariant(False)
    require_close(f"{label} at {shape}", [run("own", 0)], [expected])
    times = replayed({way: partial(run, way) for way in ways}, count)
    return times["own"] / times["base"]


@torch.no_grad()
def formats(name: str, compiles: bool) -> Iterator[Row]:
    """Time ÷ that of MXFP4 or of FP8 in blocks, by tokens; for GGUF, of each byte"""
    shape = MODELS[name]
    for label, (base, draw) in FORMATS.items():
        more_bytes = 1.0
        if label in GGUF:
            values, length, _, _ = GGUF[label]
            more_bytes = length / values / (17 / 32)
            if shape.hidden % values or shape.intermediate % values:
                continue
        ways = {"own": both(draw, shape), "base": both(BASES[base], shape)}
        cool_down()
        cells = {str(t): ratio(label, shape._replace(tokens=t), ways) / more_bytes for t in TOKENS}
        yield {"weights": label, "÷": base, **cells}
