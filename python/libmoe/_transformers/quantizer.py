"""Has transformers load MXFP4 and FP8 experts as they are. Importing this registers it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from .experts import NAME
from .packed import PROJECTIONS, Outline


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    """`original` is the checkpoint's own quantization_config."""

    def __init__(self, original: dict[str, Any], quant_method: Any = NAME) -> None:
        self.original, self.quant_method = original, quant_method


class _Dequantize(Fp8Dequantize):
    """transformers' own infers the block from the shapes, and so cannot take partial ones."""

    def __init__(self, block: Sequence[int]) -> None:
        self.block = block

    def _dequantize_one(
        self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None
    ) -> Tensor:
        for dimension, length in enumerate(self.block):
            scales = scales.float().repeat_interleave(length, dimension)
        rows, columns = quantized.shape
        return (quantized.float() * scales[:rows, :columns]).to(output_dtype or torch.bfloat16)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _placeholder(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return _frozen(torch.empty(shape, dtype=dtype, device="meta"))


@register_quantizer(NAME)
class PackedQuantizer(HfQuantizer):
    """Experts modules keep their class. FP8 weights outside them are widened as they load."""

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        original = quantization_config.original
        self.is_fp8 = original["quant_method"] == "fp8"
        self.block = original.get("weight_block_size", (128, 128))
        self.unconverted = original.get("modules_to_not_convert")
        self.outlines: dict[tuple[str, str], Tensor] = {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for path, module in model.named_modules():
            if hasattr(module, "is_concatenated") and should_convert_module(path, self.unconverted):
                module._is_hf_initialized = True  # its initialiser would look for plain weights
                for name in filter(module._parameters.__contains__, PROJECTIONS):
                    self.outlines[path, name] = getattr(module, name)
                    (self._expect_fp8 if self.is_fp8 else self._expect_mxfp4)(module, name)

    def _expect_mxfp4(self, module: Any, name: str) -> None:
        weight = module._parameters.pop(name)
        experts, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
        groups = (experts, outputs, inputs // 32)
        setattr(module, f"{name}_blocks", _placeholder(*groups, 16, dtype=torch.uint8))
        setattr(module, f"{name}_scales", _placeholder(*groups, dtype=torch.uint8))

    def _expect_fp8(self, module: Any, name: str) -> None:
        if module.is_transposed:
            raise NotImplementedError(f"{type(module).__name__}: FP8 weights stored [E, in, out]")
        experts, *shape = getattr(module, name).shape
        blocks = [-(-length // block) for length, block in zip(shape, self.block, strict=True)]
        module.block_size = self.block
        setattr(module, name, _placeholder(experts, *shape, dtype=torch.float8_e4m3fn))
        setattr(module, f"{name}_scale_inv", _placeholder(experts, *blocks, dtype=torch.float32))

    def get_weight_conversions(self) -> list[Any]:
        sources = ["weight$", "weight_scale_inv", "activation_scale"]
        return (
            [WeightConverter(sources, "weight", [_Dequantize(self.block)])] if self.is_fp8 else []
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for (path, name), outline in self.outlines.items():
            module = model.get_submodule(path)
            scales = getattr(module, f"{name}_scale_inv" if self.is_fp8 else f"{name}_scales")
            scales.requires_grad_(False)
            if scales.is_meta:  # offloaded: accelerate knows the parameters as they are
                continue
            if self.is_fp8 and getattr(module, name).dtype == torch.float8_e4m3fn:
                # As integers, which casting the model leaves alone.
                codes = module._parameters.pop(name).detach().view(torch.uint8)
                setattr(module, f"{name}_codes", _frozen(codes))
                delattr(module, f"{name}_scale_inv")
                setattr(module, f"{name}_scale_bits", _frozen(scales.float().view(torch.int32)))
            elif self.is_fp8:
                raise NotImplementedError(
                    f"{path}.{name}: expected float8_e4m3fn in the checkpoint"
                )
            empty = torch.empty(*outline.shape, 0, dtype=outline.dtype, device=scales.device)
            setattr(module, name, Outline(empty, requires_grad=False))

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
