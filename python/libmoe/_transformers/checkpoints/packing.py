"""Builds a module's packed projections from stored weights, an expert at a time.

transformers' converter runs on the rows' numbers, which says where each row of a projection is
stored. Only the experts that this rank holds are then read, and only its slice of each.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._formats import Fp8, Quantised
from ..._formats.quantise import blank, finite
from ..interface import PROJECTIONS, unknown_flag, uses_interface
from ..packed import SHARED_BY_ROWS, Packing
from ..shares import GATHERED, held, is_sharded
from .nvfp4 import Nvfp4Blocks
from .stored import StoredQuantised, Window
from .survey import Group

# transformers' conversions that only stack matrices or move their rows.
_ON_ROWS = {"MergeModulelist", "Concatenate", "Interleave", "ErnieFuseAndSplitTextVisionExperts"}

Piece = tuple[Any, Window]  # part of a stored matrix, and what is wanted of that
_Slice = tuple[Tensor | None, slice | None]  # of a projection's rows and columns; None is all


def origins(group: Group, model: Any, shapes: Sequence[tuple[int, ...]]) -> dict[str, Tensor]:
    """By projection, [E, out]: each row's number among all the rows of weights of these shapes."""
    counts = [math.prod(shape[:-1]) for shape in shapes]
    numbers = torch.arange(sum(counts), device="cpu").split(counts)
    rows = {w: n.view(*s[:-1], 1) for w, n, s in zip(group.weights, numbers, shapes, strict=True)}
    return {name: t[..., 0] for name, t in group.convert(model, rows.__getitem__).items()}


def _for_each_row(tensor: Tensor, height: int, rows: int) -> Tensor:
    """From a row for each `height` of a matrix's rows."""
    return tensor if height == 1 else tensor[torch.arange(rows, device=tensor.device) // height]


def _slice_of(places: list[Tensor], inputs: int, makes_scales: bool) -> _Slice:
    """What this rank need read of each expert: under tensor parallelism, only what it keeps."""

    def is_sliced(dim: int) -> bool:
        cuts = [(len(held(p, dim)), len(held(p, dim, but=GATHERED)), p.shape[dim]) for p in places]
        if any(kept != used for kept, used, _ in cuts):  # by FSDP too, which heeds no blocks
            return False
        # A scale that every rank has must be made from every rank's values.
        return (all if makes_scales else any)(kept < whole for kept, _, whole in cuts)

    rows = held(places[0], 1) if is_sliced(1) else None
    if not is_sliced(2) or ((columns := held(places[0], 2, inputs)).diff() != 1).any():
        return rows, None
    return rows, slice(int(columns[0]), int(columns[-1]) + 1)


@dataclass
class Packed:
    group: Group
    """Its weights are [..., out, in], unless they are to be quantised and `is_flipped`."""
    is_flipped: bool
    format: str | None
    """To quantise them to. Otherwise they stay as they are stored."""
    height: int = 1
    """How many of the projection's rows share a row of scales."""

    def __post_init__(self) -> None:
        self.shapes = [weight.shape for weight in self.group.weights]
        if self._is_across():
            self.shapes = [(*stack, rows, columns) for *stack, columns, rows in self.shapes]
        heights = [shape[-2] for shape in self.shapes for _ in range(math.prod(shape[:-2]))]
        self.heights = torch.tensor(heights, device="cpu")  # of each matrix

    def _sources(self, rows: Tensor, columns: slice | None) -> tuple[list[Piece], Tensor]:
        """A piece for each run of these rows in a matrix, and the rows' numbers within those."""
        ends, each = self.heights.cumsum(0), math.prod(self.shapes[0][:-2])
        wanted, order = rows.unique(return_inverse=True)
        owners = torch.bucketize(wanted, ends, right=True)
        breaks = ((wanted.diff() > 1) | (owners.diff() > 0)).nonzero().flatten().add(1).tolist()
        pieces = []
        for first, stop in itertools.pairwise([0, *breaks, len(wanted)]):
            n = int(owners[first])
            start = int(wanted[first] - ends[n] + self.heights[n])
            matrix = self.group.weights[n // each].matrix(n % each)
            run = slice(start, start + stop - first)
            inputs = columns or slice(0, self.shapes[n // each][-1])
            pieces.append(matrix.around((inputs, run) if self._is_across() else (run, inputs)))
        return pieces, order

    def _is_across(self) -> bool:
        """Whether a stored matrix is [in, out]."""
        return bool(self.format) and self.is_flipped

    def _quantised(self, pieces: list[Piece], order: Tensor, device: Any) -> Quantised:
        first, window = pieces[0]
        inputs = window[not self.is_flipped]
        empty = blank(first.name, str(self.format), len(order), inputs.stop - inputs.start, device)
        if device == "meta":
            return empty
        parts = [finite(m.name, m.values(device, torch.float32)[window]) for m, window in pieces]
        return empty._quantised(torch.cat([p.T if self.is_flipped else p for p in parts])[order])

    def _joined(self, pieces: list[Piece], order: Tensor, device: Any, height: int) -> Quantised:
        """A share's columns never cut a block, so each piece has just those."""
        parts, fields = [matrix.read(device) for matrix, _ in pieces], {}
        for field in parts[0]._tensors():
            is_shared, tensors = field == SHARED_BY_ROWS.get(type(parts[0])), []
            for part, (matrix, (rows, _)) in zip(parts, pieces, strict=True):
                each = matrix.block[0] if is_shared else 1
                tensors.append(_for_each_row(getattr(part, field), each, matrix.shape[0])[rows])
            fields[field] = torch.cat(tensors)[order[:: height if is_shared else 1]]
        if isinstance(first := parts[0], Fp8):
            first = replace(first, block=(self.height, first.block[1]))
        return replace(first, **fields)  # type: ignore[no-any-return]

    def _expert(self, rows: Tensor, device: Any, share: _Slice = (None, None)) -> Quantised:
        (kept, columns), height = share, self.height
        if kept is not None and isinstance(self.group.weights[0], Nvfp4Blocks):
            height = height * len(kept) // len(rows)  # every rank has each half's tensor scale
        pieces, order = self._sources(rows if kept is None else rows[kept], columns)
        if self.format:
            return self._quantised(pieces, order, device)
        return self._joined(pieces, order, device, height)

    def outline(self, model: Any) -> dict[str, tuple[Packing, list[Tensor]]]:
        """By projection: how it is held, and its planes on the meta device."""
        results = {}
        for name, rows in origins(self.group, model, self.shapes).items():
            packing = Packing.of(first := self._expert(rows[0], "meta"))
            planes = [t.new_empty(len(rows), *t.shape) for t in packing.planes_of(first)]
            results[name] = packing, planes
        return results

    def _as_stored(
        self, packing: Packing, places: list[Tensor], device: Any
    ) -> list[Tensor] | None:
        """A stack that needs no change stays where it lies, which may be a mapped file."""
        first: Any = self.group.weights[0]
        if self.format or self.group.converter or any(map(is_sharded, places)):
            return None
        planes = [plane.contiguous() for plane in packing.planes_of(first.read(device))]
        return planes if [t.shape for t in planes] == [t.shape for t in places] else None

    def _gathered(
        self, packing: Packing, places: list[Tensor], rows: Tensor, inputs: int, device: Any
    ) -> list[Tensor]:
        cuts = [[held(place, dim) for dim in range(place.ndim)] for place in places]
        planes = [
            torch.empty([*map(len, cut)], dtype=place.dtype, device=device)
            for place, cut in zip(places, cuts, strict=True)
        ]
        share = _slice_of(places, inputs, self.format is not None)
        for index, expert in enumerate(cuts[0][0].tolist()):
            parts = packing.planes_of(self._expert(rows[expert], device, share))
            for plane, part, cut in zip(planes, parts, cuts, strict=True):
                for dim, kept in enumerate(cut[1:]):
                    if len(kept) < part.shape[dim]:  # it was read whole
                        part = part.index_select(dim, kept.to(device))
                plane[index] = part
        return planes

    def planes(self, model: Any, device: Any) -> dict[str, Tensor]:
        """This rank's share of each, by its parameter's name."""
        results: dict[str, Tensor] = {}
        for target, rows in origins(self.group, model, self.shapes).items():
            path, _, name = target.rpartition(".")
            packing = (module := model.get_submodule(path))._packing[name]
            inputs = vars(module)[name].shape[1 if module.is_transposed else 2]
            names = [target + suffix for suffix in packing.suffixes]
            places = [*map(model.get_parameter, names)]
            planes = self._as_stored(packing, places, device)
            planes = planes or self._gathered(packing, places, rows, inputs, device)
            results.update(zip(names, planes, strict=True))
        return results


def _height(weights: Sequence[Any], group: Group, module: Any, may_split: bool) -> int | None:
    """Where gate and up meet within a block, a lower one describes both."""
    is_joined = group.converter is not None and len(group.converter.source_patterns) > 1
    heights = [weight.block[0] for weight in weights]
    heights += [weight.shape[-2] for weight in weights if is_joined]
    is_mixed = "Interleave" in group.steps
    if isinstance(weights[0], Nvfp4Blocks):  # a tensor scale for each half at most
        is_pair = module.is_concatenated and group.target.endswith("gate_up_proj") and not is_mixed
        return heights[0] if (is_pair or not is_joined) and len({*heights}) == 1 else None
    spans = weights[0].block[0] >= weights[0].shape[-2]
    return 1 if is_mixed or (may_split and spans) else math.gcd(*heights)


def pack(group: Group, model: Any, format: str | None, may_split: bool) -> Packed | None:
    """None if these are not a module's experts, in one format that the kernels have or to be
    quantised to `format`. With `may_split`, ranks may each take some of an expert's rows."""
    path, _, name = group.target.rpartition(".")
    module, first = model.get_submodule(path), group.weights[0]
    if not uses_interface(module) or name not in PROJECTIONS or unknown_flag(module):
        return None
    converter, is_flipped = group.converter, module.is_transposed != group.is_flipped
    if group.steps == ["Transpose"]:
        if {(step := converter.operations[0]).dim0, step.dim1} != {1, 2}:
            return None
        is_in_place = step.check_dims and first.shape == getattr(module, name).shape
        converter, is_flipped = None, is_flipped == is_in_place
    elif group.steps and (module.is_transposed or not _ON_ROWS.issuperset(group.steps)):
        return None
    group = Group(group.target, converter, group.members, outputs=group.outputs)
    if format:
        return Packed(group, is_flipped, format)
    weights: list[Any] = [
        weight.for_kernels(is_flipped) if isinstance(weight, StoredQuantised) else None
        for weight in group.weights
    ]
    if not all(weights) or len({weight.layout() for weight in weights}) > 1:
        return None
    if (height := _height(weights, group, module, may_split)) is None:
        return None
    group.members = [(pattern, w) for (pattern, _), w in zip(group.members, weights, strict=True)]
    return Packed(group, is_flipped, None, height)
