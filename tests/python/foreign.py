"""Weights quantised by other projects' writers, with the values that their own readers give."""

import pytest
import torch

import libmoe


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


WRITERS = {"nvfp4": nvfp4}
