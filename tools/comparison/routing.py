"""The table that times routing, the plan and combine beside plain PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

import libmoe

from .timing import ROUTINGS, Row, in_turns, on_the_host, replayed, require_close
from .workload import normal


def torch_route(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    chosen, ids = logits.topk(k)
    return chosen.float().softmax(dim=1), ids


def torch_plan(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    owners, row_to_slot = ids.flatten().sort(stable=True)
    rows = torch.arange(len(owners), device=ids.device)
    offsets = torch.searchsorted(owners, torch.arange(experts + 1, device=ids.device))
    return offsets, row_to_slot, torch.empty_like(rows).scatter_(0, row_to_slot, rows)


def route_and_plan(tokens: int, experts: int, k: int, dtype: torch.dtype) -> Row:
    logits = torch.randn(ROUTINGS, tokens, experts, dtype=dtype, device="cuda")
    weights, ids = libmoe.route(logits[0], k)
    require_close("route", [weights], [torch_route(logits[0], k)[0]])
    if not torch.equal(libmoe.plan(ids, experts).row_to_slot.long(), torch_plan(ids, experts)[1]):
        raise SystemExit("the plan differs from PyTorch's stable sort")

    def ours(i: int) -> object:
        return libmoe.plan(libmoe.route(logits[i], k, id_dtype=torch.int32)[1], experts).tile_maps()

    times = replayed(
        {"PyTorch": lambda i: torch_plan(torch_route(logits[i], k)[1], experts), "libmoe": ours}
    )
    kind = str(dtype).removeprefix("torch.")
    return {"work": f"route, plan and tile tables: T {tokens}, E {experts}, k {k}, {kind}", **times}


def one_token() -> Iterator[Row]:
    logits = torch.randn(1, 256, device="cuda")
    times = replayed(
        {"PyTorch": lambda _: torch_route(logits, 8), "libmoe": lambda _: libmoe.route(logits, 8)}
    )
    yield {"work": "top-k softmax: T 1, E 256, k 8, float32", **times}
    times = on_the_host(
        {"PyTorch": lambda: torch_route(logits, 8), "libmoe": lambda: libmoe.route(logits, 8)}
    )
    yield {"work": "the same from Python, with no graph", **times}


def torch_combine(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (rows[index] * weights[..., None]).sum(dim=1).to(rows.dtype)


def combine(compiles: bool, tokens: int = 8192, k: int = 8, hidden: int = 4096) -> Iterator[Row]:
    rows, weights = normal(tokens * k, hidden), normal(tokens, k, dtype=torch.float32)
    index = torch.randperm(tokens * k, device="cuda").view(tokens, k)
    peer = torch.compile(torch_combine) if compiles else torch_combine
    torch._functorch.config.donated_buffer = False  # each backward runs many times
    theirs, ours = peer(rows, index, weights), libmoe.combine(rows, index, weights, distinct=True)
    d_y = torch.randn_like(ours)

    def backward(y: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(y, [rows, weights], d_y, retain_graph=True)

    require_close("combine", [ours, *backward(ours)], [theirs, *backward(theirs)])
    forwards = in_turns(
        {
            "PyTorch": lambda: peer(rows, index, weights),
            "libmoe": lambda: libmoe.combine(rows, index, weights, distinct=True),
        }
    )
    backwards = in_turns({"PyTorch": lambda: backward(theirs), "libmoe": lambda: backward(ours)})
    for work, times in (
        (f"combine: T {tokens}, k {k}, H {hidden}, bfloat16", forwards),
        ("its backward, both gradients", backwards),
    ):
        yield {"work": work, **{who: 1000 * ms for who, ms in times.items()}}


def routing(name: str, compiles: bool) -> Iterator[Row]:
    """Routing and combine, µs"""
    yield route_and_plan(8192, 128, 4, torch.float16)
    yield route_and_plan(4096, 1500, 8, torch.float32)
    yield route_and_plan(4096, 128, 32, torch.float32)
    yield from one_token()
    yield from combine(compiles)
