"""Quantises a checkpoint with another project's whole pipeline: writers.py PLAIN OUT FORMAT.

It is a program, as these packages change transformers' classes. Beside the checkpoint it leaves
values.pt: the quantised weights, as that project's own code decodes them.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file


def auto_round(plain, out, format):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    options = {"group_size": 32, "sym": False, "iters": 0, "disable_opt_rtn": True}
    AutoRound(plain, scheme="W4A16", device_map="cpu", **options).quantize_and_save(out, format)

    def decode(parts):
        if "qweight" not in parts:
            return None
        codes, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        if format == "auto_awq":
            return dequantize_gemm(codes, zeros, scales, 4, 32).T
        layer = QuantLinear(4, 32, 8 * len(codes), codes.shape[1], False)
        layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales
        return layer(torch.eye(8 * len(codes))).T

    return decode


def modelopt(plain, out, format):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, config = load(plain, experts_implementation="eager"), getattr(quantization, format)
    model = quantization.quantize(model, config, lambda m: m(torch.randint(96, (4, 32))))
    export_hf_checkpoint(model, export_dir=out)

    def decode(parts):
        if "weight_scale" not in parts:
            return None
        codes, scales = parts["weight"], parts["weight_scale"]
        if "weight_scale_2" not in parts:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        overall = parts["weight_scale_2"]
        return packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})

    return decode


if __name__ == "__main__":
    plain, out, format = sys.argv[1:]
    torch.manual_seed(0)
    decode = (auto_round if format.startswith("auto_") else modelopt)(plain, out, format)
    (file,) = Path(out).rglob("*.safetensors")
    modules = {}
    for name, tensor in load_file(file).items():
        modules.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
    values = {}
    for name, parts in modules.items():
        weight = decode(parts)
        if weight is not None or "weight" in parts:
            values[f"{name}.weight"] = (parts["weight"] if weight is None else weight).float()
    torch.save(values, file.with_name("values.pt"))
