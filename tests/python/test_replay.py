"""Recording and replaying routing, in every family."""

import copy

import numpy as np
import pytest
import torch

import libmoe
import tiny

pytestmark = pytest.mark.filterwarnings("ignore:libmoe runs .* with its own activation")

REFUSED = {"phimoe": "PhimoeTopKRouter", "ernie4_5_vl_moe": "Ernie4_5_VL", "inkling2_loop": "Loop"}


def step(model, tokens, **options):
    model.zero_grad()
    output = model(tokens, use_cache=False, **options)[0]
    return output, torch.linspace(-1, 1, output.numel(), device=output.device).view_as(output)


def finish(model, output, d_output):
    output.backward(d_output)
    return {"output": output.detach(), **copy.deepcopy(tiny.gradients(model))}


def watch_experts(model):
    """The ids that reach each call of an experts module, and their weights."""
    seen = []
    for module in model.modules():
        if hasattr(module, "is_concatenated"):
            module.register_forward_pre_hook(lambda _, args: seen.append(args[1:3]))
    return seen


def random_routing(like, experts=16):
    return [torch.rand(*ids.shape[:2], experts).topk(ids.shape[2]).indices for ids in like]


def record(model, tokens):
    with libmoe.record_routing(model) as routing:
        model(tokens, use_cache=False)
    return routing


@pytest.mark.parametrize("family", [*tiny.families(), "llama4"])
def test_family(family):
    model, tokens = tiny.text_model(family), tiny.tokens()
    if family in REFUSED:
        with pytest.raises(NotImplementedError, match=REFUSED[family]):
            record(model, tokens)
        return
    want, routing = finish(model, *step(model, tokens)), record(model, tokens)
    with libmoe.replay_routing(model, routing):
        tiny.assert_same_tensors(finish(model, *step(model, tokens)), want)

    other, seen = random_routing(routing), watch_experts(model)
    with libmoe.replay_routing(model, other):
        want = finish(model, *step(model, tokens))
    assert len(seen) == len(other) or family == "llama4"
    for (ids, weights), given in zip(seen, other, strict=False):
        assert torch.equal(ids, given.flatten(0, 1)) and (weights > 0).all()
    libmoe.patch(model)
    with libmoe.replay_routing(model, other), libmoe.record_routing(model) as again:
        tiny.assert_same_tensors(finish(model, *step(model, tokens)), want)
    assert torch.equal(torch.stack(again), torch.stack(other))


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
def test_the_router_gets_the_gradient_of_the_given_experts(device, family, is_patched):
    options = {"topk_method": "group_limited_greedy"} if family == "deepseek_v2" else {}
    ours, tokens = tiny.text_model(family, **options).to(device), tiny.tokens(device=device)
    by_hand, routing = copy.deepcopy(ours), random_routing(record(ours, tokens))
    for layer, given in zip(by_hand.layers, routing, strict=True):
        ids = given.flatten(0, 1).to(device)
        layer.mlp.gate.register_forward_hook(
            lambda _, __, out, ids=ids: (out[0], out[0].softmax(-1).gather(1, ids), ids)
        )
    if is_patched:
        libmoe.patch(ours)
    with libmoe.replay_routing(ours, routing):
        got = finish(ours, *step(ours, tokens))
    assert got["layers.0.mlp.gate.weight"].any()
    tiny.assert_same_tensors(got, finish(by_hand, *step(by_hand, tokens)))


GENERATION = {
    "cache": {},
    "no cache": {"use_cache": False},
    "static": {"cache_implementation": "static"},
    "chunks": {"prefill_chunk_size": 4},
    "drafts": {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("how", GENERATION)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_generate_with_padding(device, family, how):
    model = tiny.causal_model(family, "libmoe").to(device).eval()
    libmoe.patch(model)
    prompt = tiny.tokens(1 if how == "drafts" else 3, 3, device).repeat(1, 3)
    mask = torch.ones_like(prompt)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "min_new_tokens": 6, "max_new_tokens": 6, **GENERATION[how]}
    with libmoe.record_routing(model) as routing:
        tokens = model.generate(prompt, do_sample=False, **options)

    mask = torch.nn.functional.pad(mask, (0, 6), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with libmoe.record_routing(model) as want:
        model(tokens, **whole)
    for got, ids in zip(routing, want, strict=True):
        real = mask[:, :14].bool()
        assert torch.equal(got[:, :14][real].sort().values, ids[:, :14][real].sort().values)

    other = random_routing(routing)
    with libmoe.replay_routing(model, other):
        options |= {"return_dict_in_generate": True, "output_logits": True}
        result = model.generate(prompt, do_sample=False, **options)
        logits = model(result.sequences, **whole).logits[:, 8:-1]
    tiny.assert_same_tensors({"logits": torch.stack(result.logits, 1)}, {"logits": logits})


def test_generate_with_recurrent_layers():
    model = tiny.causal_model("qwen3_next", num_hidden_layers=4).eval()
    with libmoe.record_routing(model) as routing:
        tokens = model.generate(tiny.tokens(), min_new_tokens=4, max_new_tokens=4)
    want = record(model, tokens[:, :-1])
    assert torch.equal(torch.stack(routing).sort().values, torch.stack(want).sort().values)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_patched", [False, True])
def test_checkpointing_recomputes_with_each_pass_s_own_experts(device, is_patched, is_reentrant):
    model, tokens = tiny.causal_model().to(device).train(), tiny.tokens(device=device)
    if is_patched:
        libmoe.patch(model)
    first, second = (random_routing(record(model, tokens)) for _ in range(2))

    def run():
        outputs = [step(model, tokens)[0]]
        for routing in first, second:
            with libmoe.replay_routing(model, routing):
                outputs.append(step(model, tokens)[0])
        last, d_output = step(model, tokens)
        return finish(model, sum((i + 1) * y for i, y in enumerate([*outputs, last])), d_output)

    want = run()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    tiny.assert_same_tensors(run(), want)
    assert not any(m._forward_pre_hooks for m in model.modules())
    assert torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()
    with libmoe.record_routing(model) as routing:
        finish(model, *step(model, tokens))
    assert routing[0].shape == (2, 12, 3)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "uint64"])
def test_ids_from_elsewhere(dtype):
    model, tokens = tiny.causal_model(), tiny.tokens()
    routing = random_routing(record(model, tokens))
    whole = torch.stack(routing, 2).numpy().astype(dtype)
    forms = [routing, whole, torch.from_numpy(whole), whole.reshape(24, 2, 3)]
    forms.append([ids.reshape(24, 3) for ids in np.moveaxis(whole, 2, 0)])
    logits = []
    for form in forms:
        with libmoe.replay_routing(model, form):
            logits.append(model(tokens).logits)
    assert all(torch.equal(each, logits[0]) for each in logits)
    assert not torch.allclose(model(tokens).logits, logits[0])


def test_tokens_without_ids_are_routed_as_usual():
    model, tokens, mask = tiny.causal_model(), tiny.tokens(), torch.ones(2, 12)
    mask[0, :2] = 0
    with libmoe.record_routing(model) as routing:
        want = model(tokens, attention_mask=mask).logits
    ids = torch.stack(routing, 2)[:, :-1].clone()
    ids[0, :2], ids[1, 5] = 255, -1
    with libmoe.replay_routing(model, ids):
        assert torch.equal(model(tokens, attention_mask=mask).logits, want)


def test_a_compiled_model():
    model, tokens = tiny.causal_model(implementation="libmoe", num_hidden_layers=1), tiny.tokens()
    routing = random_routing(record(model, tokens))
    with libmoe.replay_routing(model, routing):
        want = model(tokens).logits
    model.model.layers[0].mlp.compile(backend="eager")
    model(tokens)
    with libmoe.replay_routing(model, routing):
        assert torch.equal(model(tokens).logits, want)


def test_refusals():
    model, tokens = tiny.causal_model(), tiny.tokens()
    want, ids = model(tokens).logits, torch.stack(record(model, tokens), 2)
    for routing, error, message in [
        (ids.float(), TypeError, "integers"),
        (ids[:, :, :1], ValueError, "2 MoE layers"),
        (ids[:1], ValueError, "1 sequences"),
        (ids[:, :5], ValueError, "5 positions"),
        (ids[..., :2], ValueError, "has 2 ids"),
        (ids + 1, ValueError, "id 16"),
    ]:
        with pytest.raises(error, match=message), libmoe.replay_routing(model, routing):
            model(tokens)
    with pytest.raises(ValueError, match="one batch"), libmoe.record_routing(model):
        model(tokens), model(tokens.flip(0))
    with pytest.raises(NotImplementedError, match="beam"), libmoe.record_routing(model):
        model.generate(tokens, num_beams=2, max_new_tokens=3)
    with pytest.raises(NotImplementedError, match="JetMoe"):
        record(tiny.causal_model("jetmoe"), tokens)
    assert torch.equal(model(tokens).logits, want)
