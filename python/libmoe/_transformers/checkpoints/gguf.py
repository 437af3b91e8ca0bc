"""GGUF files, as the weights that an ordinary checkpoint of the same model would have."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from ..._formats.gguf import TYPES, Gguf
from .stored import Spans, Stored, StoredQuantised, refuse

# Those whose tensors llama.cpp only renames.
_ARCHITECTURES = ("qwen2moe", "qwen3moe")
_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NAMES_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{p}_exps": f"mlp.experts.*.{p}_proj" for p in ("gate", "up", "down")},
    **{f"ffn_{p}_shexp": f"mlp.shared_expert.{p}_proj" for p in ("gate", "up", "down")},
}
# Sizes that transformers does not take from the file: a tensor that has each as its outputs.
_SIZES = {
    "moe_intermediate_size": "blk.0.ffn_up_exps.weight",
    "shared_expert_intermediate_size": "blk.0.ffn_up_shexp.weight",
    "vocab_size": "token_embd.weight",
}
_PART = re.compile(r"-00001-of-(\d{5})\.gguf$")


@dataclass(frozen=True, eq=False)
class GgufBlocks(StoredQuantised):
    """Rows of bytes. The scales are among them."""

    type: str
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    def layout(self) -> tuple[Any, ...]:
        return type(self), self.type

    def _spans(self) -> Spans:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return {"codes": (1, Fraction(values, size)), "scales": (1, values)}

    def _with_shape(self, rows: int, columns: int) -> "GgufBlocks":
        return replace(self, inputs=columns)

    def read(self, device: Any) -> Gguf:
        return Gguf(self.codes.to(device), self.type)


def _weight(name: str, data: Tensor, tensor: Any) -> Stored:
    kind = tensor.tensor_type.name
    if kind in ("F32", "F16", "BF16"):
        data = data.view(torch.bfloat16) if kind == "BF16" else data
        is_row = name.endswith("shared_expert_gate.weight")  # which the file has as a vector
        return Stored(name, (name,), data.view(1, -1) if is_row else data)
    return GgufBlocks(name, (name,), data, data[..., :0], (1, 1), kind, int(tensor.shape[0]))


def _name_of(name: str) -> str:
    stem, _, ending = name.rpartition(".")
    if stem in _NAMES:
        return f"{_NAMES[stem]}.{ending}"
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and match[2] in _NAMES_IN_LAYERS:
        return f"model.layers.{match[1]}.{_NAMES_IN_LAYERS[match[2]]}.{ending}"
    raise refuse(name, "the model has no place for this tensor")


@dataclass
class GgufFile:
    tensors: dict[str, Any]

    def weights(self) -> list[Stored]:
        """Each is a view of the mapped file."""
        weights = []
        for key, tensor in self.tensors.items():
            name, data = _name_of(key), torch.from_numpy(tensor.data)
            if "*" not in name:
                weights.append(_weight(name, data, tensor))
                continue
            if (kind := tensor.tensor_type.name) not in (*TYPES, "F32", "F16", "BF16"):
                raise NotImplementedError(
                    f"{key}: libmoe cannot take experts in {kind}; it takes {', '.join(TYPES)}"
                )
            weights += [_weight(name.replace("*", str(i)), t, tensor) for i, t in enumerate(data)]
        return weights


def _field(reader: Any, key: str) -> Any:
    return reader.fields[key].contents() if key in reader.fields else None


def open_gguf(name: Any, file: Any, config: Any, where: Any) -> tuple[GgufFile | None, Any]:
    """The file, unless it is left to transformers, and its config, unless one is given."""

    def open_part(part: str) -> Any:
        path = part if os.path.isfile(part) else cached_file(name, part, **where)
        return gguf.GGUFReader(str(path), "c")

    first = open_part(file := os.fspath(file))
    architecture, is_given = _field(first, "general.architecture"), config is not None
    config = config if is_given else AutoConfig.from_pretrained(name, gguf_file=file, **where)
    if architecture not in _ARCHITECTURES:
        warnings.warn(
            f"{file}: transformers dequantises {architecture} to its full size; libmoe keeps "
            f"packed the experts of {' and '.join(_ARCHITECTURES)}",
            stacklevel=3,
        )
        return None, config
    count = (match := _PART.search(file)) and match[1]
    others = [_PART.sub(f"-{i:05}-of-{count}.gguf", file) for i in range(2, int(count or 1) + 1)]
    tensors = {t.name: t for part in (first, *map(open_part, others)) for t in part.tensors}
    if not is_given:
        if _field(first, key := f"{architecture}.rope.scaling.type") not in (None, "none"):
            raise NotImplementedError(f"{key}: transformers ignores it; pass the model's config=")
        for setting, key in _SIZES.items():
            if key in tensors:
                setattr(config, setting, int(tensors[key].shape[1]))
        config.tie_word_embeddings = "output.weight" not in tensors
    return GgufFile(tensors), config
