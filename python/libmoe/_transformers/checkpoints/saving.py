"""Takes packed projections apart again, into the matrices of the checkpoint that they came from."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..._formats import Fp8, Gguf, Quantised
from ..packed import SHARED_BY_ROWS, check_whole, packings, planes_in
from .packing import Packed, origins
from .standard import Matrix, in_standard_format
from .stored import Stored
from .survey import Group

_NOTHING = torch.empty(0)


@dataclass
class Layout:
    """How some projections were stored."""

    group: Group
    """With names for its weights, and no tensors."""
    shapes: list[tuple[int, ...]]
    """As [..., out, in]."""
    is_flipped: bool
    """Whether an unquantised checkpoint has [..., in, out]."""

    @staticmethod
    def of(packed: Packed, surveyed: Group) -> "Layout":
        members = [(pattern, Stored(w.name, (), _NOTHING)) for pattern, w in packed.group.members]
        group = replace(packed.group, members=members)
        return Layout(group, packed.shapes, packed.is_flipped != surveyed.is_flipped)


def _rows_of(module: Any, name: str, places: Tensor) -> Quantised:
    """The matrix, or the stack, whose rows are at these places among a projection's E x out."""
    packing, planes = packings(module)[name], planes_in(module, name)
    whole, outputs = packing.weight(planes), planes[0].shape[1]
    experts, rows = places // outputs, places % outputs
    height, parts = 1, []
    for field, plane in zip(packing.types, planes, strict=True):
        if field != SHARED_BY_ROWS.get(packing.kind):
            parts.append(plane[experts, rows].cpu())
        elif not isinstance(whole, Fp8):
            parts.append(plane[experts[..., 0], rows[..., 0] * plane.shape[1] // outputs, 0].cpu())
        else:
            if (rows.diff() == 1).all():
                height = math.gcd(whole.block[0], rows.shape[-1], *rows[..., 0].flatten().tolist())
            parts.append(plane[experts[..., ::height], rows[..., ::height] // whole.block[0]].cpu())
    part: Quantised = packing.weight(parts)
    return replace(part, block=(height, part.block[1])) if isinstance(part, Fp8) else part


def _matrices(model: Any, layout: Layout) -> list[Matrix]:
    sources = origins(layout.group, model, layout.shapes)
    owners = [(model.get_submodule(t.rpartition(".")[0]), t.rpartition(".")[2]) for t in sources]
    still_packed = [name in packings(module) for module, name in owners]
    if not any(still_packed):
        return []
    if not all(still_packed):
        raise NotImplementedError(f"save_pretrained: only some of {[*sources]} are still packed")
    starts = torch.tensor([0, *(rows.numel() for rows in sources.values())]).cumsum(0)
    places = torch.cat([rows.flatten() for rows in sources.values()]).argsort()
    results, counts = [], [math.prod(shape[:-1]) for shape in layout.shapes]
    for weight, shape, own in zip(
        layout.group.weights, layout.shapes, places.split(counts), strict=True
    ):
        owner = int(torch.bucketize(own[0], starts, right=True)) - 1
        part = _rows_of(*owners[owner], (own - starts[owner]).view(shape[:-1]))
        results.append(Matrix(weight.name, shape, part, layout.is_flipped))
    return results


def standard_form(model: Any, layouts: list[Layout]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, by their names in the checkpoint, and its quantization_config."""
    state = model.state_dict()
    for path, module in model.named_modules():
        check_whole(module, "save_pretrained")
        for name, packing in packings(module).items():
            if packing.kind is Gguf:
                raise NotImplementedError(
                    "save_pretrained: libmoe writes no GGUF; save adapters, or call dequantize()"
                )
            if path.endswith(".base_layer"):
                raise ValueError("save_pretrained: merge the adapters first, or save the PeftModel")
            for suffix in "", *packing.suffixes:
                del state[f"{path}.{name}{suffix}"]
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))
    matrices = [matrix for layout in layouts for matrix in _matrices(model, layout)]
    tensors, config = in_standard_format(model, matrices)
    return state | tensors, config
