"""Loads a transformers model with its experts as they were shipped."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from .._arguments import check_choice
from .._formats.quantise import MULTIPLES
from .checkpoints.formats import check_config
from .patching import Changes, take_experts
from .placement import device_of_the_rest, place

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


def _request(name: Any, config: Any, format: str | None, options: dict[str, Any]) -> Any:
    from transformers.distributed.configuration_utils import DistributedConfig

    from .checkpoints.quantizer import Request

    check_config(name, original := _pop_quantisation(config))
    if (distributed := copy.deepcopy(options.get("distributed_config"))) is not None:
        is_dict = isinstance(distributed, dict)
        distributed = DistributedConfig.from_dict(distributed) if is_dict else distributed
    elif "tp_plan" in options or "tp_size" in options:
        distributed = DistributedConfig(
            tp_plan=options.get("tp_plan"), tp_size=options.get("tp_size")
        )
    return Request(original, bool(options.get("ignore_mismatched_sizes")), format, distributed)


def _with_request(request: Any, options: dict[str, Any]) -> dict[str, Any]:
    from .checkpoints.quantizer import PackedConfig

    others = {key: value for key, value in options.items() if key not in ("tp_plan", "tp_size")}
    others |= {"distributed_config": request.distributed} if request.distributed else {}
    return {**others, "quantization_config": PackedConfig(request)}


def _load_gguf(loader: Any, name: Any, config: Any, file: Any, request: Any, options: Any) -> Any:
    """transformers gets a state dict of names alone, and our quantizer reads every tensor."""
    request.weights, config.name_or_path = file.weights(), os.fspath(name)
    state = {key: weight.codes for weight in request.weights for key in weight.keys}
    options = {key: value for key, value in options.items() if key != "gguf_file"}
    if (options.get("dtype") or options.get("torch_dtype") or "auto") == "auto":
        options["dtype"] = config.dtype or "float32"
    if not hasattr(loader, "config_class"):
        loader = loader._model_mapping[type(config)]
    loaded = loader.from_pretrained(
        None, config=config, state_dict=state, **_with_request(request, options)
    )
    model = loaded[0] if options.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return loaded


def _load(loader: Any, name: Any, config: Any, request: Any, options: dict[str, Any]) -> Any:
    from .checkpoints.quantizer import Unquantised

    if _has_files(name, options):
        try:
            ours = _with_request(request, options)
            return loader.from_pretrained(name, config=copy.deepcopy(config), **ours)
        except Unquantised:
            options = {**options, "force_download": False}
    elif request.original or request.format:
        raise NotImplementedError(f"{name}: packed weights must come from a checkpoint's files")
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
        if any("modules_to_save" in key for key in misfits):
            raise ValueError(
                f"{misfits[0]}: transformers did not load this of modules_to_save; load the base "
                f"model, and then {name} with peft.PeftModel.from_pretrained"
            )
        raise ValueError(f"{misfits[0]}: is in only one of {name} and its adapter_config.json")
    return loaded


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    quantize: str | None = None,
    experts_device: str | torch.device | None = None,
    **options: Any,
) -> Any:
    """transformers' `from_pretrained`, with the experts on libmoe and, if quantised, packed.

    `model_class` is `AutoModelForCausalLM` by default. The options go to its `from_pretrained`.
    `quantize` is a format of `libmoe.quantize`, to which the experts are rounded as they load.
    `experts_device="cpu"` keeps the experts and their adapters there, and runs them there. The rest
    of the model goes to the one device in `device_map`, by default the current GPU if there is one.
    A PEFT adapter's folder gives its base model, with the adapter loaded.
    A checkpoint whose tensors do not fit the model is refused, naming the first such tensor.
    Experts that libmoe cannot run, or cannot keep packed, get a warning.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    if experts_device is not None:
        rest = device_of_the_rest(experts_device, options)
        loaded = from_pretrained(name, model_class, quantize=quantize, **options)
        place(loaded[0] if options.get("output_loading_info") else loaded, rest)
        return loaded
    if quantize is not None:
        check_choice("quantize", quantize, tuple(MULTIPLES))
        if options.get("quantization_config") is not None:
            raise ValueError("quantize: cannot be combined with a quantization_config")
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    if base := _base_of_adapter(name, where):
        return _load_adapted(name, base, model_class, where, {**options, "quantize": quantize})
    config, file = copy.deepcopy(options.pop("config", None)), None
    if options.get("gguf_file") is not None:
        from .checkpoints.gguf import open_gguf

        file, config = open_gguf(name, options["gguf_file"], config, where)
    if isinstance(config := config or name, (str, os.PathLike)):
        trust = options.get("trust_remote_code")
        config = AutoConfig.from_pretrained(config, trust_remote_code=trust, **where)
    for key in [*options]:  # transformers applies such overrides only to a config that it loads
        if key not in ("dtype", "torch_dtype", "distributed_config") and hasattr(config, key):
            setattr(config, key, options.pop(key))
    loader, request = model_class or AutoModelForCausalLM, _request(name, config, quantize, options)
    if file:
        loaded = _load_gguf(loader, name, config, file, request, options)
    else:
        loaded = _load(loader, name, config, request, options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if request.distributed is not None:
        from .checkpoints.sharding import note_shares

        note_shares(model)
    changes = take_experts(model)
    if changes.left or not changes.changed:
        warnings.warn(str(Changes(left=changes.left)), stacklevel=2)
    return loaded
