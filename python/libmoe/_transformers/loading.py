"""Loads a transformers model with its experts as they were shipped."""

import copy
import os
import warnings
from typing import Any

from .checkpoints.formats import METHODS
from .patching import Changes, take_experts

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def _pop_quantisation(config: Any) -> dict[str, Any]:
    """A model with several towers may have it in any of their configs, or in all."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    found = [vars(config).pop("quantization_config", None)]
    found += [_pop_quantisation(part) for part in parts if hasattr(part, "sub_configs")]
    first: Any = next(filter(None, found), {})
    return first if isinstance(first, dict) else dict(first.to_dict())


def _has_files(name: Any, options: dict[str, Any]) -> bool:
    """Whether the weights come from ordinary files of tensors, which can be surveyed."""
    from transformers import modeling_utils

    if options.get("state_dict") is not None or options.get("gguf_file") is not None:
        return False
    find = getattr(modeling_utils, "get_distributed_checkpoint_dir", None)
    return not (find and find(name, options.get("subfolder", ""), None, None))


def _load(loader: Any, name: Any, config: Any, options: dict[str, Any]) -> Any:
    from .checkpoints.quantizer import PackedConfig, Unquantised

    original = _pop_quantisation(config)
    method = original.get("quant_method")
    if original and str(getattr(method, "value", method)).lower() not in METHODS:
        raise NotImplementedError(f"{name}: libmoe takes MXFP4 and FP8 weights, got {original}")
    if _has_files(name, options):
        packing = PackedConfig(original, may_resize=bool(options.get("ignore_mismatched_sizes")))
        try:
            ours = {**options, "quantization_config": packing}
            return loader.from_pretrained(name, config=copy.deepcopy(config), **ours)
        except Unquantised:
            options = {**options, "force_download": False}
    elif original:
        raise NotImplementedError(f"{name}: quantised weights must come from a checkpoint's files")
    return loader.from_pretrained(name, config=config, **options)


def from_pretrained(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """transformers' `from_pretrained`, with the experts on libmoe and, if MXFP4 or FP8, packed.

    `model_class` is `AutoModelForCausalLM` by default. The options go to its `from_pretrained`.
    A checkpoint whose tensors do not fit the model is refused, naming the first such tensor.
    Experts that libmoe cannot run, or cannot keep packed, get a warning.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    config: Any = copy.deepcopy(options.pop("config", None)) or name
    if isinstance(config, (str, os.PathLike)):
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = AutoConfig.from_pretrained(config, **hub_options)
    for key in [*options]:  # transformers applies such overrides only to a config that it loads
        if key not in ("dtype", "torch_dtype") and hasattr(config, key):
            setattr(config, key, options.pop(key))
    loaded = _load(model_class or AutoModelForCausalLM, name, config, options)
    changes = take_experts(loaded[0] if options.get("output_loading_info") else loaded)
    if changes.left or not changes.changed:
        warnings.warn(str(Changes(left=changes.left)), stacklevel=2)
    return loaded
