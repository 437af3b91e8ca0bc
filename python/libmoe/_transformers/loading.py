"""Loads a transformers model with its experts as they were shipped."""

import copy
import json
import os
import warnings
from pathlib import Path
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


def _base_of_adapter(name: Any, where: dict[str, Any]) -> str | None:
    """The checkpoint that an adapter's folder names, unless the folder has a model of its own."""
    from transformers.utils.peft_utils import find_adapter_config_file

    file = name and find_adapter_config_file(os.fspath(name), **where)
    if not file or (os.path.isdir(name) and Path(file).with_name("config.json").exists()):
        return None
    return str(json.loads(Path(file).read_text("utf-8"))["base_model_name_or_path"])


def _load_adapted(
    name: Any, base: str, model_class: Any, where: dict[str, Any], options: dict[str, Any]
) -> Any:
    adapter_name = options.pop("adapter_name", "default")
    of_base = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    loaded = from_pretrained(base, model_class, **of_base)
    model = loaded[0] if options.get("output_loading_info") else loaded
    report = model.load_adapter(os.fspath(name), adapter_name, adapter_kwargs=where)
    if misfits := sorted(report.missing_keys | report.unexpected_keys):
        raise ValueError(f"{misfits[0]}: is in only one of {name} and its adapter_config.json")
    return loaded


def from_pretrained(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """transformers' `from_pretrained`, with the experts on libmoe and, if MXFP4 or FP8, packed.

    `model_class` is `AutoModelForCausalLM` by default. The options go to its `from_pretrained`.
    A PEFT adapter's folder gives its base model, with the adapter loaded.
    A checkpoint whose tensors do not fit the model is refused, naming the first such tensor.
    Experts that libmoe cannot run, or cannot keep packed, get a warning.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    if base := _base_of_adapter(name, where):
        return _load_adapted(name, base, model_class, where, options)
    config: Any = copy.deepcopy(options.pop("config", None)) or name
    if isinstance(config, (str, os.PathLike)):
        trust = options.get("trust_remote_code")
        config = AutoConfig.from_pretrained(config, trust_remote_code=trust, **where)
    for key in [*options]:  # transformers applies such overrides only to a config that it loads
        if key not in ("dtype", "torch_dtype") and hasattr(config, key):
            setattr(config, key, options.pop(key))
    loaded = _load(model_class or AutoModelForCausalLM, name, config, options)
    changes = take_experts(loaded[0] if options.get("output_loading_info") else loaded)
    if changes.left or not changes.changed:
        warnings.warn(str(Changes(left=changes.left)), stacklevel=2)
    return loaded
