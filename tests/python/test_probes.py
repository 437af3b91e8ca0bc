"""transformers' code may change under its names. These tests change it as a later version might."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.integrations import finegrained_fp8, moe

import libmoe
import reference
import tiny
from spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore:libmoe runs .* with its own activation")


def rewrite(monkeypatch, kind, name, body):
    """`body` makes the new method from the old one, whose names it takes."""
    old = getattr(kind, name)
    method = functools.wraps(old)(body(old))
    monkeypatch.setattr(kind, name, method)


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "is_concatenated"))


def operands(device="cpu"):
    x = 8 * torch.randn(9, 64, device=device)
    return x.requires_grad_(), reference.random_ids(9, 16, 3, device), torch.rand_like(x[:, :3])


def results(run, inputs):
    y = run(*inputs)
    return {"y": y, "d_x": torch.autograd.grad(y.square().sum(), inputs[0])[0]}


def assert_as_eager(experts, run=None):
    inputs = operands(experts.down_proj.device)
    experts.config._experts_implementation = "eager"
    want = results(experts, inputs)
    experts.config._experts_implementation = "libmoe"
    tiny.assert_same_tensors(results(experts if run is None else run, inputs), want)


def clamp_after(self, z):
    gate, up = z.chunk(2, -1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def soft_cap(self, z):
    gate, up = z.chunk(2, -1)
    return self.act_fn(gate) * (up / self.limit).tanh() * self.limit


def clamp_far_out(self, z):
    gate, up = z.chunk(2, -1)
    return (self.act_fn(gate) * up).clamp(max=60000.0)


def straight_through(self, z):
    gate, up = z.chunk(2, -1)
    gate = gate + (gate.clamp(max=self.limit) - gate).detach()
    return self.act_fn(gate) * up.clamp(-self.limit, self.limit)


def from_the_config(self, z):
    gate, up = z.chunk(2, -1)
    return self.act_fn(gate) * up * self.config.swiglu_limit * 2


def by_default(self, z):
    gate, up = z.chunk(2, -1)
    return self.act_fn(gate) * up * getattr(self, "num_experts", 1)


def no_clamp(self, z):
    gate, up = z.chunk(2, -1)
    return F.gelu(gate) * up


GATES = [clamp_after, soft_cap, clamp_far_out, straight_through, from_the_config, by_default]


def with_gate(monkeypatch, gate):
    experts = experts_of(tiny.text_model("deepseek_v4"))
    twin = types.FunctionType(gate.__code__, globals())
    rewrite(monkeypatch, type(experts), "_apply_gate", lambda _: twin)
    return experts


@pytest.mark.parametrize("gate", [*GATES, no_clamp])
def test_a_gate_is_known_by_what_it_computes(monkeypatch, gate):
    experts = with_gate(monkeypatch, gate)
    assert_as_eager(experts)
    assert ("its own activation" in str(libmoe.patch(experts))) == (gate is not no_clamp)


@pytest.mark.parametrize("gate", [clamp_after, no_clamp])
@pytest.mark.parametrize("dynamic", [None, True])
def test_the_first_call_may_be_compiled(monkeypatch, gate, dynamic):
    experts = with_gate(monkeypatch, gate)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for experts.limit in 0.7, 1.9, 2.3:
        assert_as_eager(experts, compiled)


def test_a_compiled_gate_follows_its_settings():
    experts = experts_of(tiny.text_model("gpt_oss"))
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for experts.limit, experts.alpha in (0.7, 1.702), (1.9, 1.1), (2.3, 1.3):
        assert_as_eager(experts, compiled)


def test_the_first_call_may_be_captured(gpu, monkeypatch):
    experts = with_gate(monkeypatch, no_clamp).to(gpu)
    inputs = operands(gpu)
    with torch.no_grad():
        want = experts(*inputs)
        experts.config._experts_implementation = "libmoe"
        libmoe.experts(*inputs, experts.gate_up_proj, experts.down_proj)  # opens the device
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = experts(*inputs)
    graph.replay()
    tiny.assert_same_tensors({"y": got}, {"y": want})


def test_a_probe_leaves_no_trace():
    experts = experts_of(tiny.causal_model("gpt_oss", "libmoe"))
    inputs, state = operands(), torch.get_rng_state()
    experts.limit = 1.21
    results(functools.partial(checkpoint, experts, use_reentrant=False), inputs)
    experts.limit = 1.22
    with torch.inference_mode(), torch.autocast("cpu"), Spy() as spy:
        experts(*inputs)
    assert spy.names == ["experts"] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("change", ["class", "instance", "hook", "another"])
def test_an_activation_that_changes_after_the_first_call(monkeypatch, change):
    experts = experts_of(tiny.text_model("qwen3_moe"))
    assert_as_eager(experts)
    if change == "class":
        rewrite(monkeypatch, type(experts.act_fn), "forward", lambda _: lambda _, z: z.tanh())
    elif change == "instance":
        experts.act_fn.forward = torch.tanh
    elif change == "hook":
        experts.act_fn.register_forward_hook(lambda _, __, a: 2 * a)
    else:
        experts.act_fn = torch.nn.PReLU(init=0.0)
        assert_as_eager(experts)
        experts.act_fn.weight.data.fill_(0.5)
    assert_as_eager(experts)


def test_kernels_from_the_hub_stand_for_their_modules():
    """transformers 5.27 puts them in by default, on a GPU."""
    model = tiny.text_model("qwen3_moe", num_hidden_layers=1)
    block = model.layers[0].mlp
    for module in block.gate, block.experts.act_fn:
        module.forward, module._kernel_repo = functools.partial(module.forward), "a repository"
    libmoe.patch(model)
    with Spy() as spy:
        model(tiny.tokens())
    assert spy.names == ["route", "experts"]


FP8_GATES = [
    {"mlp_gate_softcap": 2.0, "mlp_up_softcap": 3.0},
    {"swiglu_limit": 1.0, "limit_after_act": True},
    {"swiglu_limit": 1.0},
    {"swiglu_limit": 1.0, "swiglu_alpha": 1.5},
]


@pytest.mark.parametrize("settings", FP8_GATES, ids=lambda settings: "+".join(settings))
def test_the_gates_of_transformers_fp8_experts(settings):
    model = tiny.causal_model(num_hidden_layers=1)
    plain = experts_of(model)
    model.config.update(settings)
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    finegrained_fp8.replace_with_fp8_linear(model, [], config, pre_quantized=True)
    experts, inputs = experts_of(model), operands()
    for name in "gate_up_proj", "down_proj":
        codes = getattr(plain, name).detach().to(torch.float8_e4m3fn)
        scales = torch.ones(getattr(experts, f"{name}_scale_inv").shape)
        setattr(experts, name, torch.nn.Parameter(codes))
        setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(scales))
        getattr(plain, name).data = codes.float()
    model.config._experts_implementation = "libmoe"
    plain._apply_gate = experts._apply_gate
    want = results(functools.partial(moe.batched_mm_experts_forward, plain), inputs)
    tiny.assert_same_tensors(results(experts, inputs), want)


@pytest.mark.parametrize("flag", ["has_output_gain", "doubles"])
def test_an_unknown_flag_leaves_the_experts_to_transformers(monkeypatch, flag):
    monkeypatch.setitem(moe.use_experts_implementation.__kwdefaults__, "doubles", False)
    model = tiny.text_model("qwen3_moe")
    kind = type(experts_of(model))

    @moe.use_experts_implementation
    class Later(torch.nn.Module):
        def forward(self, *args):
            return kind.forward.__wrapped__(self, *args) * (2 if getattr(self, flag) else 1)

    experts = experts_of(model)
    experts.__class__ = Later
    setattr(experts, flag, False)
    assert not libmoe.patch(model).left
    setattr(experts, flag, True)
    with pytest.warns(UserWarning, match=f"Later has {flag}"):
        assert_as_eager(experts)
    assert f"left 1 x Later: it has {flag}" in str(libmoe.patch(model))
    if flag == "doubles":  # the decorator declares this one
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="Later has doubles"):
            assert_as_eager(experts, torch.compile(experts, backend="eager"))


def swapped(logits, weights, ids, router):
    return ids, weights, logits


def scaled(logits, weights, ids, router):
    return logits, weights * 1.001, ids


def capped(logits, weights, ids, router):
    weights, ids = logits.clamp(max=30).softmax(-1).topk(router.top_k)
    return logits, weights.to(logits.dtype), ids


def detached(logits, weights, ids, router):
    return logits, weights.detach(), ids


def noisy_in_training(logits, weights, ids, router):
    return logits, F.dropout(weights, 0.5, router.training), ids


def widened(logits, weights, ids, router):
    return logits.float(), weights, ids


def unchanged(logits, weights, ids, router):
    return logits, weights, ids


def longer(logits, weights, ids, router):
    return logits, weights, ids, ids


@pytest.mark.parametrize(
    "change", [swapped, scaled, capped, detached, noisy_in_training, widened, longer, unchanged]
)
def test_a_router_that_has_changed_is_left(monkeypatch, change):
    with torch.device("meta"):
        model = transformers.Qwen3MoeModel(tiny.make_config(transformers.Qwen3MoeConfig, ""))
    kind = type(model.layers[0].mlp.gate)
    rewrite(monkeypatch, kind, "forward", lambda old: lambda self, x: change(*old(self, x), self))
    changes = libmoe.patch(model)
    assert ("left 2 x Qwen3MoeTopKRouter: on a probe" in str(changes)) == (change is not unchanged)
    assert ("layers.0.mlp.gate" in changes.changed) == (change is unchanged)


@pytest.mark.parametrize("part", ["Llama4TextMoe", "Llama4TextExperts"])
def test_a_llama4_that_has_changed_is_left(monkeypatch, part):
    model = tiny.text_model("llama4")
    kind = getattr(transformers.models.llama4.modeling_llama4, part)
    rewrite(monkeypatch, kind, "forward", lambda old: lambda self, x: old(self, x.clamp(max=50)))
    changes = libmoe.patch(model)
    assert not changes.changed and "Llama4TextExperts: on a probe" in str(changes)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v4", "gemma4", "llama4"])
def test_patched_before_it_has_weights(family):
    eager, tokens = tiny.text_model(family), tiny.tokens()
    with torch.device("meta"):
        ours = type(eager)(type(eager.config).from_dict(eager.config.to_dict())).eval()
        changes = libmoe.patch(ours)
    assert len(changes.changed) == 4 and "own activation" not in str(changes)
    ours.to_empty(device="cpu").load_state_dict(eager.state_dict())
    for mine, theirs in zip(ours.buffers(), eager.buffers(), strict=True):
        mine.copy_(theirs)
    with Spy() as spy:
        tiny.assert_same_tensors(*({"y": m(tokens, use_cache=False)[0]} for m in (ours, eager)))
    assert spy.names == 2 * ["route", "experts"]


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4"])
def test_probes_do_not_depend_on_pytorchs_defaults(family):
    model = tiny.text_model(family)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    try:
        assert len(libmoe.patch(model).changed) == 4
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("where", ["instance", "method", "class", "block", "block's method"])
def test_patch_does_not_claim_what_another_library_runs(monkeypatch, where):
    """These are the ways in which Liger and its like take a model over."""

    def theirs(self, x, *_):
        return x

    model, tokens = tiny.text_model("qwen3_moe", num_hidden_layers=1), tiny.tokens()
    block = model.layers[0].mlp
    module = block if "block" in where else block.experts
    if where in ("instance", "block"):
        module.forward = types.MethodType(theirs, module)
    elif where == "class":
        block.experts = type("OtherExperts", (torch.nn.Module,), {"forward": theirs})()
    else:
        monkeypatch.setattr(type(module), "forward", theirs)
    changes = libmoe.patch(model)
    with Spy() as spy:
        model(tokens)
    assert "experts" not in spy.names
    assert "layers.0.mlp.experts" in changes.left.keys() - changes.changed.keys()


@pytest.fixture
def batch_invariant():
    libmoe.set_batch_invariant(True)
    yield
    libmoe.set_batch_invariant(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "deepseek_v3", "minimax_m2", "gemma4"],
)
def test_a_patched_block_is_batch_invariant(batch_invariant, device, family, dtype):
    model = tiny.text_model(family, hidden_size=512, num_hidden_layers=1).to(device, dtype)
    libmoe.patch(model)
    layer = model.layers[0]

    def run(x):
        if family in ("gemma4", "deepseek_v3"):  # their blocks also have a dense MLP
            block = layer if family == "gemma4" else layer.mlp
            _, weights, ids = (layer.router if family == "gemma4" else block.gate)(x)
            return block.experts(x, ids, weights)
        y = (layer.block_sparse_moe if family == "granitemoe" else layer.mlp)(x[None])
        return (y[0] if isinstance(y, tuple) else y)[0]

    x = torch.randn(40, 512, device=device, dtype=dtype)
    with torch.no_grad():
        assert torch.equal(torch.cat([run(token[None]) for token in x]), run(x))
