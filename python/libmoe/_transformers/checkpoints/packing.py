"""Builds a module's packed projections from quantised weights, without dequantising them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..interface import PROJECTIONS, unknown_flag, uses_interface
from .stored import Block, StoredQuantised
from .survey import Group

# transformers' conversions that only stack matrices or move their rows.
_ON_ROWS = {"MergeModulelist", "Concatenate", "Interleave", "ErnieFuseAndSplitTextVisionExperts"}


@dataclass
class Packed:
    group: Group
    kind: type[StoredQuantised]
    block: Block

    def planes(self, model: Any, device: Any) -> dict[str, Tensor]:
        """By their parameters' names. On the meta device it reads nothing."""
        moved = {
            weight: replace(weight, codes=weight.codes.to(device), scales=weight.scales.to(device))
            for weight in self.group.weights
            if isinstance(weight, StoredQuantised)
        }
        planes = {weight: twin.planes() for weight, twin in moved.items()}
        results = {}
        for i, suffix in enumerate(self.kind.PLANES):
            step = self.block[0] if suffix == self.kind.PLANES[-1] else 1
            for name, plane in self.group.convert(model, lambda w, i=i: planes[w][i]).items():  # type: ignore[misc]
                results[name + suffix] = plane[:, ::step].contiguous()
        return results


def pack(group: Group, model: Any) -> Packed | None:
    """None if these are not a module's experts in one format that the kernels have."""
    path, _, name = group.target.rpartition(".")
    module, first = model.get_submodule(path), group.weights[0]
    if not uses_interface(module) or name not in PROJECTIONS or unknown_flag(module):
        return None
    if not isinstance(first, StoredQuantised) or any(
        type(w) is not type(first) for w in group.weights
    ):
        return None
    converter, operations = group.converter, [*getattr(group.converter, "operations", ())]
    steps = [type(operation).__name__ for operation in operations]
    is_flipped = module.is_transposed != group.is_flipped
    if steps == ["Transpose"] and {operations[0].dim0, operations[0].dim1} == {1, 2}:
        is_in_place = operations[0].check_dims and first.shape == getattr(module, name).shape
        converter, is_flipped = None, is_flipped == is_in_place
    elif steps and (module.is_transposed or not _ON_ROWS.issuperset(steps)):
        return None
    weights = [weight.for_kernels(is_flipped) for weight in group.weights]  # type: ignore[attr-defined]
    if not all(weights) or len({weight.block[1] for weight in weights}) > 1:
        return None
    # Where gate and up meet within a block, a lower one describes both.
    is_joined = converter is not None and len(converter.source_patterns) > 1
    heights = [weight.block[0] for weight in weights]
    heights += [weight.shape[-2] for weight in weights if is_joined]
    block = (1 if "Interleave" in steps else math.gcd(*heights), weights[0].block[1])
    members = [(pattern, w) for (pattern, _), w in zip(group.members, weights, strict=True)]
    return Packed(Group(group.target, converter, members), type(first), block)
