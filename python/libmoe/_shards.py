"""A rank's experts in a state dict.

torch.distributed.checkpoint takes a plain tensor to be the same on every rank, and keeps one copy.
A DTensor cannot describe every placement, and is no use to a program that saves each rank's file
itself. So the tensor stays the rank's own, and carries its place through the checkpoint's protocol
for shards.
"""

from __future__ import annotations

import functools
import importlib
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _torch_private
from ._place import Place

EXPERT_PARAMETERS = ("gate_up", "gate_up_bias", "down", "down_bias")


@functools.cache
def _planners() -> Any:
    """Imported on first use, as torch.distributed.checkpoint is slow to import."""
    return importlib.import_module("._planners", __package__)


def _placed(tensor: Tensor, place: Place) -> Tensor:
    _planners()  # which must be in place before this tensor is saved or loaded
    tensor.__class__ = ExpertShard
    tensor.place = place  # type: ignore[attr-defined]
    return tensor


class ExpertShard(Tensor):
    """In all else a plain tensor, and `torch.save` stores it as one. Copies keep the place."""

    place: Place

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch_private.as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            source = next((arg for arg in args if isinstance(arg, ExpertShard)), None)
            # An asynchronous save stages its tensors with new_empty([]) and set_, or with copy_.
            if (
                source is not None
                and type(result) is Tensor
                and (result.shape == source.shape or (func is Tensor.new_empty and not result.ndim))
            ):
                _placed(result, source.place)
        return result

    def _plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def size(self, *args: Any, **kwargs: Any) -> Any:
        if _torch_private.is_asked_by_checkpoint_planner():
            return torch.Size(self.place.whole)
        return super().size(*args, **kwargs)

    def __create_chunk_list__(self) -> Any:
        return _planners().chunks(self._plain(), self.place)

    def __create_write_items__(self, fqn: str, _: object) -> Any:
        return _planners().write_items(fqn, self._plain(), self.place)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._plain()[_planners().rows_at(index, self.place)]


# An asynchronous save may be another process's work.
ForkingPickler.register(ExpertShard, lambda shard: (_placed, (shard._plain(), shard.place)))


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


class Share(NamedTuple):
    """The experts that this rank holds, of so many in its group. FSDP2 may have cut their tensors
    further, into DTensors."""

    group: dist.ProcessGroup
    ids: list[int]
    total: int

    def _locate(self, tensor: Any) -> tuple[Tensor, Place]:
        local, start = tensor.detach(), (0,) * tensor.ndim
        if _is_dtensor(tensor):
            local, start = local.to_local().detach(), tensor.__create_chunk_list__()[0].offsets
        ids = tuple(self.ids[start[0] :][: len(local)])
        return local, Place(ids, tuple(self.ids), tuple(start[1:]), (self.total, *tensor.shape[1:]))

    def draw(self, tensor: Tensor, bound: float) -> None:
        """Each expert has a generator of its own. So ranks with one seed get different experts,
        and go on to draw the same numbers."""
        if tensor.is_meta:
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        (local, place), generator = self._locate(tensor), torch.Generator(tensor.device)
        for expert, part in zip(place.ids, local, strict=True):
            generator.manual_seed(seed + expert)
            whole = local.new_empty(place.whole[1:]).uniform_(-bound, bound, generator=generator)
            part.copy_(whole[place.window(local.shape)])

    def export(self, tensor: Any) -> Tensor:
        """What a state dict holds for a parameter, or for an optimiser's state of that shape."""
        if not _torch_private.is_within_full_state_dict():
            return _placed(*self._locate(tensor))
        own = tensor.full_tensor() if _is_dtensor(tensor) else tensor.detach()
        whole: Tensor = own.new_zeros(self.total, *own.shape[1:])
        whole[self.ids] = own
        dist.all_reduce(whole, group=self.group)
        return whole

    def select(self, value: Any, like: Any) -> Any:
        """The reverse, from an exported tensor, a plain one like it, or one with every expert."""
        if _is_dtensor(like) and _torch_private.is_within_full_state_dict():
            raise NotImplementedError(
                "full_state_dict: under FSDP2, PyTorch would give every rank the first experts; "
                "load the full state dict before fully_shard, or load a sharded one"
            )
        if not isinstance(value, Tensor) or _is_dtensor(value) or value.ndim != like.ndim:
            return value
        local, place = self._locate(like)
        if isinstance(value, ExpertShard):
            if value.place.ids != place.ids:
                raise ValueError(f"state_dict: expected experts {place.ids}, got {value.place.ids}")
            value = value._plain()
        if not _is_dtensor(like):
            return value[self.ids] if len(value) == self.total != len(local) else value
        if value.shape != local.shape:
            raise ValueError(f"state_dict: expected shape {[*local.shape]}, got {[*value.shape]}")
        layout = like.device_mesh, like.placements
        return type(like).from_local(value, *layout, shape=like.shape, stride=like.stride())
