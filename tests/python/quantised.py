"""Random quantised weights, beside the values that transformers decodes them to."""

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import libmoe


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
