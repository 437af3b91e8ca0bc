"""Has torch.distributed.checkpoint store a rank's experts in one of two layouts.

Where ranks with different experts share a key, each writes its rows of one tensor with all E. Where
a rank has the key or the folder to itself, its experts are the whole tensor, which is also all that
version 0.1.0 wrote. Only the planners see every rank's keys and what is stored, and they have no
hooks, so importing this wraps three of their functions. Other tensors pass through untouched.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import ReadItem, TensorWriteData, WriteItem, WriteItemType

from ._place import Place

_ALONE = -1  # as an index's hint, which PyTorch hands back to the tensor and never compares


@dataclass(frozen=True)
class _Write(WriteItem):
    held: tuple[int, ...] = ()
    alone: WriteItem | None = None


@dataclass(frozen=True)
class _ReadAlone(ReadItem):
    held: tuple[int, ...]
    save_id: str | None
    looks_shared: bool


def chunks(tensor: Tensor, place: Place) -> list[ChunkStorageMetadata]:
    return [
        ChunkStorageMetadata(torch.Size((first, *place.start)), tensor[rows].shape)
        for first, rows in place.runs().items()
    ]


def rows_at(index: Any, place: Place) -> slice:
    return (place.alone() if index.index == _ALONE else place).runs()[index.offset[0]]


def write_items(key: str, tensor: Tensor, place: Place) -> list[WriteItem]:
    properties = TensorProperties.create_from_tensor(tensor)

    def items(place: Place) -> list[WriteItem]:
        size = torch.Size(place.whole)
        data = [TensorWriteData(chunk, properties, size) for chunk in chunks(tensor, place)]
        kind = WriteItemType.SHARD
        return [WriteItem(MetadataIndex(key, d.chunk.offsets), kind, tensor_data=d) for d in data]

    (alone,) = items(place.alone())  # its rows are one run, which the first item stands for
    return [
        _Write(**vars(item), held=place.held, alone=None if i else alone)
        for i, item in enumerate(items(place))
    ]


def _plan_save(original: Any, plans: list[Any], *args: Any, **kwargs: Any) -> Any:
    holders = defaultdict(set)
    for plan in plans:
        for item in plan.items:
            if isinstance(item, _Write):
                holders[item.index.fqn].add(item.held)
    alone = {key for key, held in holders.items() if len(held) == 1}

    def laid_out(plan: Any) -> Any:
        items = [item.alone if item.index.fqn in alone else item for item in plan.items]
        return replace(plan, items=[item for item in items if item])

    def marked(item: Any) -> Any:
        is_alone = item.index.fqn in alone
        return replace(item, index=replace(item.index, index=_ALONE)) if is_alone else item

    plans, metadata = original([*map(laid_out, plans)], *args, **kwargs)
    return [replace(plan, items=[*map(marked, plan.items)]) for plan in plans], metadata


def _has_twin(key: str, state: dict[str, Any], stored: dict[str, Any]) -> bool:
    """Whether another rank's version of a key seems to be stored: one that this rank does not ask
    for, which differs in one part of its name and at most in its number of experts."""
    parts, shape = key.split("."), stored[key].size[1:]
    return any(
        other not in state
        and getattr(entry, "size", ())[1:] == shape
        and other.count(".") == key.count(".")
        and sum(a != b for a, b in zip(other.split("."), parts, strict=True)) == 1
        for other, entry in stored.items()
    )


def _writers(metadata: Any) -> int:
    files = {getattr(at, "relative_path", "") for at in (metadata.storage_data or {}).values()}
    return len({found[1] for file in files if (found := re.match(r"__(\d+)_", file))})


def _plan_load(original: Any, state: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    stored = metadata.state_dict_metadata
    places = {
        key: place
        for key, value in state.items()
        if isinstance(place := getattr(value, "place", None), Place)
        and getattr(stored.get(key), "size", None) == place.alone().whole != place.whole
    }
    if not places:
        return original(state, metadata, *args, **kwargs)
    views = {key: state[key].detach() for key in places}
    for key, view in views.items():
        view.place = places[key].alone()
    plan = original({**state, **views}, metadata, *args, **kwargs)
    save_id, is_joint = getattr(metadata.storage_meta, "save_id", None), _writers(metadata) > 1

    def marked(item: Any) -> Any:
        if (key := item.dest_index.fqn) not in places:
            return item
        fields = vars(item) | {"dest_index": replace(item.dest_index, index=_ALONE)}
        looks_shared = is_joint and not _has_twin(key, state, stored)
        return _ReadAlone(
            **fields, held=places[key].held, save_id=save_id, looks_shared=looks_shared
        )

    return replace(plan, items=[*map(marked, plan.items)])


def _check_loads(original: Any, plans: list[Any]) -> Any:
    """Ranks that load together show who reads what. One on its own can only judge by the files."""
    readers: dict[object, tuple[int, ...]] = {}
    for plan in plans:
        for item in plan.items:
            if not isinstance(item, _ReadAlone):
                continue
            key = item.dest_index.fqn
            first = readers.setdefault((item.save_id, key), item.held)
            if first != item.held or (item.looks_shared and len(plans) == 1):
                raise ValueError(
                    f"{key}: the checkpoint lacks experts. It has one rank's under a key that "
                    "several ranks share, as when libmoe 0.1.0 saved them together"
                )
    return original(plans)


for _name, _wrapper in (
    ("create_default_global_save_plan", _plan_save),
    ("create_default_local_load_plan", _plan_load),
    ("create_default_global_load_plan", _check_loads),
):
    setattr(default_planner, _name, functools.partial(_wrapper, getattr(default_planner, _name)))
