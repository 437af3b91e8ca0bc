"""Checkpoints that are read, quantised, merged and saved on a GPU, beside the same on the CPU."""

import copy

import peft
import pytest
import torch

import libmoe
import tiny
from published import KINDS, ROUND_TO_NEAREST
from stored import FP8, fp8, is_packed, mxfp4, narrow_experts, write
from test_quantize import projections

pytestmark = pytest.mark.filterwarnings("ignore:.*may misread")

SIZES = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 4, "num_hidden_layers": 1}
OURS = {"fp8": lambda: (fp8(), FP8), "fp4": lambda: (mxfp4, None)}


@pytest.fixture(params=["cuda", pytest.param("cpu", marks=pytest.mark.large)])
def device(request):
    """Other files cover the CPU. Here it only checks the tests."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


def values(model):
    return {name: tensor.cpu() for name, tensor in projections(model).items()}


def step_with_adapters(model, tokens):
    targets = ["gate_up_proj", "down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=[], target_parameters=targets)
    )
    torch.manual_seed(1)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.detach().copy_(0.05 * torch.randn(parameter.shape))
    output = model(tokens := tokens.to(model.device), labels=tokens, use_cache=False)
    output.loss.backward()
    return model, {
        n: t.cpu() for n, t in {"logits": output.logits, **tiny.gradients(model)}.items()
    }


def check_against_eager(model, device):
    """Gives the model with its adapters."""
    assert is_packed(model) == [True] * 2
    assert {parameter.device.type for parameter in model.parameters()} == {device.type}
    eager, tokens = copy.deepcopy(model).cpu().dequantize(), tiny.tokens()
    eager.set_experts_implementation("eager")
    want = step_with_adapters(eager, tokens)[1]
    with narrow_experts(device) as bound:
        model, got = step_with_adapters(model, tokens)
    tiny.assert_same_tensors(got, want, bound)
    return model


def assert_it_saves(model, folder):
    model.save_pretrained(folder)
    again = libmoe.from_pretrained(folder)
    torch.testing.assert_close(values(again), values(model), rtol=2**-22, atol=0)  # NVFP4's divisor


@pytest.mark.parametrize("kind", KINDS | OURS)
def test_a_checkpoint(tmp_path, device, kind):
    encode, config = (KINDS | OURS)[kind]()
    attention = None if kind == "fp4" else encode
    checkpoint = write(tmp_path, tiny.causal_model(**SIZES), encode, attention, config)
    want, model = checkpoint.load().state_dict(), checkpoint.load(device_map=device)
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0, check_device=False)
    assert_it_saves(model, tmp_path / "again")
    check_against_eager(model, device)


def test_a_gguf_file(tmp_path, device):
    files = pytest.importorskip("test_gguf_files")
    rope = {"rope_type": "default", "rope_theta": 1e6}
    sizes = {**files.SIZES, "num_hidden_layers": 1, "initializer_range": 0.05}
    plain = tiny.causal_model(**sizes, rope_parameters=rope)
    files.write_gguf(tmp_path / "model.gguf", plain, files.mixed)
    load = libmoe.from_pretrained
    want, model = (load(tmp_path, gguf_file="model.gguf", device_map=d) for d in ("cpu", device))
    torch.testing.assert_close(
        model.state_dict(), want.state_dict(), rtol=0, atol=0, check_device=False
    )
    check_against_eager(model, device)


@pytest.mark.parametrize("format", ROUND_TO_NEAREST)
def test_quantising_as_it_loads(tmp_path, device, format):
    """A GPU divides by a constant in another way, so a tie may fall to the other code."""
    (plain := tiny.causal_model(**SIZES)).save_pretrained(tmp_path / "plain")
    near, model = (
        libmoe.from_pretrained(tmp_path / "plain", quantize=format, device_map=where)
        for where in ("cpu", device)
    )
    got, want, exact = map(values, (model, near, plain))
    for name in exact:
        assert (got[name] - want[name]).norm() < 0.1 * (want[name] - exact[name]).norm()
    assert_it_saves(model, tmp_path / "packed")

    adapted = check_against_eager(model, device)
    merged, rounded = (libmoe.merge_adapters(copy.deepcopy(adapted), r) for r in (False, True))
    assert all(is_packed(rounded)) and not any(is_packed(merged))
    wanted, made = (
        torch.cat([(tensor - got[name]).flatten() for name, tensor in values(each).items()])
        for each in (merged, rounded)
    )
    assert 0.85 < made @ wanted / (wanted @ wanted) < 1.15
