"""Writes tiny checkpoints as models are published, each beside its unquantised twin."""

import contextlib
import copy
import json
import re
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import libmoe
import tiny
from libmoe._transformers import experts as forwards

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UE8M0 = {**FP8, "scale_fmt": "ue8m0"}


def fp8(block=(128, 128), scale_type=torch.float32, scale="weight_scale_inv", code="e4m3fn"):
    """An encoder: from a name and a weight, to the tensors that are stored and their values."""

    def encode(name, weight):
        sides = [min(side, n) for side, n in zip(block, weight.shape[-2:], strict=True)]
        grid = [-(-n // side) for n, side in zip(weight.shape[-2:], sides, strict=True)]
        exponents = torch.randint(-11, -8, (*weight.shape[:-2], *grid))
        if scale_type.itemsize == 1:
            scales, factors = (exponents + 127).to(torch.uint8).view(scale_type), 2.0**exponents
        else:
            scales = (2.0**exponents * (1 + torch.rand(exponents.shape))).to(scale_type)
            factors = scales.float()
        factors = factors.repeat_interleave(sides[0], -2).repeat_interleave(sides[1], -1)
        codes = (40 * torch.randn(weight.shape)).to(getattr(torch, f"float8_{code}"))
        key = (
            name.removesuffix("weight") + scale if name.endswith(".weight") else f"{name}_scale_inv"
        )
        values = codes.float() * factors[..., : weight.shape[-2], : weight.shape[-1]]
        return {name: codes, key: scales}, values

    return encode


def mxfp4(name, weight):
    """Stacked as gpt-oss has it, or a matrix for each expert as DeepSeek-V4 does."""
    shape = weight.mT.shape if weight.ndim == 3 else (1, *weight.shape)
    blocks = torch.randint(256, (*shape[:2], shape[2] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).float()
    if weight.ndim == 3:
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values
    codes, key = blocks[0].flatten(1).view(torch.int8), name.removesuffix("weight") + "scale"
    return {name: codes, key: scales[0].view(torch.float8_e8m0fnu)}, values[0].T


def is_routed(name, tensor):
    names = r"experts\.(?!.*(bias|norm))|moe\.\w+_(linear|proj)\.|feed_forward\.(up|down)_proj$"
    return tensor.ndim > 1 and re.search(names, name)


def is_attention(name, tensor):
    return "attn." in name and tensor.ndim == 2 and name.endswith(".weight")


@dataclass
class Checkpoint:
    folder: Path
    tensors: dict
    config: dict
    model_class: type
    tokens: torch.Tensor
    want: torch.Tensor

    def load(self, tensors=None, config=None, **options):
        # A new file, as a model that was loaded earlier may still map the old one.
        (self.folder / "model.safetensors").unlink(missing_ok=True)
        save_file(tensors or self.tensors, self.folder / "model.safetensors", {"format": "pt"})
        (self.folder / "config.json").write_text(json.dumps({**self.config, **(config or {})}))
        options = {"dtype": torch.float32, **options}
        return libmoe.from_pretrained(self.folder, self.model_class, **options)

    def check(self, model, bound=1e-4):
        with torch.no_grad():
            got = model(self.tokens, use_cache=False)[0]
        tiny.assert_same_tensors({"logits": got.float()}, {"logits": self.want}, bound)


def write(folder, model, experts=None, attention=None, config=None, **saving):
    """`experts` and `attention` are encoders. One may return None, to leave a weight as it is."""
    plain, packed = folder / "plain", folder / "packed"
    model.save_pretrained(plain, **saving)
    values, tensors = load_file(plain / "model.safetensors"), {}
    for name, tensor in sorted(values.items()):
        encode = experts if is_routed(name, tensor) else is_attention(name, tensor) and attention
        parts, decoded = (encode and encode(name, tensor)) or ({name: tensor.clone()}, tensor)
        tensors |= parts
        values[name] = decoded.contiguous().clone()
    (plain / "model.safetensors").unlink()
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    shutil.copytree(plain, packed)
    settings = json.loads((plain / "config.json").read_text())
    settings |= {"quantization_config": config} if config else {}
    eager = type(model).from_pretrained(plain, experts_implementation="eager", dtype=torch.float32)
    tokens = tiny.tokens()
    with torch.no_grad():
        want = eager(tokens, use_cache=False)[0]
    return Checkpoint(packed, tensors, settings, type(model), tokens, want)


@contextlib.contextmanager
def narrow_experts(device):
    """A GPU takes codes only beside 16-bit activations, so there the experts of an fp32 model run
    in fp16. Routers do not, and so choose as they would. Gives a bound for a one-layer model."""
    if device.type == "cpu":
        yield 1e-4
        return
    with mock.patch.object(
        forwards, "_run", torch.autocast(device.type, torch.half)(forwards._run)
    ):
        yield 1e-2


def is_packed(model):
    """For each projection of each layer's experts."""
    modules = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    names = ("gate_up_proj", "up_proj", "down_proj")
    return [getattr(m, name).numel() == 0 for m in modules for name in names if hasattr(m, name)]


def save(model, folder, bound=2**-7):
    """Stock transformers must read it as it is, unless libmoe warns. Returns whether it warned."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        model.save_pretrained(folder)
    if any("transformers' own loader may misread" in str(each.message) for each in heard):
        return True
    with mock.patch("torch.cuda.is_available", return_value=False):  # or it leaves FP8 packed
        stock = type(model).from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    want = {
        name: t.bfloat16() for name, t in copy.deepcopy(model).dequantize().state_dict().items()
    }
    stock = {name: t.bfloat16() for name, t in stock.items()}
    torch.testing.assert_close(stock, want, rtol=bound, atol=0)  # it may round a scale to bf16
    return False


def mutate(tensors, name, draw):
    """Drops, renames, retypes or resizes one tensor. A new type loses nothing, or is of bytes."""
    tensors = dict(tensors)
    tensor, how = tensors.pop(name), draw.choice(["drop", "rename", "retype", "resize"])
    if how == "rename":
        stem, _, last = name.rpartition(".")
        endings = ["scale", "weight_scale", "weight_scale_inv", "weight", "bias", last + "s"]
        names = [f"{stem}.{ending}" for ending in endings]
        names += [re.sub(r"\d+(\D*)$", r"12\1", name), name.removeprefix("model."), f"x.{name}"]
        tensors[draw.choice([other for other in names if other not in tensors])] = tensor
    elif how == "retype":
        kinds = [
            torch.float64,
            torch.float32,
            torch.int32,
            torch.uint8,
            torch.int8,
            torch.float8_e5m2,
        ]
        kind = draw.choice([kind for kind in kinds if kind != tensor.dtype])
        is_view = kind.itemsize == tensor.element_size()
        tensors[name] = tensor.view(kind) if is_view else tensor.float().to(kind)
    elif how == "resize":
        dim = draw.randrange(tensor.ndim)
        length = tensor.shape[dim]
        size = draw.choice([length - 1, length // 2, length + 1, 2 * length])
        tensors[name] = torch.cat([tensor] * 2, dim).narrow(dim, 0, size).contiguous()
    return tensors, how


transformers.logging.disable_progress_bar()
