"""Expert parallelism: the ranks, what they have agreed, and a step that keeps them in step."""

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
from ._arguments import check_storage
from ._exchange import Exchange, Wire, give_back, send
from ._tensors import real_dtype
from ._torch_private import ends_recomputation


class _Shapes(NamedTuple):
    held: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    device: torch.device


class ExpertParallel:
    """A process group, with options for `experts` and `MoE` that every rank must give alike.

    - `placement`: each expert's rank in the group. A rank stacks its own in the order of their ids.
      By default the experts are divided equally among the ranks, in order.
    - `rows_per_peer`: sends exactly this many rows to each rank and reads nothing on the host, so
      that a step never waits. One object then serves one shape and type of layer.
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
        self._peers: dict[_Shapes, tuple[Any, Wire]] = {}

    def __deepcopy__(self, memo: object) -> ExpertParallel:
        return self  # a copy of a model talks to the same ranks

    def __getstate__(self) -> dict[str, Any]:
        if self.group is not dist.group.WORLD:
            raise TypeError("group: only the default one can be pickled; save a state dict instead")
        place = self.group.rank(), self.group.size()
        return {"place": place, "placement": self._placement, "rows": self._rows_per_peer or None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        world = dist.group.WORLD
        if world is None or state["place"] != (world.rank(), world.size()):
            raise ValueError("group: this is rank {}'s share of {} ranks'".format(*state["place"]))
        ExpertParallel.__init__(
            self, world, placement=state["placement"], rows_per_peer=state["rows"]
        )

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

    def _open(self, shapes: _Shapes, placement: bytes) -> tuple[_C.Peers, Wire]:
        device, wire = _device.find(shapes.device, "x"), Wire(self.group, shapes.device)
        peers = _C.open_peers(
            device.handle, device.stream_and_threads()[0], wire, self.group.rank(),
            self.group.size(), placement, shapes.top_k, shapes.hidden, shapes.dtype,
            self._rows_per_peer,
        )  # fmt: skip
        return peers, wire

    def _agree(self, x: Tensor, top_k: int, held: int) -> tuple[Exchange, int]:
        """An exchange among the peers for these shapes, and how many experts this rank has there.

        With fixed rows only the first call sets up: a rank that did so alone would hang the rest.
        """
        key = _Shapes(held, top_k, x.shape[1], x.dtype, x.device)
        if self._rows_per_peer and self._peers:
            key = next(iter(self._peers))
        if key not in self._peers:
            self._peers[key] = self._open(key, self._place(held).tobytes())
            if self._rows_per_peer:
                with torch.inference_mode(False):
                    self.dropped = x.new_zeros((), dtype=torch.int64)
                    self.refused = x.new_zeros(self.group.size(), dtype=torch.int32)
        own = key.held if self._placement is None else self._placement.count(self.group.rank())
        return Exchange(*self._peers[key], self.dropped, self.refused), own

    def _device_types(self) -> list[str]:
        """Those whose tensors the group can send."""
        return [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]

    def _device_for(self, *operands: object) -> torch.device:
        """Where the other ranks will expect a message, although any operand may be wrong."""
        types = self._device_types()
        devices = [operand.device for operand in operands if isinstance(operand, Tensor)]
        for device in *devices, *[shapes.device for shapes in self._peers], torch.device("cpu"):
            if device.type in types:
                return device
        return torch.device("cuda", torch.cuda.current_device())

    @contextlib.contextmanager
    def _before_exchange(self, *operands: object) -> Iterator[None]:
        """If anything fails inside, this rank takes part in the coming step only to refuse it."""
        try:
            yield
        except Exception as error:
            if ends_recomputation(error):
                raise
            if self._rows_per_peer and self._peers:
                peers = next(iter(self._peers.values()))
                Exchange(*peers, self.dropped, self.refused).withdraw("plan", "send", "return")
            else:  # a refused set-up and a refused plan are the same message
                with contextlib.suppress(ValueError):
                    self._open(_Shapes(0, 0, 0, torch.float32, self._device_for(*operands)), b"")
            raise


Group = dist.ProcessGroup | ExpertParallel
_plain = functools.cache(ExpertParallel)


def as_parallel(group: Group) -> ExpertParallel:
    return group if isinstance(group, ExpertParallel) else _plain(group)


def prepare_slots(
    parallel: ExpertParallel, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The operands as they will travel. Call it under `_before_exchange`."""
    if x.device.type not in parallel._device_types():
        raise ValueError(f"x: the group cannot send a tensor on {x.device}")
    if x.shape[0] != ids.shape[0] or ids.shape != weights.shape:
        shapes = ", ".join(str([*tensor.shape]) for tensor in (x, ids, weights))
        raise ValueError(f"x, ids and weights: expected [T, H], [T, k], [T, k], got {shapes}")
    check_storage("x", x)
    check_storage("weights", weights)
    if weights.device != x.device:
        raise ValueError(f"weights: expected a tensor on {x.device}, got one on {weights.device}")
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x, ids, weights.to(real_dtype(x.dtype)).contiguous()


def run_in_parallel(
    parallel: ExpertParallel,
    slots: tuple[Tensor, Tensor, Tensor],
    live_tokens: Tensor | None,
    trainable: Sequence[Tensor],
    held: int,
    local: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Sends x, ids and weights to their experts, where `local` runs the `held` ones of a rank."""
    x, ids, weights = slots
    exchange, own = parallel._agree(x, ids.shape[1], held)
    with exchange.owing("plan", "send", "return"):
        # Mistakes are sought before the plan, which is when the other ranks can be told at once.
        if held != own:
            raise ValueError(f"down: expected this rank's {own} experts, got {held}")
        if held and parallel.refused is None:
            with torch.no_grad():
                local(x[:0], ids[:0], weights[:0])

        saved = exchange.plan(ids, live_tokens)
        rows, row_weights, row_ids = send(exchange, saved, x, weights)
        if held:
            return give_back(exchange, saved, local(rows, row_ids, row_weights))
        return give_back(exchange, saved, torch.zeros_like(rows), rows, *trainable)
