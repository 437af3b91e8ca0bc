"""Every transformers model that uses the experts interface, against its own eager code."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from transformers.models.switch_transformers import modeling_switch_transformers as switch

import libmoe
import tiny
from libmoe._transformers.routers import ROUTERS
from reference import assert_near
from spy import Spy

# The rest differ from these only in code that is not libmoe's, and run on the CPU alone.
ON_EVERY_DEVICE = ["deepseek_v3", "deepseek_v4", "gemma4", "gpt_oss", "nemotron_h", "qwen3_moe"]
# The library lacks these families' activations, or they have a norm after each expert.
UNFUSED = ["bailing_hybrid", "ergo", "inkling2", "inkling2_loop", "muse_spark", "step3p7"]

pytestmark = pytest.mark.filterwarnings("ignore:libmoe runs .* with its own activation")


def step(model, tokens):
    output = model(tokens, use_cache=False)[0]
    torch.manual_seed(1)
    model.zero_grad()
    output.backward(torch.randn_like(output))
    return {"output": output.detach(), **tiny.gradients(model)}


def operators(model, tokens):
    with Spy() as spy, torch.no_grad():
        model(tokens, use_cache=False)
    return spy.names


def check_family(family, device):
    model, tokens = tiny.text_model(family).to(device), tiny.tokens(device=device)
    for module in model.modules():
        if hasattr(module, "is_concatenated") and hasattr(module, "limit"):
            module.limit = 1.0  # so that z reaches the clamp
    want = step(model, tokens)
    model.set_experts_implementation("libmoe")
    names = set(operators(model, tokens)) - {"activation"}
    assert names == ({"plan", "gemm", "combine"} if family in UNFUSED else {"experts"})
    tiny.assert_same_tensors(step(model, tokens), want)

    changes = libmoe.patch(model)
    routers = [name for name, kind in changes.changed.items() if kind in ROUTERS]
    assert len(routers) == sum(type(module).__name__ in ROUTERS for module in model.modules())
    if routers:
        assert "route" in operators(model, tokens)
        tiny.assert_same_tensors(step(model, tokens), want)


@pytest.mark.parametrize("family", tiny.families())
def test_family(family):
    check_family(family, "cpu")


@pytest.mark.parametrize("family", ON_EVERY_DEVICE)
def test_family_on_a_gpu(gpu, family):
    check_family(family, gpu)


def test_llama4(device):
    model, tokens = tiny.text_model("llama4").to(device), tiny.tokens(device=device)
    want = step(model, tokens)
    assert "2 x Llama4TextExperts" in str(libmoe.patch(model))
    assert operators(model, tokens).count("experts") == 2
    tiny.assert_same_tensors(step(model, tokens), want)


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h", "llama4"])
@pytest.mark.parametrize("act_fn", ["gelu", "gelu_new", "quick_gelu", "relu", "mish", "gelu_10"])
def test_other_activations(family, act_fn):
    name = "mlp_hidden_act" if family == "nemotron_h" else "hidden_act"
    model, tokens = tiny.text_model(family, **{name: act_fn}), tiny.tokens()
    want = step(model, tokens)
    libmoe.patch(model)
    assert ("gemm" in operators(model, tokens)) == (act_fn in ("mish", "gelu_10"))
    tiny.assert_same_tensors(step(model, tokens), want)


@pytest.mark.parametrize("where", ["instance", "subclass"])
def test_a_redefined_gate_is_called(where):
    def gate(self, z):
        return z[..., ::2].tanh() * z[..., 1::2]

    model, tokens = tiny.text_model("gpt_oss"), tiny.tokens()
    experts = model.layers[0].mlp.experts
    if where == "instance":
        experts._apply_gate = functools.partial(gate, experts)
    else:
        experts.__class__ = type("GptOssExperts", (type(experts),), {"_apply_gate": gate})
    want = step(model, tokens)
    assert "1 x GptOssExperts, with its own activation" in str(libmoe.patch(model))
    tiny.assert_same_tensors(step(model, tokens), want)


ROUTER_CASES = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": 32, "num_experts_per_tok": 8},
    "olmoe": {"num_experts": 64, "num_experts_per_tok": 8},
    "qwen2_moe": {"num_experts": 60, "num_experts_per_tok": 4},
    "qwen3_next": {"num_experts": 512, "num_experts_per_tok": 10},
    "qwen3_5_moe": {"num_experts": 256, "num_experts_per_tok": 8},
    "gpt_oss": {"num_local_experts": 32, "num_experts_per_tok": 4},
    "deepseek_v2": {
        **{"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3},
        **{"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    },
    "deepseek_v3": {
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
    },
    "glm4_moe": {"n_routed_experts": 160, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1},
    "deepseek_v4": {"n_routed_experts": 256, "mlp_layer_types": ["moe"] * 2},
    "nemotron_h": {"n_routed_experts": 512, "num_experts_per_tok": 22},
    "gemma4": {"num_experts": 128, "top_k_experts": 8},
}


@pytest.mark.parametrize("family", ROUTER_CASES)
def test_router_at_its_real_size(device, family):
    model = tiny.text_model(family, **ROUTER_CASES[family])
    theirs = next(m for m in model.modules() if type(m).__name__ in ROUTERS).to(device)
    ours = copy.deepcopy(theirs)
    assert libmoe.patch(ours).changed
    x = torch.randn(64, 64, device=device, requires_grad=True)
    d_weights = torch.randn(64, 512, device=device)
    results = []
    for router in (ours, theirs):
        first, weights, last = router(x)
        ids = first if last.is_floating_point() else last  # Granite's once came first
        ids, order = ids.sort()
        weights = weights.gather(1, order)
        grads = torch.autograd.grad(weights, [x, *router.parameters()], d_weights.gather(1, ids))
        results.append((ids, weights, *grads))
    assert torch.equal(results[0][0], results[1][0])
    for got, want in zip(results[0][1:], results[1][1:], strict=True):
        assert_near(got, want, 1e-5)


def test_deepseek_router_in_bf16_keeps_fp32_logits(device):
    theirs = tiny.text_model("deepseek_v3").layers[0].mlp.gate.to(device, torch.bfloat16)
    ours = copy.deepcopy(theirs)
    libmoe.patch(ours)
    x = torch.randn(2, 32, 64, device=device, dtype=torch.bfloat16)
    got, want = ours(x), theirs(x)
    assert [t.dtype for t in got] == [t.dtype for t in want]
    assert_near(got[0], want[0], 1e-5)
    assert torch.equal(got[2].sort().values, want[2].sort().values)


def test_switch_router(device):
    config = switch.SwitchTransformersConfig(d_model=64, num_experts=8, expert_capacity=64)
    router = switch.SwitchTransformersTop1Router(config).to(device).eval()
    x = torch.randn(64, 64, device=device, requires_grad=True)
    want, one_hot = sorted(router(x)[:2], key=torch.is_floating_point, reverse=True)
    weights, ids = libmoe.route(router.classifier(x), 1, renormalize=False)
    assert torch.equal(ids.flatten(), one_hot.argmax(-1).flatten())
    assert_near(weights, want, 1e-5)
    assert_near(*(torch.autograd.grad(w.sum(), x)[0] for w in (weights, want)), 1e-5)


@pytest.mark.parametrize("imports", ["libmoe", "transformers.integrations.moe, libmoe"])
def test_registration_in_either_import_order(imports):
    code = f"""
import sys, {imports}
assert {imports == "libmoe"} == ("transformers" not in sys.modules)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "libmoe" in ALL_EXPERTS_FUNCTIONS
"""
    subprocess.run([sys.executable, "-c", code], check=True)
