"""Whole models: one trained here, and a pretrained one."""

import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import libmoe
from manual import DOCS
from reference import assert_near
from spy import Spy

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_training_follows_eagers_loss_curve():
    eager, ours = runpy.run_path(DOCS / "examples/train.py")["main"]([], "cpu")
    assert eager[-20:].mean() < 0.6 * eager[0]
    assert (ours - eager)[:10].abs().max() < 1e-4
    # Sooner or later a near-tie sends one token elsewhere, and from then on the runs drift.
    assert (ours - eager).view(-1, 20).mean(1).abs().max() < 0.05


@pytest.mark.large
def test_pretrained_granite_gives_eagers_logits_and_text():
    try:
        tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    except OSError:
        pytest.skip(f"{GRANITE} could not be downloaded")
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
