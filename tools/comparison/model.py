"""Times whole training steps of a shortened Qwen3-30B-A3B, with and without libmoe.

A step is forward, loss, backward and fused AdamW, in bf16 on random weights and tokens. The
variants take turns on one model, so they see the same weights and the same clock. With --lora
only PEFT's adapters on the experts learn: the default is then stock PEFT, `libmoe` still has PEFT
form each update, and `libmoe.patch` takes the low-rank path.
"""

import argparse
import statistics
import time
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import libmoe


def mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def first_call_ms() -> float:
    """Includes loading the driver and its kernels, but not PyTorch's own start."""
    shapes = [(512, 256), (16, 256), (16, 256, 256), (16, 256, 128)]
    x, router, gate_up, down = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in shapes)
    torch.cuda.synchronize()
    start = time.perf_counter()
    libmoe.layer(x, router, gate_up, down, 4)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def build(options: argparse.Namespace) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": options.layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "use_cache": False,
    }
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**settings), dtype=torch.bfloat16)
        if not options.lora:
            return model
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=options.lora, target_modules=[], target_parameters=targets)
        return peft.get_peft_model(model, config)


def select(model: Any, variant: str, default: str) -> None:
    for module in model.modules():
        vars(module).pop("forward", None)
    model.set_experts_implementation(default if variant == "default" else "libmoe")
    if variant == "libmoe.patch":
        libmoe.patch(model)


class Step:
    """Enqueues a step. As in a training loop, the host does not wait for it to finish."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        self.start = mark()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        self.passes_end = mark()
        optimizer.step()
        self.end = mark()
        self.loss, self.peak = loss.detach(), torch.cuda.max_memory_allocated() / 2**30

    def figures(self) -> list[float]:
        """The loss, the ms without and with the optimiser, and the peak GiB."""
        self.end.synchronize()
        times = [self.start.elapsed_time(end) for end in (self.passes_end, self.end)]
        return [self.loss.item(), *times, self.peak]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("tools/compare model", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lora", type=int, metavar="RANK")
    options = parser.parse_args(arguments)
    print(f"first libmoe call: {first_call_ms():.0f} ms")
    print(libmoe.describe("cuda"))

    torch.manual_seed(0)
    model = build(options)
    default = model.config._experts_implementation
    # A rate of zero does all the work, and keeps the routing from collapsing on random tokens.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    shape = (options.batch, options.length)
    tokens = torch.randint(model.config.vocab_size, shape, device="cuda")
    runs: dict[str, list[Step]] = {"default": [], "libmoe": [], "libmoe.patch": []}
    for _ in range(2 + options.steps):
        for variant, steps in runs.items():
            select(model, variant, default)
            steps.append(Step(model, optimizer, tokens))

    medians = {
        name: [*map(statistics.median, zip(*map(Step.figures, steps[2:]), strict=True))]
        for name, steps in runs.items()
    }
    want, base_passes, base_whole, _ = medians["default"]
    print(f"{tokens.numel()} tokens, {options.layers} layers; the default is {default}")
    print(f"{'':14}{'loss':>8}{'forward + backward':>22}{'whole step':>22}{'peak GiB':>10}")
    for name, (loss, passes, whole, peak) in medians.items():
        times = [
            f"{t:.1f} ms, {b / t:.2f}x" for t, b in ((passes, base_passes), (whole, base_whole))
        ]
        print(f"{name:14}{loss:8.4f}{times[0]:>22}{times[1]:>22}{peak:10.2f}")
        if not abs(loss - want) <= 1e-3 * want:
            raise SystemExit(f"{name} gives another loss than the default")
