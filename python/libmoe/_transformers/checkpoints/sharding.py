"""Has transformers' plans for parallelism shard a packed projection's planes as its weight."""

from typing import Any

from torch import nn
from torch.distributed.tensor import distribute_tensor
from transformers.distributed.tensor_parallel import (
    ALL_PARALLEL_STYLES,
    replace_layer_number_by_wildcard,
)

from ..._formats import Nvfp4
from ..interface import NAME, PROJECTIONS, uses_interface
from ..packed import packings, planes_in
from ..shares import GATHERED, Share, held, is_sharded
from .stored import MX_BLOCK


class _Following:
    """A style for a projection's first plane. It asks another style how to shard the weight."""

    def __init__(self, style: Any) -> None:
        self.style = style

    def _placement(self, module: Any, name: str, mesh: Any, **options: Any) -> Any:
        module._parameters[name] = nn.Parameter(vars(module)[name], False)
        self.style.shard_param(module, name, mesh, **options)
        return getattr(module._parameters.pop(name), "placements", [None])[0]

    def validate_param(self, module: Any, param: str, mesh: Any, parameter_name: str) -> None:
        self.full_name = parameter_name

    def shard_param(self, module: Any, param: str, mesh: Any, **options: Any) -> None:
        name = next(name for name in packings(module) if param.startswith(name))
        placement, packing = self._placement(module, name, mesh, **options), packings(module)[name]
        if not hasattr(placement, "dim"):
            return
        dim, planes = placement.dim % 3, planes_in(module, name)
        what = self.full_name.removesuffix(packing.suffixes[0])
        if dim and module.is_transposed:
            raise NotImplementedError(f"{what}: libmoe shards these packed experts only whole")
        if dim:
            length = vars(module)[name].shape[dim]
            parts = mesh.size() * getattr(placement, "split_factor", 1)
            side = packing.weight(planes)._block()[dim - 1]
            side = MX_BLOCK if dim == 2 and side >= length and len(planes) > 1 else side
            if length % (parts * side):
                raise ValueError(
                    f"{what}: splitting its {length} {('outputs', 'inputs')[dim - 1]} into {parts} "
                    f"would cut a quantisation block of {side}; use expert parallelism"
                )
        placement = placement if placement.dim == dim else _counted_forwards(placement, dim)
        for field, suffix, plane in zip(packing.types, packing.suffixes, planes, strict=True):
            is_common = plane.shape[dim] == 1 or (packing.kind is Nvfp4 and field == "tensor_scale")
            if dim == 0 or not is_common:
                sharded = distribute_tensor(plane, mesh, [placement], src_data_rank=None)
                module._parameters[name + suffix] = nn.Parameter(sharded, False)


def _counted_forwards(placement: Any, dim: int) -> Any:
    """A plane may have more dimensions than its weight."""
    factor = getattr(placement, "split_factor", None)
    return type(placement)(dim, split_factor=factor) if factor else type(placement)(dim)


def follow_plans(model: Any, distributed: Any) -> None:
    """Rewrites the model's plans, and any that the caller gave."""
    plans = [getattr(model, name, None) for name in ("_tp_plan", "_ep_plan")]
    plans += [getattr(distributed, name, None) for name in ("tp_plan", "ep_plan")]
    in_use = {replace_layer_number_by_wildcard(name) for name, _ in model.named_parameters()}
    first_planes = {
        (key := replace_layer_number_by_wildcard(f"{path}.{name}"), key + packing.suffixes[0])
        for path, module in model.named_modules()
        for name, packing in packings(module).items()
    }
    for plan in (plan for plan in plans if isinstance(plan, dict)):
        for weight, plane in first_planes:
            if (style := plan.get(weight)) in ALL_PARALLEL_STYLES:
                plan[plane] = f"{NAME}_{style}"
                following: Any = _Following(ALL_PARALLEL_STYLES[style])
                ALL_PARALLEL_STYLES.register(plan[plane], following)
        for weight in {weight for weight, _ in first_planes} - in_use:
            plan.pop(weight, None)


def _share(module: Any, name: str, distributed: Any, tensor_parallel: Any) -> Share:
    is_packed = name in packings(module)
    tensor: Any = planes_in(module, name)[0] if is_packed else getattr(module, name)
    if not is_sharded(tensor):
        return Share(None, tensor_parallel, 1, (None, None, None))
    shape = getattr(module, name).shape
    kept = [held(tensor, dim, length, GATHERED) for dim, length in enumerate(shape)]
    indices = tuple(None if len(k) == length else k for k, length in zip(kept, shape, strict=True))
    batches = distributed.fsdp_size * (getattr(distributed, "dp_replicate_size", None) or 1)
    is_gathered = any(axis in GATHERED for axis in tensor.device_mesh.mesh_dim_names or ())
    return Share(tensor.device_mesh, tensor_parallel, batches if is_gathered else 1, indices)


def note_shares(model: Any) -> None:
    """For adapters, once the model is loaded. Its experts may be packed or not."""
    if (mesh := model._device_mesh) is None:
        return
    distributed, tensor_parallel = model.config.distributed_config, None
    if distributed.tp_size > 1:
        tensor_parallel = mesh["tp"] if mesh.ndim > 1 else mesh
    for module in filter(uses_interface, model.modules()):
        names = filter(module._parameters.__contains__, PROJECTIONS)
        vars(module)["_shares"] = {
            n: _share(module, n, distributed, tensor_parallel) for n in names
        }
