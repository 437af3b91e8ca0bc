"""The exchange of moe/parallel.h as autograd functions, with torch.distributed as its transport."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _C, _device
from ._operator import refuse_second_derivatives
from ._torch_private import bytes_at, ends_recomputation


class Wire:
    """The transport. It counts its calls, which shows whether a refused call has taken part."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.calls = 0
        self.is_broken = False

    def _view(self, address: int, rows: int, row_bytes: int) -> Tensor:
        if rows == 0:
            return torch.empty(0, row_bytes, dtype=torch.uint8, device=self.device)
        return bytes_at(address, rows * row_bytes, self.device).view(rows, row_bytes)

    def __call__(self, send: int, to: list[int], receive: int, got: list[int], width: int) -> None:
        self.calls += 1
        self.is_broken = True
        arriving, leaving = self._view(receive, sum(got), width), self._view(send, sum(to), width)
        dist.all_to_all_single(arriving, leaving, got, to, self.group)
        self.is_broken = False


class Exchange:
    """One plan, and the calls that this rank still owes the others under it."""

    def __init__(
        self, peers: _C.Peers, wire: Wire, dropped: Tensor | None, refused: Tensor | None
    ) -> None:
        self.wire, self.dropped, self.refused = wire, dropped, refused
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
        except Exception as error:
            if not ends_recomputation(error):
                self.withdraw()
            raise

    def withdraw(self, *calls: str) -> None:
        self.owed += calls
        while self.owed and not self.wire.is_broken:
            with contextlib.suppress(ValueError):
                self._call({}, withdraw=True)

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
        total = self.dropped
        dropped = None if total is None else self._new(torch.int32, 1)
        saved = self._call({"ids": ids, "live_tokens": live_tokens, "dropped": dropped})
        assert saved is not None
        self.tokens, self.top_k = ids.shape
        if total is not None and dropped is not None:
            total += dropped[0]
        return saved

    def _travel(self, saved: Tensor, **fields: object) -> None:
        flags = self.refused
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
    def forward(ctx: Any, exchange: Exchange, saved: Tensor, x: Tensor, weights: Tensor) -> Any:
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
    def forward(ctx: Any, exchange: Exchange, saved: Tensor, rows: Tensor, *_: Tensor) -> Any:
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


send: Callable[..., Any] = _Send.apply
give_back: Callable[..., Tensor] = _Return.apply
