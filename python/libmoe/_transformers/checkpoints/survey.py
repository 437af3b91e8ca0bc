"""Matches a checkpoint's weights with a model's parameters, before any is read.

transformers' own renamings and converters say where each weight goes. Here they run on shapes
alone. Whatever is missing, left over or of the wrong type or shape is refused by its name.
"""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..interface import PROJECTIONS
from .stored import Stored, StoredQuantised, describe, is_wide, refuse

# Activations and the attention's cache are never quantised here, so their scales are not needed.
NOT_NEEDED = re.compile(
    r"[._]((activation|input|input_global|q|k|v|kv|prob)_scale|input_zero_point|qscale_act)$"
)
_LAST_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclass
class Group:
    """The weights that one converter makes into parameters, or one weight that is a parameter."""

    target: str
    converter: Any
    members: list[tuple[str, Stored]] = field(default_factory=list)
    """Each with the converter's pattern that it matched."""
    is_flipped: bool = False
    """Whether its matrices are stored the other way round from an unquantised checkpoint's."""
    outputs: tuple[str, ...] = ()

    @property
    def weights(self) -> list[Stored]:
        return [weight for _, weight in self.members]

    @property
    def steps(self) -> list[str]:
        return [type(step).__name__ for step in getattr(self.converter, "operations", ())]

    def convert(self, model: Any, read: Callable[[Any], Tensor]) -> dict[str, Tensor]:
        """The parameters, by name, from `read` of each weight."""
        tensors = [read(w).mT if self.is_flipped else read(w) for w in self.weights]
        if self.converter is None:
            return {self.target: tensors[0]}
        converter = copy.deepcopy(self.converter)
        for (pattern, weight), tensor in zip(self.members, tensors, strict=True):
            converter.add_tensor(self.target, weight.name, pattern, tensor)
        del tensors
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def _check_type(weight: Stored, parameter: Tensor) -> None:
    if isinstance(weight, StoredQuantised):
        is_right = parameter.is_floating_point()
    elif parameter.is_floating_point():
        is_right = is_wide(weight.codes)
        if not is_right and weight.codes.element_size() == 1:
            why = f"is {describe(weight.codes)}, so it needs scales, which it lacks"
            raise refuse(weight.name, why)
    else:
        is_right = not weight.codes.is_floating_point() or weight.codes.element_size() >= 4
    if not is_right:
        raise refuse(weight.name, f"expected {describe(parameter)}, got {describe(weight.codes)}")


def _check_numbering(group: Group, count: int) -> None:
    """A converter stacks whichever experts it finds, so one absent would shift all the later."""
    stacks: dict[str, list[str]] = {}
    for pattern, weight in group.members:
        stacks.setdefault(pattern, []).append(weight.name)
    for pattern, names in stacks.items():
        expected = names[:1]
        if "*" in pattern:
            forms = Counter((m[1], m[3]) for m in map(_LAST_NUMBER.fullmatch, names) if m)
            head, tail = forms.most_common(1)[0][0] if forms else ("", "")
            expected = [f"{head}{number}{tail}" for number in range(count)]
        if absent := sorted({*expected} - {*names}, key=dot_natural_key):
            raise refuse(absent[0], f"is one of {count} experts, which the checkpoint lacks")
        if extra := sorted({*names} - {*expected}, key=dot_natural_key):
            raise refuse(extra[0], "the model has no place for this tensor")


def _odd_one(group: Group) -> Stored:
    shapes = Counter(weight.shape for weight in group.weights)
    return min(group.weights, key=lambda weight: shapes[weight.shape])


def _check_shapes(group: Group, model: Any, parameters: dict[str, Tensor]) -> None:
    def misfit(why: str) -> ValueError:
        odd = _odd_one(group)
        others = [w.name for w in group.weights if w is not odd] if len(group.members) < 4 else []
        beside = "".join(f", with {name}," for name in others)
        absent = {*_patterns(group)} - {pattern for pattern, _ in group.members}
        hint = "".join(f"; the checkpoint has no {pattern}" for pattern in sorted(absent))
        return refuse(odd.name, f"its shape {list(odd.shape)}{beside} {why}{hint}")

    try:
        outputs = group.convert(model, lambda weight: torch.empty(weight.shape, device="meta"))
    except (RuntimeError, ValueError, LookupError) as error:
        raise misfit(f"does not fit {group.target}: {error}") from None
    group.outputs = tuple(outputs)
    for name, output in outputs.items():
        if name in parameters and output.shape != parameters[name].shape:
            raise misfit(f"does not make {name}, {list(parameters[name].shape)}")
    is_experts = len(outputs) == 1 and group.target.endswith(PROJECTIONS)
    if is_experts and len({weight.shape for weight in group.weights}) > 1:
        raise misfit(f"is not that of the rest of {group.target}")


def _gather(
    model: Any, weights: Iterable[Stored], transforms: Sequence[Any], parameters: dict[str, Tensor]
) -> tuple[list[Group], dict[str, Stored]]:
    """The groups, and the weights that have no place, by the names that they would have."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, Group] = {}
    unplaced = {}
    for weight in sorted(weights, key=lambda weight: dot_natural_key(weight.name)):
        where = model.base_model_prefix, parameters
        target, pattern = rename_source_key(weight.name, renamings, converters, *where)
        if target not in parameters and weight.name in parameters:
            target, pattern = weight.name, None
        if target not in parameters:
            unplaced[target] = weight
            continue
        group = groups.setdefault(target, Group(target, by_pattern.get(pattern or "")))
        if group.members and (pattern is None or pattern not in _patterns(group)):
            raise refuse(weight.name, f"{group.weights[0].name} is also stored for {target}")
        group.members.append((pattern or "", weight))
    return [*groups.values()], unplaced


def _patterns(group: Group) -> Sequence[str]:
    return group.converter.source_patterns if group.converter else ()


def _is_stray(model: Any, name: str) -> bool:
    """Whether it lies in one of the model's layers, which would then compute something else.

    A whole layer, tower or head that this model does not have is no such thing.
    """
    prefix = model.base_model_prefix
    is_based = name.partition(".")[0] in model._modules
    path = name if is_based else f"{prefix}.{name}" if prefix in model._modules else name
    owner, is_in_layer = model, False
    for step in path.removeprefix(f"{prefix}." * (prefix not in model._modules)).split(".")[:-1]:
        if owner._modules.get(step) is None:
            break
        is_in_layer |= isinstance(owner, nn.ModuleList)
        owner = owner._modules[step]
    else:
        is_in_layer |= bool(owner._parameters)
    return is_in_layer


def _is_new_head(model: Any, name: str) -> bool:
    """A model of another class than the one that was saved may add a head, to be trained."""
    owner = model.get_submodule(name.rpartition(".")[0])
    return (
        type(model).__name__ not in (model.config.architectures or ())
        and owner is not model.get_output_embeddings()
        and owner not in {*model.base_model.modules()}
    )


def _check_cover(model: Any, missing: set[str], unplaced: dict[str, Stored]) -> None:
    ties = model.all_tied_weights_keys
    found = {ties.get(name, name) for name in {*ties, *ties.values()} - missing}
    report = SimpleNamespace(
        missing_keys={name for name in missing if ties.get(name, name) not in found},
        unexpected_keys={name for name in unplaced if not NOT_NEEDED.search(name)},
    )
    model._adjust_missing_and_unexpected_keys(report)  # drops those that its class expects
    absent = sorted(name for name in report.missing_keys if not _is_new_head(model, name))
    strays = sorted(unplaced[n].keys[0] for n in report.unexpected_keys if _is_stray(model, n))
    if absent:
        hint = f"; the model has no place for its {strays[0]}" if strays else ""
        more = f" and {len(absent) - 1} more" if absent[1:] else ""
        raise refuse(absent[0], f"the model needs this{more}, which the checkpoint lacks{hint}")
    if strays:
        raise refuse(strays[0], "the model has no place for this tensor")


def survey(
    model: Any, weights: Iterable[Stored], transforms: Sequence[Any], may_resize: bool
) -> list[Group]:
    """With `may_resize`, transformers starts an unquantised weight of another shape afresh."""
    parameters = model.state_dict()
    groups, unplaced = _gather(model, weights, transforms, parameters)
    for group in groups:
        parameter, first = parameters[group.target], group.weights[0]
        for weight in group.weights:
            _check_type(weight, parameter)
        if group.converter is not None:
            stacks = len(group.converter.target_patterns)
            _check_numbering(group, len(parameter) * stacks if parameter.ndim else 0)
        owner = model.get_submodule(group.target.rpartition(".")[0])
        if first.is_packed_along_inputs:
            group.converter = None if group.steps == ["Transpose"] else group.converter
            group.is_flipped = getattr(owner, "is_transposed", False)
        try:
            _check_shapes(group, model, parameters)
        except ValueError:
            if not may_resize or any(isinstance(w, StoredQuantised) for w in group.weights):
                raise
            group.outputs = group.outputs or (group.target,)
    _check_cover(model, {*parameters} - {name for g in groups for name in g.outputs}, unplaced)
    return groups
