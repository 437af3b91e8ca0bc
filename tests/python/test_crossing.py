"""Experts on the CPU in a model on another device, beside the same model all on the CPU."""

import copy
import io
import threading
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import libmoe
import second_device
import tiny
from manual import run_examples

LORA = {"r": 8, "target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
MODELS = [("qwen3_moe", None), ("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("llama4", None)]


class Crossings(TorchDispatchMode):
    """Notes the shape of each matrix that is copied to another device."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[-1 if len(args) == 1 else 1]
            if source.device != result.device and source.ndim > 1:
                self.shapes.add(tuple(source.shape))
        return result


def assert_placed(model, device):
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert tensor.device.type == ("cpu" if ".experts." in name else device.type), name


def step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits, **tiny.gradients(model)}


def assert_same_step(model, near):
    tokens = tiny.tokens()
    there = tokens.to(model.device)
    with Crossings() as crossings:
        step(model, there)
    assert crossings.shapes == {(24, model.config.hidden_size), (24, 3)}
    got = {name: tensor.cpu() for name, tensor in step(model, there).items()}
    tiny.assert_same_tensors(got, step(near, tokens))


def assert_the_device_recomputes(model):
    """Autograd has a thread for it. Were the CPU's to start a recomputation, both might at once."""
    threads, layer = [], model.get_base_model().model.layers[0].self_attn
    with layer.register_forward_hook(lambda *_: threads.append(threading.get_ident())):
        step(model, tiny.tokens().to(model.device))
    assert len(threads) == len({*threads}) == 2


def with_adapters(model, like=None):
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))
    if like is not None:
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(like))
    return model


def check_a_models_life(device, folder, family, format):
    tiny.causal_model(family, intermediate_size=96).save_pretrained(folder / "base")
    near = libmoe.from_pretrained(folder / "base", quantize=format)
    load = partial(libmoe.from_pretrained, quantize=format, experts_device="cpu")
    assert_placed(model := load(folder / "base"), device)
    assert_same_step(model, near)
    tokens, greedy = tiny.tokens(), {"max_new_tokens": 4, "do_sample": False}
    got = model.generate(tokens.to(device), **greedy)
    assert torch.equal(got.cpu(), near.generate(tokens, **greedy))

    model = with_adapters(model, near := with_adapters(near))
    assert_placed(model.to(device), device)
    for each in model, near:
        each.gradient_checkpointing_enable()
    assert_same_step(model.train(), near.train())
    assert_the_device_recomputes(model)

    model.save_pretrained(folder / "adapter")
    assert_placed(load(folder / "adapter", device_map={"": device}), device)
    (later := load(folder / "base")).load_adapter(folder / "adapter")
    with torch.inference_mode():
        got = later(tokens.to(device)).logits
    assert_placed(later, device)
    libmoe.merge_adapters(model).save_pretrained(folder / "merged")
    for logits in got.cpu(), libmoe.from_pretrained(folder / "merged")(tokens).logits:
        tiny.assert_same_tensors({"logits": logits}, {"logits": near(tokens).logits})


def check_casts(device, folder):
    tiny.causal_model("gpt_oss", intermediate_size=96).save_pretrained(folder)
    for format in None, "mxfp4":
        model = libmoe.from_pretrained(folder, quantize=format, experts_device="cpu")
        experts = model.to(device, torch.bfloat16).model.layers[0].mlp.experts
        assert_placed(model, device)
        assert experts.down_proj.dtype == experts.down_proj_bias.dtype == torch.bfloat16
        x, (weights, ids) = torch.randn(5, 64), torch.rand(5, 16).topk(3)
        with torch.autocast(device.type, torch.bfloat16):
            got = experts(x.to(device), ids.to(device), weights.to(device))
        assert torch.equal(got.cpu(), experts(x.bfloat16(), ids, weights).float())


def check_that_only_decoding_spares_the_thread(device, folder):
    tiny.causal_model().save_pretrained(folder)
    experts = libmoe.from_pretrained(folder, experts_device="cpu").model.layers[0].mlp.experts
    for tokens, flags in (1, libmoe._C.MOE_SPARE_CALLER), (9, 0):
        near = torch.randn(tokens, 64), *torch.rand(tokens, 16).topk(3)[::-1]
        with mock.patch.object(libmoe._C, "run", wraps=libmoe._C.run) as run:
            got, want = experts(*(each.to(device) for each in near)), experts(*near)
        assert [call.args[8] for call in run.call_args_list] == [flags, 0]
        assert torch.equal(got.cpu(), want)


def check_the_recipe(device, folder):
    """The trainer moves the model to its device, and clips and steps on both."""
    tiny.causal_model().save_pretrained(folder)
    texts = [{"input_ids": row, "labels": row} for row in tiny.tokens(4)]
    settings = {"output_dir": folder, "max_steps": 6, "learning_rate": 2e-2, "logging_steps": 1}
    settings |= {"save_strategy": "no", "report_to": "none", "dataloader_pin_memory": False}
    page = run_examples("offloading.md", name=folder, texts=texts, settings=settings)
    assert_placed(page.trainer.model, device)
    losses = [entry["loss"] for entry in page.trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.95 * losses[0]


def everything(folder, device):
    for family, format in MODELS:
        check_a_models_life(device, folder / f"{family}-{format}", family, format)
    check_casts(device, folder / "casts")
    check_that_only_decoding_spares_the_thread(device, folder / "spared")
    check_the_recipe(device, folder / "recipe")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real device is tested instead")
def test_on_a_device_made_in_python(tmp_path):
    second_device.run(partial(everything, tmp_path))


@pytest.mark.parametrize(("family", "format"), MODELS)
def test_a_models_life_on_a_gpu(gpu, tmp_path, family, format):
    check_a_models_life(gpu, tmp_path, family, format)


@pytest.mark.parametrize(
    "check", [check_casts, check_that_only_decoding_spares_the_thread, check_the_recipe]
)
def test_the_rest_on_a_gpu(gpu, tmp_path, check):
    check(gpu, tmp_path)


def check_every_family(folder, device):
    for family in tiny.families():
        (eager := tiny.text_model(family)).save_pretrained(folder / family)
        model = libmoe.from_pretrained(folder / family, type(eager), experts_device="cpu")
        with torch.no_grad():
            want = eager(tokens := tiny.tokens(), use_cache=False)[0]
            got = model(tokens.to(device), use_cache=False)[0]
        tiny.assert_same_tensors({family: got.cpu()}, {family: want}, 1e-3)


@pytest.mark.large
def test_every_family(tmp_path):
    if torch.cuda.is_available():
        check_every_family(tmp_path, torch.device("cuda"))
    else:
        second_device.run(partial(check_every_family, tmp_path))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_copies_still_hold_their_experts(device, tmp_path, family):
    tiny.causal_model(family).save_pretrained(tmp_path)
    model = with_adapters(libmoe.from_pretrained(tmp_path, experts_device="cpu", device_map=device))
    assert not any("experts" in name for name in libmoe.patch(model).left)
    torch.save(model, file := io.BytesIO())
    tokens = tiny.tokens(device=device)
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_placed(twin.to(device), device)
        assert torch.equal(twin(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"experts_device": "cuda"}, "experts_device: expected 'cpu', got 'cuda'"),
        ({"experts_device": True}, "experts_device: expected a single device"),
        ({"device_map": "balanced"}, "device_map, beside experts_device: expected a single"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "expected a single device"),
        ({"distributed_config": {"tp_size": 2}}, "cannot be combined with distributed_config"),
    ],
)
def test_wrong_options_are_refused_before_the_load(tmp_path, options, text):
    with pytest.raises(ValueError, match=text):
        libmoe.from_pretrained(tmp_path, **{"experts_device": "cpu", **options})


@pytest.mark.filterwarnings("ignore:libmoe")
@pytest.mark.parametrize(("kind", "text"), [("llama", "no routed experts"), ("jetmoe", "JetMoe")])
def test_a_model_without_experts_that_libmoe_runs_is_refused(tmp_path, kind, text):
    config = tiny.make_config(transformers.CONFIG_MAPPING[kind], kind)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=f"experts_device: .*{text}"):
        libmoe.from_pretrained(tmp_path, experts_device="cpu")
