"""What one rank holds of experts that transformers has sharded, and of their adapters."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The mesh's dimensions over which FSDP gathers a parameter before it is used.
GATHERED = ("fsdp", "efsdp", "dp_replicate")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def held(tensor: Any, dim: int, length: int | None = None, but: Container[str] = ()) -> Tensor:
    """The indices in one dimension that this rank holds, were it of this `length`, and not sharded
    over the mesh's dimensions named in `but`."""
    indices = torch.arange(tensor.shape[dim] if length is None else length, device="cpu")
    for axis, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        mesh = tensor.device_mesh
        if not hasattr(placement, "dim") or placement.dim % tensor.ndim != dim:
            continue
        if mesh.mesh_dim_names and mesh.mesh_dim_names[axis] in but:
            continue
        parts = indices.view(getattr(placement, "split_factor", 1), -1)  # such as gate and up
        each, rank = -(-parts.shape[1] // mesh.size(axis)), mesh.get_local_rank(axis)
        indices = parts[:, rank * each : (rank + 1) * each].flatten()
    return indices


def cut(whole: Tensor, like: Tensor) -> Tensor:
    """This rank's part, for a parameter that may be sharded."""
    for dim in range(whole.ndim if is_sharded(like) else 0):
        whole = whole.index_select(dim, held(like, dim).to(whole.device))
    return whole


def _groups(mesh: Any) -> list[Any]:
    return [] if mesh is None else list(mesh.get_all_groups())


class _Shared(torch.autograd.Function):
    """A tensor that every rank has, and of which each uses some."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, share: "Share") -> Tensor:
        ctx.share = share
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = (gradient / ctx.share.batches).contiguous()
        for group in _groups(ctx.share.mesh):
            dist.all_reduce(total, group=group)
        return total, None


class Share(NamedTuple):
    """Of one projection."""

    mesh: Any
    """Over which it is sharded, if it is."""
    tensor_parallel: Any
    """The mesh of the ranks that have the same batch, if there are others."""
    batches: int
    """How many different batches the mesh's ranks have, over which the loss is averaged."""
    indices: tuple[Tensor | None, ...]
    """Those that this rank computes with, in each dimension of the parameter. None is all."""

    def _part(self, factor: Tensor, dim: int) -> Tensor:
        factor = _Shared.apply(factor, self)  # type: ignore[no-untyped-call]
        for each in 0, dim:
            if (kept := self.indices[each]) is not None:
                factor = factor.index_select(each, kept.to(factor.device))
        return factor

    def of_adapter(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Every rank keeps all of an adapter, and gets all of its gradient."""
        return self._part(left, 1), self._part(right, 2)

    def agree_on(self, tensor: Tensor) -> None:
        for group in () if tensor.is_meta else _groups(self.mesh) + _groups(self.tensor_parallel):
            dist.broadcast(tensor, group=group, group_src=0)


def shares(module: nn.Module) -> dict[str, Share]:
    """By the name of each projection, in a model that transformers has sharded."""
    return module._shares if "_shares" in module.__dict__ else {}  # type: ignore[return-value]
