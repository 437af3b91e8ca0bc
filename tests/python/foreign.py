"""Weights quantised by other projects' writers, with the values that their own readers give."""

from functools import cache, partial

import numpy
import pytest
import torch

import libmoe
from libmoe._formats.gguf import TYPES as GGUF_TYPES


def compressed(scheme_name, weight, scale_dtype=torch.float32, global_scale=None, **changes):
    """One matrix as compressed-tensors stores it, its zero points unpacked, and its values."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(scheme_name, ["Linear"])
    args = scheme.weights = scheme.weights.model_copy(update=changes)
    outputs, inputs = weight.shape
    down, across = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    blocks = weight.view(outputs // down, down, inputs // across, across)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    state = {"weight": weight, "weight_scale": scale.to(scale_dtype), "weight_zero_point": zero}
    if global_scale is not None:
        state["weight_global_scale"] = global_scale
    writer = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )
    stored = writer.compress(state, scheme)
    return stored, zero, writer.decompress(stored, scheme)["weight"]


def nvfp4(weight, device, global_scale=1024.0):
    scale = torch.tensor([global_scale])
    stored, _, values = compressed("NVFP4A16", weight, global_scale=scale)
    tensors = stored["weight_packed"], stored["weight_scale"], 1 / scale
    return libmoe.Nvfp4(*(tensor.to(device) for tensor in tensors)), values


def mxfp4(weight, device):
    stored, _, values = compressed("MXFP4A16", weight)
    blocks = stored["weight_packed"].unflatten(-1, (-1, 16))
    return libmoe.Mxfp4(blocks.to(device), stored["weight_scale"].to(device)), values


def fp8(scheme, scale_dtype, weight, device):
    stored, _, values = compressed(scheme, weight, scale_dtype)
    scales = stored["weight_scale"]
    block = tuple(whole // count for whole, count in zip(weight.shape, scales.shape, strict=True))
    return libmoe.Fp8(stored["weight"].to(device), scales.to(device), block), values


def integers(scheme, scale_dtype, weight, device, **changes):
    stored, zeros, values = compressed(scheme, weight, scale_dtype, **changes)
    scales = stored["weight_scale"].to(device)
    is_packed = "weight_packed" in stored  # as int32, and made unsigned
    codes = stored["weight_packed"].view(torch.uint8) if is_packed else stored["weight"]
    kind, offset = (libmoe.Int8, 128) if codes.shape == weight.shape else (libmoe.Int4, 8)
    zeros = (zeros.int() + offset * is_packed).to(device, codes.dtype) if zeros.any() else None
    return kind(codes.to(device), scales, weight.shape[1] // scales.shape[1], zeros), values


@cache
def gguf_pool(name):
    """The package cannot write K-quants, so these blocks are random bytes, with every bit in use.
    Those are kept whose values are about as large as a weight's. Returns them and their values."""
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = numpy.random.default_rng(0).integers(256, size=(2**21 // count, size), dtype="uint8")
    with numpy.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        kept = (abs(values).max(1) > 0.02) & (abs(values).max(1) < 0.25)
    assert kept.sum() > 100
    return torch.from_numpy(blocks[kept]), torch.from_numpy(values[kept])


def gguf_blocks(name, weight, device):
    blocks, values = gguf_pool(name)
    picks = torch.randint(len(blocks), (len(weight), weight.shape[1] // values.shape[1]))
    return libmoe.Gguf(blocks[picks].flatten(1).to(device), name), values[picks].flatten(1)


WRITERS = {
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
    "mxfp8": partial(fp8, "MXFP8A16", torch.float32),
    "fp8-tensor": partial(fp8, "FP8", torch.float32),
    "fp8-channel": partial(fp8, "FP8_DYNAMIC", torch.bfloat16),
    "fp8-block": partial(fp8, "FP8_BLOCK", torch.float16),
    "int4": partial(integers, "W4A16", torch.bfloat16, group_size=32),
    "int4-zeros": partial(integers, "W4A16_ASYM", torch.float16),
    "int4-zeros-bf16": partial(integers, "W4A16_ASYM", torch.bfloat16),
    "uint8": partial(integers, "W8A16", torch.float32),
    "uint8-zeros": partial(integers, "W8A16", torch.bfloat16, symmetric=False),
    "int8": partial(integers, "W8A8", torch.bfloat16),
    "int8-zeros": partial(integers, "W8A8", torch.float32, symmetric=False),
}
WRITERS |= {name: partial(gguf_blocks, name) for name in GGUF_TYPES}
