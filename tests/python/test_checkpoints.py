"""Tiny MXFP4 and FP8 checkpoints, loaded packed, beside transformers' own dequantisation."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrize
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import libmoe
import stored
import tiny
from manual import run_examples
from quantised import fp8, write_fp8_checkpoint, write_mxfp4_checkpoint
from spy import Spy

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(params=[write_mxfp4_checkpoint, write_fp8_checkpoint], ids=["mxfp4", "fp8"])
def folder(request, tmp_path):
    return request.param(tmp_path / "model")


def load_both(folder, device):
    """A GPU takes codes only beside 16-bit activations."""
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    is_fp8 = "fp8" in (folder / "config.json").read_text()
    widen = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=widen(dequantize=True),
        experts_implementation="eager",
        dtype=torch.float32,
    )
    return libmoe.from_pretrained(folder, dtype=dtype).to(device), eager.to(device, dtype)


def bound(device):
    return 1e-4 if device.type == "cpu" else 5e-2


def with_adapters(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=["q_proj"], target_parameters=TARGETS
    )
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.detach().copy_(0.05 * torch.randn(parameter.shape))
    return model


def step(model, tokens):
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    results = {"logits": output.logits, **tiny.gradients(model)}
    return {name: tensor.float() for name, tensor in results.items()}


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if "experts" in name)


def test_loads_packed_and_generates(folder, device):
    (ours, eager), tokens = load_both(folder, device), tiny.tokens(device=device)
    assert expert_bytes(ours) < 1.1 * expert_bytes(eager) / eager.dtype.itemsize
    got, want = step(copy.deepcopy(ours), tokens), step(eager, tokens)
    assert all(name.endswith("_proj") for name in want.keys() - got.keys())
    tiny.assert_same_tensors(got, {name: want[name] for name in got}, bound(device))
    options = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
    assert torch.equal(ours.generate(tokens, **options), eager.generate(tokens, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_casting_a_model_leaves_its_scales_alone(folder, dtype):
    experts = libmoe.from_pretrained(folder, dtype=dtype).model.layers[0].mlp.experts
    x = torch.randn(9, experts.config.hidden_size, dtype=dtype)
    operands = x, torch.rand(9, 16).topk(3).indices, torch.ones(9, 3)
    want = experts(*operands)
    assert want.any() and torch.equal(experts.to(dtype)(*operands), want)


def test_the_loader_takes_transformers_options(folder):
    want = expert_bytes(libmoe.from_pretrained(folder))
    for options in {"config": folder}, {"torch_dtype": "auto"}:
        model = libmoe.from_pretrained(folder, use_cache=False, **options)
        assert expert_bytes(model) == want and not model.config.use_cache


def test_adapters_train_and_load_in_stock_peft(folder, device, tmp_path):
    ours, eager = map(with_adapters, load_both(folder, device))
    tokens = tiny.tokens(device=device)
    assert "2 x LoRA on down_proj, at its low rank" in str(libmoe.patch(ours))
    got = step(ours, tokens)
    assert sum("experts" in name for name in got) == 2 * 2 * 2
    tiny.assert_same_tensors(got, step(eager, tokens), bound(device))

    torch.optim.SGD([p for p in ours.parameters() if p.requires_grad], lr=0.1).step()
    ours.save_pretrained(tmp_path / "adapter")
    trained = ours(tokens).logits.float()
    assert (trained - got["logits"]).norm() > 0.1 * trained.norm()
    packed, stock = (
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        for model in load_both(folder, device)
    )
    libmoe.patch(packed)
    assert torch.equal(packed(tokens).logits.float(), trained)
    tiny.assert_same_tensors({"": trained}, {"": stock(tokens).logits.float()}, bound(device))


def test_the_manual(folder):
    assert run_examples("checkpoints.md", folder=folder).answer.shape[1] > 4
    assert run_examples("quantised.md").b.grad.any()


def test_trainer(folder, tmp_path):
    model = with_adapters(libmoe.from_pretrained(folder, dtype=torch.bfloat16))
    libmoe.patch(model)
    data = 4 * [{"input_ids": row, "labels": row} for row in tiny.tokens()]
    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=6,
        learning_rate=1e-2,
        gradient_checkpointing=True,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]


def test_an_update_is_never_added_to_codes(folder):
    model = with_adapters(libmoe.from_pretrained(folder, dtype=torch.float32))
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match=r"call libmoe\.patch"):
        model(tiny.tokens())


def test_offloaded(folder, tmp_path):
    places = {"model.layers.1": "disk"}
    places |= dict.fromkeys(
        ["lm_head", "model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    offloaded = libmoe.from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    tokens = tiny.tokens()
    with torch.no_grad():
        assert torch.equal(offloaded(tokens).logits, libmoe.from_pretrained(folder)(tokens).logits)


def test_bad_checkpoints_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if not ("experts" in name and "scale" in name)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="which it lacks"):
        libmoe.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "hqq"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(NotImplementedError, match="hqq"):
        libmoe.from_pretrained(folder)


def test_transformers_own_fp8_experts(device):
    models = [tiny.causal_model(num_hidden_layers=1) for _ in range(2)]
    ours, eager = (model.model.layers[0].mlp for model in models)
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    replace_with_fp8_linear(models[0], [], config, pre_quantized=True)
    for name in "gate_up_proj", "down_proj":
        packed, values = fp8(*getattr(eager.experts, name).shape)
        setattr(eager.experts, name, torch.nn.Parameter(values))
        setattr(ours.experts, name, torch.nn.Parameter(packed.weight))
        setattr(ours.experts, f"{name}_scale_inv", torch.nn.Parameter(packed.scales))
    assert "1 x FP8Experts\n" in str(libmoe.patch(models[0]))
    x, ids = torch.randn(9, 64).half(), torch.rand(9, 16).topk(3).indices
    got = ours.experts.to(device)(*(t.to(device) for t in (x, ids, torch.ones(9, 3))))
    want = eager.experts(x.float(), ids, torch.ones(9, 3))
    tiny.assert_same_tensors({"y": got.cpu().float()}, {"y": want}, 2e-3)


@pytest.mark.parametrize("kind", ["partial blocks", "bytes for scales", "whole", "fp4"])
def test_other_forms_of_transformers_fp8_experts(kind):
    encode, block = {
        "partial blocks": (stored.fp8(), (128, 128)),
        "bytes for scales": (stored.fp8((32, 32), torch.uint8), (32, 32)),
        "whole": (stored.fp8((999, 999)), None),
        "fp4": (stored.mxfp4, (128, 128)),
    }[kind]
    models = [tiny.causal_model(num_hidden_layers=1, moe_intermediate_size=192) for _ in range(2)]
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    replace_with_fp8_linear(models[0], [], config, pre_quantized=True)
    ours, eager = (model.model.layers[0].mlp.experts for model in models)
    for name, parts in ("gate_up_proj", 2), ("down_proj", 1):
        weight = getattr(eager, name)
        matrices = weight.detach().view(16 * parts, -1, weight.shape[2])
        encoded = [encode("x.weight", matrix) for matrix in matrices]
        codes, scales, values = (
            torch.cat(each).unflatten(0, (16, -1))
            for each in zip(
                *[(*tensors.values(), value) for tensors, value in encoded], strict=True
            )
        )
        weight.data = values
        setattr(ours, name, torch.nn.Parameter(codes, False))
        setattr(ours, f"{name}_scale_inv", torch.nn.Parameter(scales, False))
    assert "1 x FP8Experts\n" in str(libmoe.patch(models[0]))
    operands = torch.randn(9, 64), torch.rand(9, 16).topk(3).indices, torch.ones(9, 3)
    tiny.assert_same_tensors({"y": ours(*operands)}, {"y": eager(*operands)})


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4", "nemotron_h"])
def test_plain_weights_take_the_low_rank_path(family, monkeypatch):
    targets = [*TARGETS, "experts.up_proj"]
    ours, eager = (tiny.causal_model(family) for _ in range(2))
    models, tokens = [], tiny.tokens()
    for model in ours, eager:
        torch.manual_seed(1)
        first, second = (
            peft.LoraConfig(r=r, target_modules=[], target_parameters=targets) for r in (2, 3)
        )
        model = peft.get_peft_model(model, first)
        model.add_adapter("second", second)
        model.base_model.set_adapter(["default", "second"])
        models.append(tiny.randomize(model))
    ours, eager = models
    libmoe.patch(ours)
    want = step(eager, tokens)
    with eager.disable_adapter():
        want_bare = eager(tokens, use_cache=False).logits
    monkeypatch.delattr(parametrize, "register_parametrization")  # how PEFT adds a full update
    with Spy() as spy:
        tiny.assert_same_tensors(step(ours, tokens), want)
    assert "experts_backward" in spy.names
    with ours.disable_adapter():
        tiny.assert_same_tensors({"": ours(tokens, use_cache=False).logits}, {"": want_bare})
    ours.merge_adapter()
    tiny.assert_same_tensors({"": ours(tokens, use_cache=False).logits}, {"": want["logits"]})
