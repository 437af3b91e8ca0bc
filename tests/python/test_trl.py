"""Adapters that are added after loading, and the manual's recipes under TRL's own trainers."""

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.nn.utils import parametrize

import libmoe
import tiny
from manual import run_examples
from spy import Spy
from stored import FP8, fp8, write

LORA = {"r": 4, "target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


def step(model, tokens):
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits, **tiny.gradients(model)}


def adapt(model, how):
    torch.manual_seed(1)
    if how == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    else:
        model.add_adapter(peft.LoraConfig(**LORA))
    return tiny.randomize(model)


@pytest.mark.parametrize("how", ["peft", "transformers"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_later_adapters_need_no_patch(monkeypatch, family, how):
    ours, eager = (adapt(tiny.causal_model(family, name), how) for name in ("libmoe", "eager"))
    assert not any(type(m).__module__.startswith("libmoe") for m in eager.modules())
    want = step(eager, tokens := tiny.tokens())
    monkeypatch.delattr(parametrize, "register_parametrization")  # how PEFT adds a full update
    tiny.assert_same_tensors(step(ours, tokens), want)


def test_earlier_adapters_get_a_warning():
    model, tokens = adapt(tiny.causal_model(), "peft"), tiny.tokens()
    want = model(tokens).logits
    model.set_experts_implementation("libmoe")
    with pytest.warns(UserWarning, match=r"call libmoe\.patch"):
        tiny.assert_same_tensors({"": model(tokens).logits}, {"": want})


@pytest.mark.parametrize("family", ["jamba", "phimoe", "lfm2_moe", "hunyuan_v1_moe", "llama4"])
def test_patch_reports_every_router(family):
    changes = libmoe.patch(tiny.text_model(family))
    assert changes.left and all(name.endswith(("gate", "router")) for name in changes.left)


def test_the_recipes(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    checkpoint = write(tmp_path, tiny.causal_model(), fp8(), fp8(), FP8)
    checkpoint.load()
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, tiny.VOCABULARY))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(checkpoint.folder)
    lines = [" ".join(words[5 * i + 3 : 6 * i + 8]) for i in range(4)]
    settings = {"output_dir": tmp_path, "max_steps": 6, "learning_rate": 2e-2, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
    settings |= {"gradient_checkpointing": True, "save_strategy": "no", "report_to": "none"}

    texts = datasets.Dataset.from_dict({"text": lines})
    folders = {name: tmp_path / name for name in ("adapter_folder", "merged_folder")}
    page = run_examples(
        "fine-tuning.md", name=checkpoint.folder, texts=texts, settings=settings, **folders
    )
    losses = [entry["loss"] for entry in page.trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    stock = transformers.AutoModelForCausalLM.from_pretrained(page.merged_folder)
    adapted = libmoe.from_pretrained(page.adapter_folder, quantize="nvfp4")
    tiny.assert_same_tensors(*({"": m(checkpoint.tokens).logits} for m in (stock, adapted)))

    replay, replays = libmoe.replay_routing, []

    def counted_replay(model, routing):
        replays.append(routing)
        return replay(model, routing)

    monkeypatch.setattr(libmoe, "replay_routing", counted_replay)
    monkeypatch.delattr(parametrize, "register_parametrization")
    page = run_examples(
        "transformers.md",
        folder=str(checkpoint.folder),
        settings=settings,
        texts=texts,
        prompts=datasets.Dataset.from_dict({"prompt": lines}),
        reward=lambda completions, **_: [float(text.count("1")) for text in completions],
    )
    losses = [entry["loss"] for entry in page.sft.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    assert len(replays) == 1 + 6
    assert all(p.any() for name, p in page.grpo.model.named_parameters() if "lora_B" in name)

    # What GRPO replays lines up with its padded batch: an unchanged model chooses the same.
    batch = page.grpo._generate_and_score_completions([{"prompt": line} for line in lines])
    tokens, mask = (
        torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    with libmoe.record_routing(page.grpo.model) as routing, Spy() as spy:
        page.grpo.model(tokens, attention_mask=mask)
    real = mask[:, :-1].bool()
    assert "experts" in spy.names and not real.all()
    got, want = batch["routing"], torch.stack(routing, 2)[:, :-1]
    assert torch.equal(got[real].sort().values, want[real].sort().values)
