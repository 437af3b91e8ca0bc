"""The quantiser, quantising a checkpoint as it loads, merging into it, and saving it."""

import copy

import peft
import pytest
import torch
import transformers

import libmoe
import tiny
from published import KINDS, ROUND_TO_NEAREST
from stored import FP8, fp8, is_packed, save, write

pytestmark = pytest.mark.filterwarnings("ignore:libmoe runs .* with its own activation")

FORMATS = pytest.mark.parametrize("format", ROUND_TO_NEAREST)
# Between them, these have each way of storing experts.
UNLIKE = ("mixtral", "deepseek_v4", "ernie4_5_vl_moe", "nemotron_h", "gpt_oss", "qwen3_vl_moe")


def rounded(weight, format):
    """A stack's values in the format, as the kernels see them."""
    packed, (count, _, inputs) = libmoe.quantize(weight, format), weight.shape
    offsets = torch.arange(count + 1) * inputs
    rows = libmoe.grouped_linear(torch.eye(inputs).repeat(count, 1), packed, offsets)
    return rows.unflatten(0, (count, -1)).mT


def projections(model):
    """Their values."""
    model = copy.deepcopy(model).dequantize() if hasattr(model, "hf_quantizer") else model
    return {name: t for name, t in model.state_dict().items() if name.endswith("_proj")}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4}
    tiny.causal_model(**sizes).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("bf16"))
    return folder


@FORMATS
def test_it_rounds_as_compressed_tensors_does(format):
    weight = torch.randn(256, 256) * torch.rand(256, 1) / 50
    want = ROUND_TO_NEAREST[format]()[0]("weight", weight)[1]
    got = libmoe.grouped_linear(torch.eye(256), libmoe.quantize(weight, format), None).T
    if format == "nvfp4":  # our tensor scale is a power of two, so the blocks' round otherwise
        assert (got - weight).norm() < 1.01 * (want - weight).norm()
    else:
        assert (got != want).float().mean() < 1e-3


@FORMATS
def test_zeros_and_extremes(format):
    weight = torch.randn(4, 40, 64) * torch.tensor([0, 1e-12, 1, 1e30]).view(4, 1, 1)
    weight[2, :, :32] = 0
    got = rounded(weight, format)
    assert not got[0].any() and not got[2, :, :32].any()
    errors = (got - weight).double().norm(dim=(1, 2)) / weight.double().norm(dim=(1, 2))
    assert errors[1:].max() < (0.03 if format == "fp8" else 0.13)


@pytest.mark.parametrize(
    ("weight", "format", "text"),
    [
        (torch.ones(4, 32), "int3", "format: expected 'nvfp4' or"),
        (torch.ones(4, 48), "mxfp4", "weight: mxfp4 needs a multiple of 32 inputs, got 48"),
        (torch.ones(32), "fp8", "weight: expected shape"),
        (torch.ones(4, 32).byte(), "fp8", "weight: expected floats"),
        (torch.full((4, 32), torch.nan), "int4", "weight: has an infinity or a NaN"),
    ],
)
def test_what_cannot_be_quantised_is_named(weight, format, text):
    with pytest.raises(ValueError, match=text):
        libmoe.quantize(weight, format)


@FORMATS
def test_a_checkpoint_is_quantised_as_it_loads_and_saves(plain, tmp_path, format):
    model = libmoe.from_pretrained(plain, quantize=format, dtype=torch.float32)
    assert is_packed(model) == [True] * 4
    load = transformers.AutoModelForCausalLM.from_pretrained
    eager, tokens = load(plain, dtype=torch.float32, experts_implementation="eager"), tiny.tokens()
    for weight in projections(eager).values():
        weight.copy_(rounded(weight, format))
    tiny.assert_same_tensors(*({"logits": each(tokens).logits} for each in (model, eager)))

    assert save(model, tmp_path, bound=0) == (format == "nvfp4")
    again = libmoe.from_pretrained(tmp_path)
    torch.testing.assert_close(projections(again), projections(eager), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(
            pytest.param(family, "int4", marks=() if family in UNLIKE else pytest.mark.large)
            for family in tiny.families()
            if family != "inkling2_loop"
        ),
        *((family, f) for family in ("gpt_oss", "granitemoe") for f in ("nvfp4", "mxfp4", "fp8")),
        ("inkling", "fp8"),
    ],
)
def test_every_family_saves_and_loads(tmp_path, family, format):
    sizes = {"intermediate_size": 96}
    sizes |= {"moe_intermediate_size": [64, 32]} if family == "ernie4_5_vl_moe" else {}
    (eager := tiny.text_model(family, **sizes)).save_pretrained(tmp_path / "plain")
    model = libmoe.from_pretrained(tmp_path / "plain", type(eager), quantize=format)
    if family in ("bailing_hybrid", "glm5_next", "kimi_linear"):
        model.save_pretrained(tmp_path / "packed")  # transformers 5.27 raises on their convolutions
    else:
        save(model, tmp_path / "packed")
    again = libmoe.from_pretrained(tmp_path / "packed", type(eager))
    assert all(is_packed(again))
    for name, weight in projections(eager).items():
        if "experts" in name and "shared" not in name:
            is_transposed = eager.get_submodule(name.rpartition(".")[0]).is_transposed
            weight = weight.mT if is_transposed else weight
            weight.copy_(rounded(weight, format))
    torch.testing.assert_close(again.dequantize().state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_an_fp8_checkpoint_is_quantised_further(tmp_path):
    checkpoint = write(tmp_path, tiny.causal_model(num_hidden_layers=1), fp8(), fp8(), FP8)
    want = {name: rounded(t, "int4") for name, t in projections(checkpoint.load()).items()}
    torch.testing.assert_close(projections(checkpoint.load(quantize="int4")), want, rtol=0, atol=0)


def test_a_model_that_cannot_be_quantised_is_named(tmp_path):
    tiny.causal_model(moe_intermediate_size=48).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"0\.down_proj\.weight: int4 needs a multiple of 32"):
        libmoe.from_pretrained(tmp_path, quantize="int4")
    with pytest.raises(ValueError, match="quantize: expected 'nvfp4' or"):
        libmoe.from_pretrained(tmp_path, quantize="nf4")
    tiny.causal_model("llama4").save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="Llama4ForCausalLM has no experts that"):
        libmoe.from_pretrained(tmp_path, quantize="fp8")


class Largest(torch.overrides.TorchFunctionMode):
    """Notes the bytes of the largest tensor that any call returns."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.size = max(self.size, result.nbytes)
        return result


def test_loading_shows_progress_and_holds_no_whole_projection(tmp_path, capsys):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 32}
    tiny.causal_model(num_hidden_layers=1, **sizes).bfloat16().save_pretrained(tmp_path)
    transformers.logging.enable_progress_bar()
    try:
        with Largest() as largest:
            model = libmoe.from_pretrained(tmp_path, quantize="nvfp4")
    finally:
        transformers.logging.disable_progress_bar()
    assert "Loading weights: 100%" in capsys.readouterr().err
    assert largest.size == model.model.layers[0].mlp.experts.gate_up_proj_codes.nbytes


def with_adapters(model, size):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]
    )
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(std=size)
    return model


@pytest.mark.parametrize("kind", [*ROUND_TO_NEAREST, "gpt_oss", "modelopt", "gptq", "int8-zeros"])
def test_adapters_merge_into_requantised_weights(plain, tmp_path, kind):
    if kind in ROUND_TO_NEAREST:
        model = libmoe.from_pretrained(plain, quantize=kind, dtype=torch.float32)
    elif kind == "gpt_oss":
        tiny.causal_model(kind, intermediate_size=96).save_pretrained(tmp_path)
        model = libmoe.from_pretrained(tmp_path, quantize="mxfp4")
    else:
        encode, config = KINDS[kind]()
        model = write(tmp_path, tiny.causal_model(num_experts=4), encode, None, config).load()
    before, tokens = projections(model), tiny.tokens()
    same = libmoe.merge_adapters(with_adapters(copy.deepcopy(model), 0), requantize=True)
    torch.testing.assert_close(projections(same), before, rtol=0, atol=0)

    small = with_adapters(copy.deepcopy(model), 0.005)  # rounding to the nearest would lose it
    want, got = (projections(libmoe.merge_adapters(copy.deepcopy(small), r)) for r in (False, True))
    wanted, made = (torch.cat([(w[n] - before[n]).flatten() for n in before]) for w in (want, got))
    assert 0.85 < made @ wanted / (wanted @ wanted) < 1.15

    adapted = with_adapters(model, 1)  # large enough to outgrow the scales
    exact = libmoe.merge_adapters(copy.deepcopy(adapted))
    assert not any(is_packed(exact))
    tiny.assert_same_tensors(*({"logits": each(tokens).logits} for each in (exact, adapted)))
    merged = libmoe.merge_adapters(adapted, requantize=True)
    assert all(is_packed(merged)) and not any("lora" in name for name in merged.state_dict())
    got, want = (each.state_dict() for each in (merged.dequantize(), exact))
    assert all((before[name] - want[name]).norm() > 0.5 * want[name].norm() for name in before)
    nearest = 0.03 if kind in ("fp8", "int8-zeros") else 0.13  # half the squared error
    tiny.assert_same_tensors(got, want, nearest * 2**0.5)


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.parametrize("value", [torch.nan, 3e38])
def test_a_refused_merge_changes_nothing(plain, requantize, value):
    model = with_adapters(libmoe.from_pretrained(plain, quantize="int4"), 0.1)
    last = model.get_base_model().model.layers[1].mlp.experts
    last.lora_A["default"].weight.detach()[0, 0] = 100
    last.lora_B["default"].weight.detach()[0, 0] = value
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.* a NaN"):
        libmoe.merge_adapters(model, requantize)
    with pytest.raises(ValueError, match="adapter default on down_proj: has a NaN"):
        last.merge()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(TypeError, match="expected a PeftModel"):
        libmoe.merge_adapters(model.get_base_model())
