"""Times libmoe on the CPU, in turns with transformers and with the processor's ceilings.

Prints the CPU tables of docs/performance.md, which gives the method.
"""

import argparse
import ctypes
import dataclasses
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import libmoe

from .quantised import mxfp4
from .report import cell

HIDDEN, WIDTH, LAYERS = 2048, 768, 8
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PEERS = ("eager", "grouped_mm")
is_single_threaded = False


def load_ceilings() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/ceilings.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.multiply_add.argtypes = [ctypes.c_int, ctypes.c_int64]
    library.multiply_add.restype = ctypes.c_double
    library.read_memory.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int64]
    return library


def random_stack(experts: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    """Each expert is another window on one random sequence, which is much quicker to draw."""
    values: Tensor = (torch.randn(outputs * inputs + experts) * inputs**-0.5).to(dtype)
    return values.as_strided((experts, outputs, inputs), (1, inputs, 1)).contiguous()


class Experts:
    """One set of SwiGLU experts, run by libmoe or by either of transformers' implementations."""

    def __init__(self, experts: int, top_k: int, dtype: torch.dtype) -> None:
        self.count, self.top_k, self.dtype = experts, top_k, dtype
        self.config = Qwen3MoeConfig(
            hidden_size=HIDDEN, moe_intermediate_size=WIDTH, num_experts=experts
        )
        with torch.device("meta"):
            self.module = Qwen3MoeExperts(self.config)
        self.gate_up = torch.nn.Parameter(random_stack(experts, 2 * WIDTH, HIDDEN, dtype))
        self.down = torch.nn.Parameter(random_stack(experts, HIDDEN, WIDTH, dtype))
        self.module.gate_up_proj, self.module.down_proj = self.gate_up, self.down

    def batch(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        logits, ids = torch.randn(tokens, self.count).topk(self.top_k)
        x = torch.randn(tokens, HIDDEN, dtype=self.dtype)
        return x.requires_grad_(), ids, logits.softmax(-1).to(self.dtype).requires_grad_()

    def forward(self, name: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if name == "libmoe":
            return libmoe.experts(x, ids, weights, self.gate_up, self.down)
        self.config._experts_implementation = name
        y: Tensor = self.module(x, ids, weights)
        return y

    @torch.no_grad()
    def infer(self, name: str, x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        return [self.forward(name, x, ids, weights)]

    def train(self, name: str, x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        y = self.forward(name, x, ids, weights)
        return [y, *torch.autograd.grad(y, (x, weights, self.gate_up, self.down), x.detach())]


@torch.no_grad()
def check(ours: list[Tensor], theirs: list[Tensor]) -> None:
    """The peer rounds more often than libmoe does, so in bf16 the bound is wide."""
    for got, want in zip(ours, theirs, strict=True):
        bound = 1e-5 if got.dtype == torch.float32 else 3e-2
        got, want = got[::7].float(), want[::7].float()
        error = (got - want).norm() / want.norm()
        if not error <= bound:
            raise SystemExit(f"libmoe differs from transformers by {error:.1e}")


def seconds(call: Callable[[], object]) -> float:
    """A single thread is timed by its own clock, which other processes disturb less."""
    clock = time.thread_time if is_single_threaded else time.perf_counter
    start = clock()
    call()
    return clock() - start


def in_turns(rounds: int, *calls: Callable[[], object]) -> list[float]:
    """The median time of each call."""
    times = [[seconds(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def train_table(options: argparse.Namespace) -> None:
    print_head("train", "T", "transformers' loop", "its `grouped_mm`", "libmoe", "speed-up")
    for name in options.types:
        experts = Experts(32, 4, TYPES[name])
        for tokens in options.tokens:
            batch = experts.batch(tokens)
            loop, grouped, ours = (partial(experts.train, n, *batch) for n in (*PEERS, "libmoe"))
            check(ours(), grouped())
            peer, own = in_turns(options.rounds, grouped, ours)
            # The loop is often many times slower, and is then not worth repeating.
            slow = float("inf") if options.no_loop else seconds(loop)
            if slow < 2 * peer:
                slow, peer, own = in_turns(options.rounds, loop, grouped, ours)
            times = (
                "not run" if t == float("inf") else f"{t * 1e3:.0f} ms" for t in (slow, peer, own)
            )
            print_row(name, tokens, *times, f"{min(slow, peer) / own:.2f}")


def forward_table(options: argparse.Namespace) -> None:
    print_head("fp32 forward, T 2048", "libmoe", "FMA peak", "share", "of linear", "the peak's own")
    ceilings, experts, turns = load_ceilings(), Experts(32, 4, torch.float32), 30_000_000
    batch = experts.batch(2048)
    check(experts.infer("libmoe", *batch), experts.infer("grouped_mm", *batch))

    def forward(threads: int) -> None:
        torch.set_num_threads(threads)
        experts.infer("libmoe", *batch)

    counts = sorted({1, torch.get_num_threads()})
    calls = [(partial(forward, n), partial(ceilings.multiply_add, n, turns)) for n in counts]
    times = in_turns(options.rounds, *itertools.chain(*calls))
    for threads, own, peak in zip(counts, times[::2], times[1::2], strict=True):
        rate = 6 * HIDDEN * WIDTH * batch[1].numel() / own
        limit = ceilings.multiply_add(threads, 1) * turns / peak
        rates = (f"{r / 1e9:.0f} GFLOP/s" for r in (rate, limit))
        shares = (f"{s:.0%}" for s in (rate / limit, times[0] / own / threads, times[1] / peak))
        print_row(f"{threads} thread{'s' * (threads > 1)}", *rates, *shares)


@torch.no_grad()
def decode_table(options: argparse.Namespace) -> None:
    print_head("`qwen3-30b`, bf16, T 1", "loop", "`grouped_mm`", "libmoe", "reading", "share")
    ceilings, experts = load_ceilings(), Experts(128, 8, torch.bfloat16)
    megabytes = experts.top_k * 3 * HIDDEN * WIDTH * 2 >> 20

    # Each call takes other experts than the last few did, so its weights come from memory.
    x, _, weights = experts.batch(1)
    ids = itertools.cycle(torch.randperm(experts.count).view(-1, 1, experts.top_k))
    starts = itertools.cycle(range(0, (experts.gate_up.nbytes >> 20) - megabytes, megabytes))

    def decode(name: str) -> None:
        experts.forward(name, x, next(ids), weights)

    def read() -> None:
        start = other.data_ptr() + (next(starts) << 20)
        ceilings.read_memory(torch.get_num_threads(), start, megabytes)

    def repeat(call: Callable[[], None]) -> None:
        """As a model's layers are. A lone call would pay for waking the last one's threads."""
        for _ in range(LAYERS):
            call()

    other = experts.gate_up.detach().clone()
    for layout in ("[E,out,in]", "[E,in,out]"):
        batch = experts.batch(1)
        check(experts.infer("libmoe", *batch), experts.infer("grouped_mm", *batch))
        runs = [partial(repeat, partial(decode, name)) for name in (*PEERS, "libmoe")]
        runs.append(partial(repeat, read))
        *times, floor = (t / LAYERS for t in in_turns(2 * options.rounds + 1, *runs))
        reading = f"{floor * 1e3:.2f} ms, {(megabytes << 20) / floor / 1e9:.0f} GB/s"
        print_row(layout, *(f"{t * 1e3:.2f} ms" for t in times), reading, f"{floor / times[2]:.0%}")
        for weight in (experts.gate_up, experts.down) if layout == "[E,out,in]" else ():
            weight.data = weight.data.view(weight.mT.shape).mT


@torch.no_grad()
def quantised_table(options: argparse.Namespace) -> None:
    print_head("`qwen3-30b`, T 1", "bf16", "MXFP4", "speed-up")
    count, top_k = 128, 8
    drawn = [mxfp4(1, *shape, "cpu") for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]

    def stack(expert: Tensor) -> Tensor:
        return expert.expand(count, *expert.shape[1:]).contiguous()

    plain = [stack(values) for _, values in drawn]
    packed = [libmoe.Mxfp4(stack(codes.blocks), stack(codes.scales)) for codes, _ in drawn]
    x, weights = torch.randn(1, HIDDEN, dtype=torch.bfloat16), torch.rand(1, top_k)
    ids = itertools.cycle(torch.randperm(count)[top_k:].view(-1, 1, top_k))  # an odd number

    def decode(gate_up: Tensor | libmoe.Mxfp4, down: Tensor | libmoe.Mxfp4) -> Tensor:
        return libmoe.experts(x, next(ids), weights, gate_up, down)

    check([decode(*packed)], [decode(*plain)])
    times = in_turns(32 * options.rounds + 1, partial(decode, *plain), partial(decode, *packed))
    print_row("", *(f"{t * 1e3:.2f} ms" for t in times), f"{times[0] / times[1]:.2f}")


def stack_in(format: str, experts: int, outputs: int, inputs: int) -> Any:
    """Copies of one expert, as quantising is slow."""

    def stack(expert: Tensor) -> Tensor:
        return expert.expand(experts, *expert.shape[1:]).contiguous()

    plain = random_stack(1, outputs, inputs, torch.bfloat16)
    if format == "bf16":
        return stack(plain)
    one = libmoe.quantize(plain, format)
    tensors = {name: stack(t) for name, t in vars(one).items() if isinstance(t, Tensor)}
    return dataclasses.replace(one, **cast(Any, tensors))


@torch.no_grad()
def sweep(formats: list[str], count: int, tokens: list[int], rounds: int) -> list[list[float]]:
    """Each format's least times. A batch extends the one before it, and starts on cold caches."""
    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    names = {format.split(",")[0] for format in formats}
    stacks = {name: [stack_in(name, count, *shape) for shape in shapes] for name in names}
    x, evicted = torch.randn(tokens[-1], HIDDEN, dtype=torch.bfloat16), torch.ones(64 << 20)
    weights, ids = torch.rand(tokens[-1], count).topk(8)

    def run(format: str, t: int) -> float:
        libmoe.set_int8_arithmetic("," in format)
        evicted.sum()
        return seconds(
            partial(libmoe.experts, x[:t], ids[:t], weights[:t], *stacks[format.split(",")[0]])
        )

    times = [[[run(f, t) for f in formats] for _ in range(rounds + 32 // t)] for t in tokens]
    libmoe.set_int8_arithmetic(False)
    return [[min(turn[i] for turn in turns) for turns in times] for i in range(len(formats))]


def formats_table(options: argparse.Namespace) -> None:
    formats = ["bf16", "fp8", "mxfp4", "nvfp4", "int4", "mxfp4, int8", "nvfp4, int8", "int4, int8"]
    tokens, steps = [1, 8, 64, 512], [2, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 160, 192]
    print_head("`qwen3-30b`, ms", *(f"T {t}" for t in tokens), "largest rise")
    wide = sweep(formats, 128, tokens, options.rounds)
    for format, times, fine in zip(
        formats, wide, sweep(formats, 32, steps, options.rounds), strict=True
    ):
        for_a_token = [each / t for each, t in zip(fine, steps, strict=True)]
        rise = max(later / earlier for earlier, later in itertools.pairwise(for_a_token)) - 1
        print_row(format, *(cell(t * 1e3) for t in times), f"{rise:+.0%}")


def main(arguments: list[str]) -> None:
    global is_single_threaded
    tables = {
        "train": train_table,
        "forward": forward_table,
        "decode": decode_table,
        "quantised": quantised_table,
        "formats": formats_table,
    }
    parser = argparse.ArgumentParser("tools/compare cpu", description=__doc__)
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=tables,
        default=list(tables)[:-1],
        help="by default, all but `formats`",
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES), help="to train")
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 2048], help="to train")
    parser.add_argument("--no-loop", action="store_true", help="skip training transformers' loop")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    is_single_threaded = options.threads == 1
    device = libmoe.describe("cpu")
    print(f"{device.name}, {options.threads} threads, tier {device.tiers[0]}, ", end="")
    print(f"PyTorch {torch.__version__}")
    for table in options.tables:
        tables[table](options)
