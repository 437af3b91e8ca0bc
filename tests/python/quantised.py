"""Random quantised weights, with the values that transformers gives them, and checkpoints."""

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import libmoe
import tiny


def mxfp4(experts, outputs, inputs, device="cpu"):
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, shape, dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).mT
    return libmoe.Mxfp4(blocks.to(device), scales.to(device)), values.float().to(device)


def fp8(experts, outputs, inputs, device="cpu", block=(16, 32)):
    codes = (64 * torch.randn(experts, outputs, inputs)).to(torch.float8_e4m3fn)
    scales = (torch.rand(experts, outputs // block[0], inputs // block[1]) + 0.5) / 512
    values = Fp8Dequantize(None)._dequantize_one(codes, scales)
    return libmoe.Fp8(codes.to(device), scales.to(device), block), values.to(device)


def _write_checkpoint(folder, model, quantization_config, replace):
    model.config.quantization_config = quantization_config
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= replace(name, tensor) or {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_mxfp4_checkpoint(folder):
    """As gpt-oss ships."""

    def replace(name, tensor):
        if "experts" in name and name.endswith("_proj"):
            packed = mxfp4(*tensor.mT.shape)[0]
            return {f"{name}_blocks": packed.blocks, f"{name}_scales": packed.scales}

    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return _write_checkpoint(
        folder, tiny.causal_model("gpt_oss", intermediate_size=96), config, replace
    )


def write_fp8_checkpoint(folder):
    """As Qwen3-FP8 ships: a tensor for each expert's gate, up and down, and FP8 attention."""

    def replace(name, tensor):
        if name.endswith("_proj.weight"):
            packed = fp8(1, *tensor.shape, block=(128, 128))[0]
            return {name: packed.weight[0], f"{name}_scale_inv": packed.scales[0] / 2}

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
    kept = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": kept,
    }
    return _write_checkpoint(folder, tiny.causal_model(**sizes), config, replace)
