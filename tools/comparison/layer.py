"""The table that times a whole layer beside transformers' GptOssMLP."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

import libmoe

from .timing import Job, Row, error_of, in_turns, peak_mib
from .workload import MODELS, Shape, bound, draw, normal


def build(shape: Shape, dtype: torch.dtype) -> Any:
    config = GptOssConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
    )
    with torch.device("cuda"):
        module = GptOssMLP(config)
    for parameter in module.parameters():
        torch.nn.init.xavier_uniform_(parameter if parameter.ndim > 1 else parameter[None])
    return module.to(dtype)


def run_theirs(module: Any, x: Tensor, implementation: str) -> Tensor:
    module.experts.config._experts_implementation = implementation
    y: Tensor = module(x[None])[0][0]
    return y


def run_ours(module: Any, x: Tensor) -> Tensor:
    experts = module.experts
    return libmoe.layer(
        x,
        module.router.weight,
        experts.gate_up_proj.mT,
        experts.down_proj.mT,
        module.router.top_k,
        router_bias=module.router.bias,
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
        activation="gpt_oss",
    )


@torch.no_grad()
def median_error(y: Tensor, exact: Tensor) -> float:
    """Over a sample of tokens, as a near-tie in the router may send a few to other experts."""
    errors = sorted(error_of(y[t], exact[t]) for t in range(0, len(y), len(y) // 64))
    return errors[len(errors) // 2]


def layer_rows(shape: Shape, dtype: torch.dtype) -> Iterator[Row]:
    module = build(shape, dtype)
    x = normal(shape.tokens, shape.hidden, dtype=dtype)
    ways: dict[str, Callable[[], Tensor]] = {
        "transformers' loop": lambda: run_theirs(module, x, "eager"),
        "transformers' grouped_mm": lambda: run_theirs(module, x, "grouped_mm"),
        "libmoe": lambda: run_ours(module, x),
    }
    with torch.no_grad():
        exact = run_theirs(copy.deepcopy(module).double(), x.double(), "eager")
    errors = {who: median_error(way(), exact) for who, way in ways.items()}
    if not errors["libmoe"] <= 2 * errors["transformers' loop"]:
        raise SystemExit(f"layer in {dtype}: the errors are {errors}")

    def step(who: str) -> Job:
        return lambda: torch.autograd.grad(ways[who]().mean(), [x, *module.parameters()])

    times = in_turns({who: step(who) for who in ways} | {"bound": bound(shape, draw(shape, dtype))})
    for who, time in times.items():
        row: Row = {"type": str(dtype).removeprefix("torch."), "by": who, "ms": time}
        if who in ways:
            row |= {"peak MiB": peak_mib(step(who)), "error of y": f"{errors[who]:.1e}"}
        yield row


def layer(name: str, compiles: bool) -> Iterator[Row]:
    """GptOssMLP with loss = mean(y) and every gradient"""
    for dtype in torch.float32, torch.bfloat16:
        yield from layer_rows(MODELS[name], dtype)
