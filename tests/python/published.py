"""Encoders for `stored.write`, in the forms that other projects publish, each with its config."""

import pytest
import torch

import foreign


def decompress(tensors, scheme):
    """By compressed-tensors' own decoder, in fp32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scales = tensors["weight_scale"]
    if "weight_global_scale" in tensors:  # its `decompress` would round to bf16
        rows, columns = tensors["weight_packed"].shape
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * columns, torch.float32)
        overall = tensors["weight_global_scale"]
        return dequantize(codes, scales.float(), args=scheme.weights, global_scale=overall)
    format = scheme.format or infer_module_format(torch.nn.Linear, scheme)
    reader = BaseCompressor.get_value_from_registry(getattr(format, "value", format))
    scales = scales.float() if scales.is_floating_point() else scales
    return reader.decompress({**tensors, "weight_scale": scales}, scheme)["weight"].float()


def compressed(preset, scale_dtype=torch.bfloat16, **changes):
    """compressed-tensors' round-to-nearest."""
    ct = pytest.importorskip("compressed_tensors.quantization")
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)

    def encode(name, weight):
        overall = None
        if preset.startswith("NVFP4"):
            overall = ct.utils.generate_gparam(weight.min().float(), weight.max().float())
        tensors = foreign.compressed(preset, weight, scale_dtype, overall, **changes)[0]
        values = decompress(tensors, scheme)
        if preset == "NVFP4":
            tensors["input_global_scale"] = torch.ones(1)
        return {name.removesuffix("weight") + k: t.contiguous() for k, t in tensors.items()}, values

    config = ct.QuantizationConfig(config_groups={"a": scheme}, quantization_status="compressed")
    return encode, config.model_dump(mode="json")


def modelopt_nvfp4():
    encode = compressed("NVFP4A16")[0]

    def renamed(name, weight):
        tensors, values = encode(name, weight)
        overall = 1 / tensors[f"{name}_global_scale"].reshape(())
        stored = {name: tensors[f"{name}_packed"], f"{name}_scale": tensors[f"{name}_scale"]}
        return {**stored, f"{name}_scale_2": overall}, values

    return renamed, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def _words(numbers, bits, order=None):
    """Along the last dimension, from the lowest bits up."""
    numbers = numbers.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (numbers << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(method="gptq", bits=4, group=32, **config):
    """Or AWQ. test_writers.py has the checkpoints of those formats' own writers."""

    def encode(name, weight):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs) // (group if group > 0 else inputs)
        grid = int(groups[-1]) + 1, outputs
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(2**bits, grid)
        scales = ((torch.rand(grid) + 0.5) / 2**bits / 4).half()
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order)}
        else:
            less = zeros - int(config.get("checkpoint_format") != "gptq_v2")
            parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(less, bits)}
            parts["g_idx"] = groups.int()
        values = (codes - zeros[groups]) * scales.float()[groups]
        parts["scales"] = scales
        return {name.removesuffix("weight") + k: t.contiguous() for k, t in parts.items()}, values.T

    return encode, {"quant_method": method, "bits": bits, "group_size": group, **config}


KINDS = {
    "kimi": lambda: compressed("W4A16", group_size=32),
    "int4-zeros": lambda: compressed("W4A16_ASYM", torch.float16, group_size=64),
    "int4-channel": lambda: compressed("W4A16", strategy="channel", group_size=None),
    "uint8": lambda: compressed("W8A16", torch.float32),
    "uint8-zeros": lambda: compressed("W8A16", symmetric=False),
    "int8": lambda: compressed("W8A8"),
    "int8-zeros": lambda: compressed("W8A8", symmetric=False),
    "nvfp4": lambda: compressed("NVFP4", torch.float32),
    "mxfp4": lambda: compressed("MXFP4A16", torch.float32),
    "mxfp8": lambda: compressed("MXFP8A16", torch.float32),
    "fp8-tensor": lambda: compressed("FP8", torch.float32),
    "fp8-channel": lambda: compressed("FP8_DYNAMIC"),
    "fp8-block": lambda: compressed("FP8_BLOCK", block_structure=[64, 64]),
    "modelopt": modelopt_nvfp4,
    "gptq": gptq,
    "gptq-v2-8-bits": lambda: gptq(bits=8, group=-1, checkpoint_format="gptq_v2"),
    "gptq-partial-group": lambda: gptq(group=96),
    "awq": lambda: gptq("awq", group=64, version="gemm"),
}
# What `libmoe.quantize` is compared with.
ROUND_TO_NEAREST = {
    "nvfp4": lambda: compressed("NVFP4A16", torch.float32),
    "mxfp4": lambda: compressed("MXFP4A16", torch.float32),
    "int4": lambda: compressed("W4A16", group_size=32),
    "fp8": lambda: compressed("FP8_BLOCK", torch.float32),
}
