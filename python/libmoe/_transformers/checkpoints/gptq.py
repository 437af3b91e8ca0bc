"""GPTQ's and AWQ's weights: `qweight`, `qzeros` and `scales`, each with a column for an output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._formats.scaled import from_nibbles
from .integers import IntegerGroups, check_bits, group_of, ordered, unpacked
from .stored import Config, Spans, StoredQuantised, Tensors, describe, method_of, needed, refuse


def _parts(name: str, tensors: Tensors) -> tuple[tuple[str, ...], Tensor, Tensor, Tensor, int]:
    """The keys, the three tensors, and the bits of a code."""
    stem = name.removesuffix("qweight")
    keys = name, f"{stem}scales", f"{stem}qzeros"
    codes, scales, zeros = (needed(key, name, tensors) for key in keys)
    for key in keys:
        is_words = key == keys[1] or tensors[key].dtype == torch.int32
        if tensors[key].ndim != 2 or not tensors[key].numel() or not is_words:
            kind = "floats" if key == keys[1] else "int32"
            raise refuse(key, f"expected a matrix of {kind}, got {describe(tensors[key])}")
    if len(zeros) != len(scales) or 32 * zeros.shape[1] % scales.shape[1]:
        raise refuse(keys[2], f"its {describe(zeros)} do not fit {keys[1]}, {describe(scales)}")
    return keys, codes, scales, zeros, check_bits(name, 32 * zeros.shape[1] / scales.shape[1])


def _misfit(keys: tuple[str, ...], codes: Tensor, scales: Tensor) -> ValueError:
    return refuse(keys[1], f"its {describe(scales)} do not fit {keys[0]}, {describe(codes)}")


@dataclass(frozen=True, eq=False)
class GptqWords(IntegerGroups):
    """A word has the codes of consecutive inputs, or the zero points of consecutive outputs."""

    is_one_less: bool
    """The first version of the format takes one from each zero point."""

    is_turned = True

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        if not name.endswith(".qweight") or method_of(config) != "gptq":
            return None
        version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if version not in ("gptq", "gptq_v2"):
            raise NotImplementedError(f"{name}: libmoe cannot take GPTQ's {version} format")
        keys, codes, scales, zeros, bits = _parts(name, tensors)
        if codes.shape[1] != scales.shape[1]:
            raise _misfit(keys, codes, scales)
        stem, size = name.removesuffix("qweight"), (codes.shape[1], len(codes) * 32 // bits)
        group = group_of(keys[1], scales, len(scales), size[1], config)
        if config.get("desc_act") and not config.get("static_groups") and group < size[1]:
            needed(f"{stem}g_idx", name, tensors)
        keys += ordered(f"{stem}g_idx", tensors, size[1], group)
        rest = (1, group), zeros, bits, size, version == "gptq"
        return cls(f"{stem}weight", keys, codes, scales, *rest)

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Any) -> tuple[Tensor, Tensor, Any]:
        if self.is_one_less:  # as whole words: a zero point of 0 has borrowed from the next one
            zeros = zeros + (0x11111111 if self.bits == 4 else 0x01010101)
        return unpacked(codes.T, 8), scales.T, unpacked(zeros, self.bits).T


class AwqWords(IntegerGroups):
    """A word has the codes or zero points of eight outputs: the even ones, and then the odd."""

    is_turned = True

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        if not name.endswith(".qweight") or method_of(config) != "awq":
            return None
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        if (version, config.get("bits", 4)) != ("gemm", 4):
            form = f"{version} format with {config.get('bits', 4)} bits"
            raise NotImplementedError(f"{name}: libmoe cannot take AWQ's {form}")
        keys, codes, scales, zeros, bits = _parts(name, tensors)
        if 8 * codes.shape[1] != scales.shape[1] or bits != 4 or len(codes) % 2:
            raise _misfit(keys, codes, scales)
        group = group_of(keys[1], scales, len(scales), len(codes), config)
        rest = (1, group), zeros, bits, (scales.shape[1], len(codes))
        return cls(name.removesuffix("qweight") + "weight", keys, codes, scales, *rest)

    def _spans(self) -> Spans:
        return {**super()._spans(), "codes": (8, 1)}

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Any) -> tuple[Tensor, Tensor, Any]:
        codes, zeros = (
            unpacked(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for words in (codes, zeros)
        )
        return from_nibbles(codes), scales.T, zeros
