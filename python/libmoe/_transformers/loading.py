"""Loads a transformers model with its experts as they were shipped."""

import copy
import os
from typing import Any

from .experts import NAME

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_SCALES = ("_blocks", "_scales", "_scale_inv")


def from_pretrained(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """transformers' `from_pretrained`, with the experts on libmoe and, if MXFP4 or FP8, packed.

    `model_class` is `AutoModelForCausalLM` by default. The options go to its `from_pretrained`.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    from .quantizer import PackedConfig

    config: Any = copy.deepcopy(options.pop("config", None)) or name
    if isinstance(config, (str, os.PathLike)):
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = AutoConfig.from_pretrained(config, **hub_options)
    for key in [*options]:  # transformers applies such overrides only to a config that it loads
        if key not in ("dtype", "torch_dtype") and hasattr(config, key):
            setattr(config, key, options.pop(key))
    if original := getattr(config, "quantization_config", None):
        method = original.get("quant_method")
        if method not in ("mxfp4", "fp8") or not original.get("weight_block_size", True):
            raise NotImplementedError(f"{name}: libmoe takes MXFP4 and FP8 blocks, got {original}")
        config.quantization_config = PackedConfig(original).to_dict()
    loader: Any = model_class or AutoModelForCausalLM
    model, report = loader.from_pretrained(
        name, config=config, experts_implementation=NAME, output_loading_info=True, **options
    )
    if missing := sorted(key for key in report["missing_keys"] if key.endswith(_SCALES)):
        raise ValueError(f"{name}: its quantization_config promises {missing[0]}, which it lacks")
    return model
