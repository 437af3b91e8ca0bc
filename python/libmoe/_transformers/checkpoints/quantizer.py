"""Joins the survey and the packing to transformers' loader. Importing this registers it.

transformers loads every unquantised tensor as it always does. The tensors of quantised weights are
renamed out of its way, to a converter that reads them itself.
"""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..interface import NAME, PROJECTIONS, is_experts
from ..packed import Packing, add_outlines, packings, unpack
from .formats import weights_in
from .packing import Packed, pack
from .stored import StoredQuantised
from .survey import Group, survey

_TAG = re.compile(r"<libmoe (\d+)>")


class Unquantised(Exception):
    """The checkpoint has passed its survey, and needs no quantizer."""


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    """`original` is the checkpoint's own quantization_config."""

    def __init__(
        self, original: dict[str, Any], quant_method: Any = NAME, may_resize: bool = False
    ) -> None:
        self.original, self.quant_method, self.may_resize = original, quant_method, may_resize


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
        tensors = {name: t for file in files for name, t in load_state_dict(file).items()}
        weights = weights_in(tensors, config.original)
        groups = survey(model, weights, weight_conversions, config.may_resize)
        groups = [g for g in groups if any(isinstance(w, StoredQuantised) for w in g.weights)]
        if not groups:
            raise Unquantised
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("distributed_config: quantised weights cannot be sharded")
        readers = dict(self._reader(model, dtype, group) for group in groups)
        stacks = (name.rpartition(".") for name in readers if name.endswith(PROJECTIONS))
        if full := [
            "".join(parts) for parts in stacks if is_experts(model.get_submodule(parts[0]))
        ]:
            warnings.warn(
                f"libmoe holds {full[0]} and {len(full) - 1} more at full size, as its kernels "
                "cannot take them as they are stored",
                stacklevel=1,
            )
        numbers = {k: i for i, group in enumerate(groups) for w in group.weights for k in w.keys}
        return [_Tagging(numbers, weight_conversions), _Reading(readers), *weight_conversions]

    def _reader(self, model: Any, dtype: Any, group: Group) -> tuple[str, Callable[[], Any]]:
        if (packed := pack(group, model)) is None:
            kept = model._get_dtype_plan(dtype)
            is_kept = any(re.search(glob.replace("*", ".*"), group.target) for glob in kept)
            dtype = torch.float32 if is_kept else model.get_parameter_or_buffer(group.target).dtype
            return group.target, functools.partial(self._dequantise, model, dtype, group)
        planes = packed.planes(model, "meta")
        for target in group.outputs:
            self._make_room(model, target, packed, planes)
        first = next(iter(planes))
        return first, lambda: packed.planes(model, get_device(self.device_map, first, True))

    def _dequantise(self, model: Any, dtype: torch.dtype, group: Group) -> dict[str, Tensor]:
        device = get_device(self.device_map, group.target, True)
        results = group.convert(model, lambda weight: weight.values(device, dtype))
        return {name: tensor.contiguous() for name, tensor in results.items()}

    def _make_room(self, model: Any, target: str, packed: Packed, planes: Any) -> None:
        path, _, name = target.rpartition(".")
        module = model.get_submodule(path)
        vars(module)[name] = module._parameters.pop(name).detach()  # for initialisers to find
        vars(module).setdefault("_packing", {})[name] = Packing(packed.kind, packed.block)
        for suffix in packed.kind.PLANES:
            setattr(module, name + suffix, nn.Parameter(planes[target + suffix], False))

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        modules = [*filter(packings, model.modules())]
        for module in modules:
            add_outlines(module)
        self.packings = [*map(packings, modules)]  # which empty as projections are dequantised
        return super().postprocess_model(model, **kwargs) if modules else self.dequantize(model)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What `model.dequantize()` does: it leaves an ordinary model."""
        packed = [(module, name) for module in model.modules() for name in packings(module)]
        if not all(hasattr(module, name) for module, name in packed):
            raise NotImplementedError("dequantize: some of the experts are offloaded")
        is_trained = not hasattr(model, "peft_config")
        for module, name in packed:
            unpack(module, name, dtype)
            getattr(module, name).requires_grad_(is_trained)
        for module in model.modules():
            settings = vars(module.config) if hasattr(type(module), "dequantize") else {}
            settings.pop("quantization_config", None)
            settings.pop("_is_quantized", None)
        del model.hf_quantizer, model.quantization_method
        model.is_quantized = False
        return model

    def is_serializable(self) -> bool:
        """Once merging has dequantised every projection."""
        return not any(self.packings)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        if self.is_serializable():  # so that the saved config promises no codes
            self.dequantize(model)
        return None, {}

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
