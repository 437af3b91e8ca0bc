"""Joins the survey and the packing to transformers' loader. Importing this registers it.

transformers loads every unquantised tensor as it always does. The tensors of quantised weights are
renamed out of its way, to a converter that reads them itself.
"""

import copy
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._torch_private import let_fsdp2_shard_integers
from ..interface import NAME, PROJECTIONS, is_experts
from ..packed import add_outlines, check_whole, packings, unpack
from ..shares import cut
from .formats import weights_in
from .packing import pack
from .saving import Layout, standard_form
from .sharding import follow_plans
from .stored import Stored, StoredQuantised
from .survey import NOT_NEEDED, Group, survey

_TAG = re.compile(r"<libmoe (\d+)>")


class Unquantised(Exception):
    """The checkpoint has passed its survey, and needs no quantizer."""


@dataclass
class Request:
    original: dict[str, Any]
    """The checkpoint's own quantization_config."""
    may_resize: bool
    format: str | None
    """To quantise the experts to."""
    distributed: Any
    """The DistributedConfig that transformers was given, whose plans may be changed."""
    weights: list[Stored] | None = None
    """In place of those in the checkpoint's files."""

    def __deepcopy__(self, memo: Any) -> None:
        """The model's config, which is a copy, has no use for it."""


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    """Carries a `Request` to the quantizer. It is saved as the standard config in `saved`."""

    def __init__(self, request: Request | None = None, quant_method: Any = NAME) -> None:
        self.request, self.quant_method = request, quant_method
        self.saved: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.saved) or {"quant_method": NAME}


class _Tagging(WeightRenaming):
    """Gives the tensors of each group a name that no pattern of transformers' matches."""

    def __init__(self, numbers: dict[str, int], others: Sequence[Any]) -> None:
        super().__init__(NAME, NAME)
        self.numbers = numbers
        self.others = [each for each in others if isinstance(each, WeightRenaming)]

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if source_key not in self.numbers:
            return source_key, None
        rename_source_key(source_key, self.others, [])  # some wait until they have seen a name
        return f"<libmoe {self.numbers[source_key]}>", NAME


class _Reading(WeightConverter):
    """`readers` has, by the first parameter that it makes, a function that reads each group."""

    def __init__(self, readers: dict[str, Callable[[], dict[str, Tensor]]]) -> None:
        super().__init__(NAME, NAME, [None])  # type: ignore[list-item]
        self.readers, self.targets = readers, [*readers]

    def __deepcopy__(self, memo: Any) -> "_Reading":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        tag = _TAG.search(source_key)
        return (self.targets[int(tag[1])], NAME) if tag else (source_key, None)

    def add_tensor(self, *_: Any, **__: Any) -> None:
        """transformers would cast it to its parameter's type."""

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        return self.readers.pop(layer_name)()


def _is_projection(model: Any, group: Group) -> bool:
    path, _, name = group.target.rpartition(".")
    return name in PROJECTIONS and is_experts(model.get_submodule(path))


@register_quantizer(NAME)
class PackedQuantizer(HfQuantizer):
    """Experts modules keep their class. Quantised weights outside them are dequantised.

    It is given as an argument, so transformers takes the checkpoint for an unquantised one. It then
    reads a tensor only when that is due, and casts it as it would with no quantizer.
    """

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Called again once "auto" has become a map."""
        self.device_map = device_map or {"": "cpu"}

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        super().preprocess_model(model, dtype, **kwargs)
        self.pending: Any = model, dtype, kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        if self.pending is None:
            return weight_conversions
        (model, dtype, files), self.pending = self.pending, None
        config: Any = self.quantization_config
        request, config.request = config.request, None
        weights = request.weights or weights_in(
            {name: t for file in files for name, t in load_state_dict(file).items()},
            request.original,
        )
        readers: dict[str, Any] = {}
        numbers: dict[str, int] = {}  # by a tensor's name, its reader's place
        full = []
        self.layouts: list[Layout] = []
        for group in (groups := survey(model, weights, weight_conversions, request.may_resize)):
            is_quantised = any(isinstance(weight, StoredQuantised) for weight in group.weights)
            reader = self._packer(model, group, request)
            if not reader and _is_projection(model, group) and (is_quantised or request.format):
                full.append(group.target)
            if not reader and (is_quantised or request.weights):
                reader = group.target, functools.partial(self._dequantise, model, dtype, group)
            if reader:
                numbers |= {key: len(readers) for weight in group.weights for key in weight.keys}
                readers[reader[0]] = reader[1]
        if request.format and not self.layouts:
            raise NotImplementedError(
                f"quantize: {type(model).__name__} has no experts that libmoe can keep packed"
            )
        if not readers:
            raise Unquantised
        if full:
            warnings.warn(
                f"libmoe holds {full[0]} and {len(full) - 1} more at full size, as its kernels "
                "cannot take them as they are stored",
                stacklevel=1,
            )
        spare = {w.name for w in weights} - {w.name for group in groups for w in group.weights}
        numbers |= dict.fromkeys(filter(NOT_NEEDED.search, spare), 0)  # or transformers lists each
        let_fsdp2_shard_integers()
        if request.distributed is not None:
            follow_plans(model, request.distributed)
        return [_Tagging(numbers, weight_conversions), _Reading(readers), *weight_conversions]

    def _packer(self, model: Any, group: Group, request: Request) -> tuple[str, Any] | None:
        """Gives the modules their planes. Returns the first one's name, and what reads them."""
        may_split = (getattr(request.distributed, "tp_size", None) or 1) > 1
        if (packed := pack(group, model, request.format, may_split)) is None:
            return None
        names = []
        for target, (packing, planes) in packed.outline(model).items():
            path, _, name = target.rpartition(".")
            module = model.get_submodule(path)
            vars(module)[name] = module._parameters.pop(name).detach()  # for initialisers to find
            vars(module).setdefault("_packing", {})[name] = packing
            for suffix, plane in zip(packing.suffixes, planes, strict=True):
                setattr(module, name + suffix, nn.Parameter(plane, False))
                names.append(target + suffix)
        self.layouts.append(Layout.of(packed, group))
        return names[0], lambda: packed.planes(model, get_device(self.device_map, names[0], True))

    def _dequantise(self, model: Any, dtype: torch.dtype, group: Group) -> dict[str, Tensor]:
        kept, find = model._get_dtype_plan(dtype), model.get_parameter_or_buffer
        is_kept = any(re.search(glob.replace("*", ".*"), group.target) for glob in kept)
        dtype = torch.float32 if is_kept else find(group.target).dtype
        device = get_device(self.device_map, group.target, True)
        results = group.convert(model, lambda weight: weight.values(device, dtype))
        return {name: cut(tensor, find(name)).contiguous() for name, tensor in results.items()}

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        ours = _Tagging, _Reading
        self.conversions = [c for c in model._weight_conversions or () if not isinstance(c, ours)]
        model._weight_conversions = self.conversions
        modules = [*filter(packings, model.modules())]
        for module in modules:
            add_outlines(module)
        return super().postprocess_model(model, **kwargs) if modules else self.dequantize(model)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What `model.dequantize()` does: it leaves an ordinary model."""
        packed = [(module, name) for module in model.modules() for name in packings(module)]
        for module, _ in packed:
            check_whole(module, "dequantize")
        is_trained = not hasattr(model, "peft_config")
        for module, name in packed:
            unpack(module, name, dtype)
            getattr(module, name).requires_grad_(is_trained)
        for module in model.modules():
            settings = vars(module.config) if hasattr(type(module), "dequantize") else {}
            settings.pop("quantization_config", None)
            settings.pop("_is_quantized", None)
        del model.hf_quantizer, model.quantization_method
        model.is_quantized, model._weight_conversions = False, self.conversions
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """What `save_pretrained` asks for, before it writes the config."""
        if not any(map(packings, model.modules())):  # merging has dequantised every projection
            self.dequantize(model)
        elif not getattr(model, "_hf_peft_config_loaded", False):  # or it saves only adapters
            model._weight_conversions = self.conversions
            state, model.config.quantization_config.saved = standard_form(model, self.layouts)
            model._weight_conversions = []  # the names are a checkpoint's already
            return state, {}
        return None, {}

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
