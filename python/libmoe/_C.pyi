from collections.abc import Callable, Mapping
from typing import Any

import torch

class Entry: ...
class Handle: ...
class Peers: ...
class Exchange: ...
class Loan: ...

version: str
entries: dict[str, Entry]
MOE_BUFFER_ALIGNMENT: int
MOE_BATCH_INVARIANT: int
MOE_ALLOW_TF32: int
MOE_ALLOW_FP8: int
MOE_ALLOW_INT8: int
MOE_SPARE_CALLER: int

def open_device(name: str, /) -> Handle: ...
def describe(handle: Handle, /) -> tuple[str, str, str]:
    """The backend, the device's name and its kernel tiers."""

def measure(
    entry: Entry,
    handle: Handle,
    args: tuple[object, ...] | Mapping[str, object],
    outputs: Mapping[str, object],
    grads: Mapping[str, object] | None,
    /,
) -> tuple[int, int]:
    """Workspace and saved bytes. A tensor here is anything with a shape and a dtype."""

def run(
    entry: Entry,
    handle: Handle,
    args: tuple[object, ...] | Mapping[str, object],
    outputs: Mapping[str, object],
    grads: Mapping[str, object] | None,
    device: torch.device,
    stream: int,
    threads: int,
    flags: int,
    allocate: Callable[[int], torch.Tensor] | None,
    save: bool,
    /,
) -> Any:
    """Makes the call in a workspace from `allocate`. With `save`, returns a new `saved` buffer.

    With no `allocate`, only returns the workspace's size.
    """

def route_options(entry: Entry, fields: Mapping[str, object], /) -> bytes:
    """The routing of `moe_route_forward`, and the types of its outputs."""

def route(
    handle: Handle,
    device: torch.device,
    stream: int,
    threads: int,
    options: bytes,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    weights: int,
    ids: int,
    /,
) -> bool:
    """Routes into dense outputs at these addresses, with no workspace. False if that is refused."""

def open_peers(
    handle: Handle,
    stream: int,
    all_to_all: Callable[[int, list[int], int, list[int], int], None],
    rank: int,
    ranks: int,
    placement: bytes,
    top_k: int,
    hidden: int,
    dtype: torch.dtype,
    rows_per_peer: int,
    /,
) -> Peers:
    """`all_to_all` takes the address and counts to send, those to receive, and a row's bytes."""

def pool_lend(size: int, /) -> tuple[int, Loan]:
    """The address of that many bytes, which go back to the pool when the loan is dropped."""

def pool_release() -> None: ...
def open_exchange(peers: Peers, /) -> Exchange: ...
def exchange_rows(exchange: Exchange, /) -> int: ...
