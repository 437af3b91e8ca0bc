"""Quantised matrices under the names, and with the config, that other tools read.

FP8 in blocks is saved as transformers has it, gpt-oss's MXFP4 as it was published, and everything
else as compressed-tensors has it.
"""

import math
import re
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._formats import Fp8, Int4, Int8, Mxfp4, Nvfp4
from ..._formats.scaled import from_nibbles
from ..interface import PROJECTIONS, uses_interface
from ..packed import packings

Saved = tuple[dict[str, Tensor], dict[str, Any]]


class Matrix(NamedTuple):
    """Or a stack of them."""

    name: str
    shape: tuple[int, ...]
    weight: Any
    is_flipped: bool
    """Whether an unquantised checkpoint has it as [..., in, out]."""


def _unpacked_modules(model: Any) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or (uses_interface(module) and not packings(module))
    ]


def _fp8(matrix: Matrix) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Codes, scales and block, the way round that they are stored."""
    weight = matrix.weight
    if matrix.is_flipped:
        return weight.weight.mT, weight.scales.mT, (weight.block[1], weight.block[0])
    return weight.weight, weight.scales, weight.block


def _common_side(sides: set[tuple[int, int]], multiple: int) -> int:
    """From (block, length) pairs. Readers infer a block from shapes, so whole ones are best."""
    side = math.gcd(*[block for block, length in sides if block < length] or [b for b, _ in sides])
    whole = math.gcd(side, *(length for _, length in sides))
    return whole if whole % multiple == 0 else side


def _in_blocks(model: Any, matrices: list[Matrix]) -> Saved:
    parts = {matrix.name: _fp8(matrix) for matrix in matrices}
    block = [
        _common_side({(b[dim], codes.shape[dim - 2]) for codes, _, b in parts.values()}, multiple)
        for dim, multiple in enumerate((32, 1) if matrices[0].is_flipped else (1, 32))
    ]
    tensors: dict[str, Tensor] = {}
    for name, (codes, scales, own) in parts.items():
        for dim in -2, -1:
            starts = torch.arange(0, codes.shape[dim], block[dim])
            scales = scales.index_select(dim, starts // own[dim])
        tensors |= {name: codes, f"{name}_scale_inv": scales}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return tensors, {**config, "modules_to_not_convert": _unpacked_modules(model)}


def _as_gpt_oss(model: Any, matrices: list[Matrix]) -> Saved:
    tensors = {f"{m.name}_{f}": t for m in matrices for f, t in m.weight._tensors().items()}
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": _unpacked_modules(model)}


def _words(codes: Tensor) -> Tensor:
    padded = nn.functional.pad(codes, (0, -codes.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def _has_zero_points(weight: Int4 | Int8) -> bool:
    return bool(torch.as_tensor(weight._zeros() != weight._middle()).any())


def _integers(matrix: Matrix, has_zeros: bool, by_channel: bool) -> Saved:
    weight, bits = matrix.weight, 4 if isinstance(matrix.weight, Int4) else 8
    to_unsigned = 128 * (weight.codes.dtype == torch.int8)
    tensors = {"_packed": _words(weight.codes.view(torch.uint8) ^ to_unsigned)}
    tensors |= {"_scale": weight.scales, "_shape": torch.tensor(matrix.shape)}
    if has_zeros:
        zeros = (torch.zeros(weight.scales.shape) + weight._zeros() + to_unsigned).byte()
        zeros = nn.functional.pad(zeros.mT, (0, -matrix.shape[-2] % 2))
        tensors["_zero_point"] = _words(from_nibbles(zeros) if bits == 4 else zeros).mT
    scheme = {"type": "int", "num_bits": bits, "symmetric": not has_zeros}
    if by_channel:
        return tensors, {**scheme, "strategy": "channel"}
    return tensors, {**scheme, "strategy": "group", "group_size": weight.group}


def _floats(matrix: Matrix) -> tuple[str, dict[str, Tensor], dict[str, Any]]:
    """Its format's name, its tensors by their suffixes, and its scheme."""
    weight, scheme = matrix.weight, {"type": "float", "num_bits": 4, "symmetric": True}
    if isinstance(weight, Nvfp4):
        tensors = {"_packed": weight.codes, "_scale": weight.scales}
        tensors["_global_scale"] = weight.tensor_scale.reciprocal().reshape(-1)
        scheme |= {"strategy": "tensor_group", "group_size": 16}
        return "nvfp4-pack-quantized", tensors, {**scheme, "scale_dtype": "torch.float8_e4m3fn"}
    if isinstance(weight, Mxfp4):
        tensors = {"_packed": weight.blocks.flatten(-2), "_scale": weight.scales}
        scheme |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        return "mxfp4-pack-quantized", tensors, scheme
    codes, scales, block = _fp8(matrix)
    if scales.shape[-1] == 1:
        scales = scales.repeat_interleave(block[0], -2)[..., : codes.shape[-2], :]
        scheme |= {"num_bits": 8, "strategy": "channel"}
    else:
        scheme |= {"num_bits": 8, "strategy": "block", "block_structure": [*block]}
    return "float-quantized", {"": codes, "_scale": scales}, scheme


def _in_compressed_tensors(matrices: list[Matrix]) -> Saved:
    integers = [matrix.weight for matrix in matrices if isinstance(matrix.weight, (Int4, Int8))]
    has_zeros = any(map(_has_zero_points, integers))
    by_channel = all(weight.scales.shape[-1] == 1 for weight in integers)
    tensors: dict[str, Tensor] = {}
    groups: dict[str, dict[str, Any]] = {}
    for matrix in matrices:
        if isinstance(matrix.weight, (Int4, Int8)):
            format, (parts, scheme) = "pack-quantized", _integers(matrix, has_zeros, by_channel)
        else:
            format, parts, scheme = _floats(matrix)
        tensors |= {matrix.name + suffix: tensor for suffix, tensor in parts.items()}
        group = {"format": format, "weights": scheme, "targets": []}
        groups.setdefault(repr(scheme), group)["targets"].append(
            matrix.name.removesuffix(".weight")
        )
    for group in groups.values():
        patterns = [re.escape(name) + "$" for name in group["targets"]]
        if len(groups) == 1:
            patterns = [re.sub(r"(?<=experts\\\.)\d+", r"\\d+", each) for each in patterns]
        group["targets"] = [f"re:{pattern}" for pattern in dict.fromkeys(patterns)]
    formats = {group["format"] for group in groups.values()}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": [],
    }


def _misread(model: Any, matrices: list[Matrix], config: dict[str, Any]) -> str | None:
    """What transformers' own loader is known to get wrong here, if anything."""
    modules = [*filter(uses_interface, model.modules())]
    if config["quant_method"] == "mxfp4":
        modules = [*filter(packings, modules)]
    schemes = [group["weights"] for group in config.get("config_groups", {}).values()]
    sides = config.get("weight_block_size", (1, 1))
    reasons = {
        "experts of which only some are quantised": any(
            name in module._parameters and name not in packings(module)
            for module in modules
            for name in PROJECTIONS
        ),
        "NVFP4 experts": any(isinstance(matrix.weight, Nvfp4) for matrix in matrices),
        "quantised experts that are stored as one stack": config["quant_method"] != "mxfp4"
        and any(len(matrix.shape) > 2 for matrix in matrices),
        "experts in several formats": len(schemes) > 1,
        "experts with zero points": any(not scheme["symmetric"] for scheme in schemes),
        "FP8 with partial blocks": any(
            side < length and length % side
            for matrix in matrices
            for side, length in zip(sides, matrix.shape[-2:], strict=True)
        ),
    }
    return next((what for what, applies in reasons.items() if applies), None)


def in_standard_format(model: Any, matrices: list[Matrix]) -> Saved:
    kinds = {type(matrix.weight) for matrix in matrices}
    if kinds == {Fp8} and any(m.weight.block[0] > 1 or _fp8(m)[1].shape[-1] > 1 for m in matrices):
        tensors, config = _in_blocks(model, matrices)
    elif kinds == {Mxfp4} and model.config.model_type == "gpt_oss":
        tensors, config = _as_gpt_oss(model, matrices)
    else:
        tensors, config = _in_compressed_tensors(matrices)
    if what := _misread(model, matrices, config):
        warnings.warn(
            f"transformers' own loader may misread {what}, with no error: load this checkpoint "
            "with libmoe.from_pretrained, or call dequantize() before saving",
            stacklevel=1,
        )
    return tensors, config
