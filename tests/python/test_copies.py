"""A copy of a patched or packed model computes from its own tensors."""

import copy
import io
import subprocess
import sys

import peft
import pytest
import torch

import libmoe
import tiny
from spy import Spy
from stored import FP8, fp8, mxfp4, write

LORA = {"r": 4, "target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


def replicate(module):
    """As nn.DataParallel does, which needs a GPU."""
    replica = module._replicate_for_data_parallel()
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.detach().clone())
    replica._buffers = copy.deepcopy(module._buffers)
    replica._modules = {name: replicate(part) for name, part in module._modules.items()}
    return replica


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def make(kind, folder):
    if kind == "fp8":
        return write(folder, tiny.causal_model(), fp8(), fp8(), FP8).load()
    if kind == "mxfp4":
        return write(folder, tiny.causal_model("gpt_oss", intermediate_size=64), mxfp4).load()
    return tiny.causal_model(kind).eval()


def with_adapters(model):
    model = tiny.randomize(peft.get_peft_model(model, peft.LoraConfig(**LORA)))
    libmoe.patch(model)
    return model


@pytest.mark.parametrize("copier", [replicate, copy.deepcopy, through_a_file])
@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4", "fp8", "mxfp4"])
def test_a_copy_is_its_own_model(tmp_path, kind, has_adapters, copier):
    model, tokens = make(kind, tmp_path), tiny.tokens()
    libmoe.patch(model)
    model = with_adapters(model) if has_adapters else model
    want, twin = model(tokens, use_cache=False).logits, copier(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    with Spy() as spy:
        assert torch.equal(twin(tokens, use_cache=False).logits, want)
    assert spy.names == 2 * ["route", "experts"]


@pytest.mark.parametrize("copier", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_copy_of_a_packed_model_takes_adapters(tmp_path, kind, copier):
    model, tokens, results = make(kind, tmp_path), tiny.tokens(), []
    for each in copier(model), model:
        torch.manual_seed(1)
        results.append(with_adapters(each)(tokens).logits)
    assert torch.equal(*results)


def test_a_pickle_opens_in_another_process(tmp_path):
    model, tokens = with_adapters(make("fp8", tmp_path)), tiny.tokens()
    torch.save((model, tokens, model(tokens).logits), tmp_path / "all.pt")
    code = """import sys, torch
model, tokens, want = torch.load(sys.argv[1], weights_only=False)
assert torch.equal(model(tokens).logits, want)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "all.pt"], check=True)


@pytest.mark.parametrize("kind", ["qwen3_moe", "fp8"])
def test_a_real_replica(gpu, tmp_path, kind):
    model, tokens = with_adapters(make(kind, tmp_path)).to(gpu).half(), tiny.tokens(device=gpu)
    want = model(tokens, use_cache=False).logits
    twin = torch.nn.parallel.replicate(model, [0, 0])[1]
    assert torch.equal(twin(tokens, use_cache=False).logits, want)
