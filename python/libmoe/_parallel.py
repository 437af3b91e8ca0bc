"""Expert parallelism: the exchange of moe/parallel.h, with torch.distributed as its transport."""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _C, _device
from ._operator import refuse_second_derivatives
from ._tensors import real_dtype

# Not every exception: checkpointing ends a recomputation with one of its own.
_FAILURES = (ValueError, TypeError, RuntimeError, MemoryError)


class _Wire:
    """The transport. It counts its calls, which shows whether a refused call has taken part."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.calls = 0
        self.is_broken = False

    def _view(self, address: int, rows: int, row_bytes: int) -> Tensor:
        view = torch.empty(0, row_bytes, dtype=torch.uint8, device=self.device)
        if rows == 0:
            return view
        size = rows * row_bytes
        storage = torch._C._construct_storage_from_data_pointer(address, self.device, size)
        return view.set_(storage, 0, (rows, row_bytes), (row_bytes, 1))

    def __call__(self, send: int, to: list[int], receive: int, got: list[int], width: int) -> None:
        self.calls += 1
        self.is_broken = True
        arriving, leaving = self._view(receive, sum(got), width), self._view(send, sum(to), width)
        dist.all_to_all_single(arriving, leaving, got, to, self.group)
        self.is_broken = False


class _Shapes(NamedTuple):
    held: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    device: torch.device


class ExpertParallel:
    """A process group, with options for `experts` and `MoE` that every rank must give alike.

    placement:     each expert's rank in the group. A rank stacks its own in the order of their ids.
                   By default rank r holds the r-th equal run.
    rows_per_peer: sends exactly this many rows to each rank and reads nothing on the host, so that
                   a step never waits. One object then serves one shape and type of layer.
    """

    dropped: Tensor | None = None
    """With `rows_per_peer`, after the first call: the rows that have not fitted here so far."""
    refused: Tensor | None = None
    """Likewise, [ranks]: nonzero once a rank has refused a call, and so left out its share."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        placement: Sequence[int] | None = None,
        rows_per_peer: int | None = None,
    ) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: expected a process group, got {type(group)}")
        if rows_per_peer is not None and not 0 < rows_per_peer < 2**31:
            raise ValueError(f"rows_per_peer: expected 1 to 2^31 - 1, got {rows_per_peer}")
        self.group = group
        self._placement = None if placement is None else array("i", placement)
        self._rows_per_peer = rows_per_peer or 0
        self._peers: dict[_Shapes, tuple[_C.Peers, _Wire]] = {}

    def __deepcopy__(self, memo: object) -> ExpertParallel:
        return self  # a copy of a model talks to the same ranks

    def own_experts(self, num_experts: int) -> list[int]:
        """The ids of the experts that this rank holds."""
        ranks, rank = self.group.size(), self.group.rank()
        if self._placement is None and num_experts % ranks:
            raise ValueError(f"{num_experts} experts on {ranks} ranks need a placement")
        placement = self._place(num_experts // ranks)
        if len(placement) != num_experts:
            raise ValueError(f"placement: expected {num_experts} ranks, got {len(placement)}")
        return [expert for expert, home in enumerate(placement) if home == rank]

    def _place(self, held: int) -> array[int]:
        if self._placement is not None:
            return self._placement
        return array("i", [rank for rank in range(self.group.size()) for _ in range(held)])

    def _agree(self, x: Tensor, top_k: int, held: int) -> tuple[_C.Peers, _Wire, int]:
        """The peers for these shapes, and how many experts this rank has among them.

        With fixed rows only the first call sets up: a rank that did so alone would hang the rest.
        """
        key = _Shapes(held, top_k, x.shape[1], x.dtype, x.device)
        if self._rows_per_peer and self._peers:
            key = next(iter(self._peers))
        if key not in self._peers:
            device, wire = _device.find(x.device, "x"), _Wire(self.group, x.device)
            stream = torch.cuda.current_stream(x.device).cuda_stream if device.is_gpu else 0
            peers = _C.open_peers(
                device.handle, stream, wire, self.group.rank(), self.group.size(),
                self._place(held).tobytes(), top_k, x.shape[1], x.dtype, self._rows_per_peer,
            )  # fmt: skip
            self._peers[key] = (peers, wire)
            if self._rows_per_peer:
                with torch.inference_mode(False):
                    self.dropped = x.new_zeros((), dtype=torch.int64)
                    self.refused = x.new_zeros(self.group.size(), dtype=torch.int32)
        own = key.held if self._placement is None else self._placement.count(self.group.rank())
        return *self._peers[key], own


Group = dist.ProcessGroup | ExpertParallel
_plain = functools.cache(ExpertParallel)


def as_parallel(group: Group) -> ExpertParallel:
    return group if isinstance(group, ExpertParallel) else _plain(group)


class _Exchange:
    """One plan, and the calls that this rank still owes the others under it."""

    def __init__(self, parallel: ExpertParallel, peers: _C.Peers, wire: _Wire) -> None:
        self.parallel, self.wire = parallel, wire
        self.handle = _C.open_exchange(peers)
        self.device = _device.find(wire.device, "x")
        self.owed: list[str] = []
        self.tokens = self.top_k = 0

    @contextlib.contextmanager
    def owing(self, *calls: str) -> Iterator[None]:
        """If anything fails inside, the calls not yet made are made with no rows."""
        self.owed += calls
        try:
            yield
        except _FAILURES:
            while self.owed and not self.wire.is_broken:
                with contextlib.suppress(ValueError):
                    self._call({}, withdraw=True)
            raise

    def _call(self, fields: dict[str, object], withdraw: bool = False) -> Tensor | None:
        name, before = self.owed[0], self.wire.calls
        extra = {"exchange": self.handle, "withdraw": withdraw}
        is_made = withdraw
        try:
            entry = _C.entries[f"moe_exchange_{name}"]
            saved = self.device.run(entry, fields, {}, extra, save=name == "plan")
            is_made = True
            return saved
        finally:
            if is_made or self.wire.calls != before:
                del self.owed[0]

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.device)

    def plan(self, ids: Tensor, live_tokens: Tensor | None) -> Tensor:
        total = self.parallel.dropped
        dropped = None if total is None else self._new(torch.int32, 1)
        saved = self._call({"ids": ids, "live_tokens": live_tokens, "dropped": dropped})
        assert saved is not None
        self.tokens, self.top_k = ids.shape
        if total is not None and dropped is not None:
            total += dropped[0]
        return saved

    def _travel(self, saved: Tensor, **fields: object) -> None:
        flags = self.parallel.refused
        refused = None if flags is None else torch.empty_like(flags)
        self._call({**fields, "refused": refused, "saved": self.device.realign(saved)})
        if flags is not None and refused is not None:
            flags |= refused

    def send(self, saved: Tensor, x: Tensor, weights: Tensor | None) -> tuple[Tensor, Any, Any]:
        count = _C.exchange_rows(self.handle)
        rows, row_weights, row_ids = self._new(x.dtype, count, x.shape[1]), None, None
        if weights is not None:
            row_weights = self._new(weights.dtype, count, self.top_k)
            row_ids = self._new(torch.int32, count, self.top_k)
        self._travel(
            saved, x=x, weights=weights, rows=rows, row_weights=row_weights, row_ids=row_ids
        )
        return rows, row_weights, row_ids

    def give_back(self, saved: Tensor, rows: Tensor, row_weights: Tensor | None) -> tuple[Any, Any]:
        x, weights = self._new(rows.dtype, self.tokens, rows.shape[1]), None
        if row_weights is not None:
            weights = self._new(row_weights.dtype, self.tokens, self.top_k)
        self._travel(saved, x=x, weights=weights, rows=rows, row_weights=row_weights)
        return x, weights


def _dense(gradient: Tensor) -> Tensor:
    return gradient.resolve_neg().contiguous()


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, saved: Tensor, x: Tensor, weights: Tensor) -> Any:
        ctx.exchange = exchange
        ctx.save_for_backward(saved)
        return exchange.send(saved, x, weights)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_row_weights: Tensor, _: Tensor) -> Any:
        refuse_second_derivatives()
        (saved,) = ctx.saved_tensors
        with ctx.exchange.owing("return"):
            return None, None, *ctx.exchange.give_back(saved, _dense(d_rows), _dense(d_row_weights))


class _Return(torch.autograd.Function):
    """Its further inputs get no gradient. They give a rank with no experts the same graph."""

    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, saved: Tensor, rows: Tensor, *_: Tensor) -> Any:
        ctx.exchange = exchange
        ctx.save_for_backward(saved)
        return exchange.give_back(saved, rows, None)[0]

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        refuse_second_derivatives()
        (saved,) = ctx.saved_tensors  # before anything is owed, as this may recompute the forward
        with ctx.exchange.owing("send"):
            d_rows = ctx.exchange.send(saved, _dense(d_y), None)[0]
        return None, None, d_rows, *[None] * (len(ctx.needs_input_grad) - 3)


_send: Callable[..., Any] = _Send.apply
_return: Callable[..., Tensor] = _Return.apply


# Unlike torch.compiler.disable, this does not import the compiler.
@torch._disable_dynamo  # type: ignore[attr-defined]
def run_in_parallel(
    group: Group,
    slots: tuple[Tensor, Tensor, Tensor],
    live_tokens: Tensor | None,
    learners: Sequence[Tensor],
    held: int,
    local: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Sends x, ids and weights to their experts, where `local` runs the `held` ones of a rank."""
    parallel, (x, ids, weights) = as_parallel(group), slots
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    peers, wire, own = parallel._agree(x, ids.shape[1], held)
    exchange = _Exchange(parallel, peers, wire)
    with exchange.owing("plan", "send", "return"):
        # Mistakes are sought before the plan, which is when the other ranks can be told at once.
        if held != own:
            raise ValueError(f"down: expected this rank's {own} experts, got {held}")
        if x.shape[0] != ids.shape[0] or ids.shape != weights.shape:
            shapes = ", ".join(str([*tensor.shape]) for tensor in slots)
            raise ValueError(f"x, ids and weights: expected [T, H], [T, k], [T, k], got {shapes}")
        if held and parallel.refused is None:
            with torch.no_grad():
                local(x[:0], ids[:0], weights[:0])
        weights = weights.to(real_dtype(x.dtype)).contiguous()

        saved = exchange.plan(ids, live_tokens)
        rows, row_weights, row_ids = _send(exchange, saved, x, weights)
        if held:
            return _return(exchange, saved, local(rows, row_ids, row_weights))
        return _return(exchange, saved, torch.zeros_like(rows), rows, *learners)
