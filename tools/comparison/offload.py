"""One token through an MoE layer whose experts are in the CPU's memory."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import libmoe
from libmoe._transformers.packed import weight_of

from .timing import Job, Row, on_the_host, require_close
from .workload import MODELS, Shape

TOKENS = 64  # each has its own experts, so that their weights come from memory and not a cache


def save_one_layer(shape: Shape, folder: str) -> None:
    settings: dict[str, Any] = {
        "vocab_size": 256,
        "num_hidden_layers": 1,
        "hidden_size": shape.hidden,
        "moe_intermediate_size": shape.intermediate,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "norm_topk_prob": True,
    }
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**settings), dtype=torch.bfloat16)
    model.save_pretrained(folder)


def in_rotation(function: Callable[..., Tensor], operands: list[Any]) -> Job:
    turns = itertools.cycle(operands)
    return lambda: function(*next(turns))


def with_libmoe(folder: str, format: str | None, tokens: Tensor) -> tuple[Any, Row]:
    model = libmoe.from_pretrained(folder, quantize=format, experts_device="cpu")
    libmoe.patch(model)
    block = model.model.layers[0].mlp
    projections: Any = [weight_of(block.experts, name) for name in ("gate_up_proj", "down_proj")]
    routed = [(x[0], *block.gate(x[0])[:0:-1]) for x in tokens]
    near = [(*(tensor.cpu() for tensor in operands), *projections) for operands in routed]
    if not torch.equal(block(tokens[0])[0].cpu(), libmoe.experts(*near[0])):
        raise SystemExit("the layer gives other bits than the CPU's call alone")
    jobs = {
        "CPU call alone": in_rotation(libmoe.experts, near),
        "with the copies": in_rotation(block.experts, routed),
        "and the router": in_rotation(block, [(x,) for x in tokens]),
    }
    times = on_the_host(jobs, TOKENS)
    ratio = times["and the router"] / times["CPU call alone"]
    return block, {"weights": format or "bf16", **times, "÷ the CPU call": ratio}


def offload(name: str, compiles: bool) -> Iterator[Row]:
    """One token through a layer with experts_device="cpu", and with accelerate's offloading, µs"""
    from accelerate import cpu_offload  # type: ignore[import-untyped]

    shape = MODELS[name]
    tokens = torch.randn(TOKENS, 1, 1, shape.hidden, device="cuda", dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        save_one_layer(shape, folder)
        block, plain = with_libmoe(folder, None, tokens)
        packed = with_libmoe(folder, "mxfp4", tokens)[1]
        peer = AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp
        cpu_offload(peer.experts, tokens.device)
        peer.gate = block.gate
        require_close(name, [block(tokens[0])], [peer(tokens[0])])
        plain |= on_the_host({"accelerate": in_rotation(peer, [(x,) for x in tokens])}, 1)
    yield from (plain, packed)
