"""Whole models: one trained here, and a pretrained one."""

import math
import runpy
from pydoc_data.topics import topics

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import libmoe
from manual import DOCS, run_examples
from published import ROUND_TO_NEAREST
from reference import assert_near
from spy import Spy

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_training_follows_eagers_loss_curve():
    eager, ours = runpy.run_path(DOCS / "examples/train.py")["main"]([], "cpu")
    assert eager[-20:].mean() < 0.6 * eager[0]
    assert (ours - eager)[:10].abs().max() < 1e-4
    # Sooner or later a near-tie sends one token elsewhere, and from then on the runs drift.
    assert (ours - eager).view(-1, 20).mean(1).abs().max() < 0.05


def granite_tokenizer():
    try:
        return AutoTokenizer.from_pretrained(GRANITE)
    except OSError:
        pytest.skip(f"{GRANITE} could not be downloaded")


@pytest.mark.large
def test_pretrained_granite_gives_eagers_logits_and_text():
    tokenizer = granite_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    chat = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer():
        with torch.no_grad(), Spy() as spy:
            logits = model(**prompt).logits[0]
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=32)
        return logits, tokenizer.decode(tokens[0]), set(spy.names)

    want, text, _ = answer()
    switches = {
        frozenset(["experts"]): lambda: model.set_experts_implementation("libmoe"),
        frozenset(["experts", "route"]): lambda: libmoe.patch(model),
    }
    for operators, switch in switches.items():
        switch()
        logits, *rest = answer()
        assert rest == [text, operators]
        assert_near(logits, want, 1e-4)
    del switches, switch
    model = libmoe.from_pretrained(GRANITE, dtype=torch.float32)
    assert answer()[1:] == (text, {"experts"})


def prose(tokenizer, rows, length):
    """English that comes with Python: the first topics of its language reference."""
    text = "\n".join(topics[name] for name in sorted(topics)[:12])
    return torch.tensor(tokenizer(" ".join(text.split())).input_ids[: rows * length]).view(rows, -1)


def perplexity(model, tokens):
    with torch.no_grad():
        losses = [model(row, labels=row, use_cache=False).loss for row in tokens.split(1)]
    return torch.stack(losses).mean().exp().item()


@pytest.mark.large
@pytest.mark.parametrize("format", [None, *ROUND_TO_NEAREST])
def test_granite_quantised_as_it_loads_is_as_good_as_round_to_nearest(format):
    """Prints the table of docs/performance.md."""
    tokens = prose(granite_tokenizer(), 8, 512)
    model = libmoe.from_pretrained(GRANITE, quantize=format, dtype=torch.float32)
    size = sum(p.nbytes for name, p in model.named_parameters() if "experts" in name)
    size //= 1 if format else 2  # the checkpoint is bf16
    ours = perplexity(model, tokens)
    print(f"\n{format}: {size / 2**20:.0f} MiB of experts, perplexity {ours:.3f}")
    if format:
        model = libmoe.from_pretrained(GRANITE, dtype=torch.float32)
        encode = ROUND_TO_NEAREST[format]()[0]
        for name, stack in model.state_dict().items():
            for matrix in stack if "experts" in name else ():
                matrix.copy_(encode("weight", matrix)[1])
        print(f"compressed-tensors: {(theirs := perplexity(model, tokens)):.3f}")
        assert abs(ours / theirs - 1) < 0.01


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:transformers' own loader may misread")
def test_granite_is_fine_tuned_merged_and_saved_as_the_manual_says(tmp_path):
    pytest.importorskip("trl")
    tokenizer = granite_tokenizer()
    tokens = prose(tokenizer, 2, 64)
    texts = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": tokens.tolist()})
    settings = {"output_dir": tmp_path, "max_steps": 6, "learning_rate": 1e-3, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"save_strategy": "no", "report_to": "none"}
    folders = {name: tmp_path / name for name in ("adapter_folder", "merged_folder")}
    page = run_examples("fine-tuning.md", name=GRANITE, texts=texts, settings=settings, **folders)
    losses = [entry["loss"] for entry in page.trainer.state.log_history if "loss" in entry]
    del page

    def loss(model):
        return math.log(perplexity(model, tokens))

    base = libmoe.from_pretrained(GRANITE, quantize="nvfp4", dtype=torch.float32)
    before = loss(base)
    adapted = peft.PeftModel.from_pretrained(base, folders["adapter_folder"])
    trained = loss(adapted)
    load = AutoModelForCausalLM.from_pretrained
    stock = loss(
        load(folders["merged_folder"], dtype=torch.float32, experts_implementation="eager")
    )
    packed = libmoe.merge_adapters(adapted, requantize=True)
    packed.save_pretrained(tmp_path / "packed")
    requantised = loss(packed)
    print(f"\n{losses=} {before=:.3f} {trained=:.3f} {stock=:.3f} {requantised=:.3f}")
    assert losses[-1] < 0.5 * losses[0] and trained < 0.5 * before
    assert abs(stock - trained) < 0.02 and requantised < 0.5 * before
    assert loss(libmoe.from_pretrained(tmp_path / "packed")) == requantised
