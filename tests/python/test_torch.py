"""The operators under PyTorch's own machinery."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import libmoe
import reference
from reference import assert_near, make_experts, make_layer
from spy import Spy


def everything(x, router, gate_up, down, gate_up_bias, down_bias):
    """Calls every operator, and returns a loss that needs them all."""
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    shared = libmoe.SharedExpert(gate_up[0], down[0], gate=router[:1])
    options = {"shared": shared, "capacity": x.shape[0] // 3, "return_routing": True}
    y, routing = libmoe.layer(x, router, gate_up, down, 2, **options, **biases)
    weights, ids = libmoe.route(routing.logits, 2, "sigmoid", bias=down_bias[:, 0])
    y = libmoe.experts(y, ids, weights, gate_up, down, activation="gpt_oss", **biases)
    plan = libmoe.plan(ids, 6)
    a = libmoe.activate(libmoe.grouped_linear(libmoe.dispatch(y, plan), gate_up, plan))
    rows = libmoe.grouped_linear(a, down, plan, down_bias, weights=weights)
    tables = [*plan.tile_maps(), *plan.align_blocks(4), libmoe.combine_product(rows, ids, y)]
    losses = libmoe.balance_loss(routing.logits, routing.counts, 2) + libmoe.z_loss(routing.logits)
    return libmoe.combine(rows, plan).square().mean() + losses, *tables


def train(function, tensors):
    loss, *rest = function(**tensors)
    return [loss, *rest, *torch.autograd.grad(loss, [*tensors.values()])]


def test_opcheck(device):
    with Spy() as spy:
        train(everything, make_layer(device, bias=True))
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("libmoe::")}
    registered = {name for name in registered if "_d_z_" not in name}  # see test_staging.py
    first_calls = {op.name(): (op, args) for op, args, _ in reversed(spy.calls)}
    counts = torch.arange(3, device=device)
    update = torch.ops.libmoe.update_bias.default
    first_calls[update.name()] = (update, (counts.float(), counts, 0.5))
    assert first_calls.keys() == registered
    for name, (op, args) in first_calls.items():
        learns = not name.endswith("backward")

        def leaf(t, learns=learns):
            return t.detach().requires_grad_(learns and t.requires_grad)

        args = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args)
        if name in ("libmoe::experts", "libmoe::layer"):
            args = (*args[:-1], False)  # the gaps in `saved` are never written, so cannot compare
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_token_count(device, backend, monkeypatch):
    # Probing the host for vector instructions takes Inductor longer than all the rest.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=backend)
    for tokens in (37, 60):
        tensors = make_layer(device, T=tokens, bias=True)
        torch._dynamo.mark_dynamic(tensors["x"], 0)
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            got = train(compiled, tensors)
        torch.testing.assert_close(got, train(everything, tensors), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype, compiled):
    tensors = make_experts(device, bias=True)
    run = torch.compile(libmoe.experts, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, dtype):
        y = (run if compiled else libmoe.experts)(**tensors)
    cast = {name: t if name in ("ids", "weights") else t.to(dtype) for name, t in tensors.items()}
    want = libmoe.experts(**cast)
    learners = [t for t in tensors.values() if t.requires_grad]
    got, want = ([t, *torch.autograd.grad(t, learners, y.detach())] for t in (y, want))
    assert [t.dtype for t in got] == [dtype] + 6 * [torch.float32]
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits_when_every_logit_ties(device, reentrant):
    def gradients(run):
        torch.manual_seed(0)
        tensors = make_layer(device, bias=True)
        tensors["router"].detach().zero_()
        operands = [tensors.pop(name) for name in ("x", "router", "gate_up", "down")]
        run(lambda *t: everything(*t, **tensors)[0], *operands).backward()
        return [t.grad for t in (*operands, *tensors.values())]

    plain = gradients(lambda function, *operands: function(*operands))
    assert all(grad.any() for grad in plain)
    recomputed = gradients(partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


def test_saved_tensors_may_move_to_any_address(device):
    def shift(t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)

    tensors = make_layer(device, bias=True)
    with torch.autograd.graph.saved_tensors_hooks(shift, lambda t: t):
        got = train(everything, tensors)
    torch.testing.assert_close(got, train(everything, tensors), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_holds_no_activation():
    tensors, seen = make_experts("cpu"), []

    def block(x):
        inner = x * 2
        seen.append(weakref.ref(inner))
        return libmoe.experts(**{**tensors, "x": inner})

    y = checkpoint(block, tensors["x"], use_reentrant=False)
    assert y.requires_grad and seen[0]() is None


def test_frozen_inputs_get_no_gradient_and_inference_saves_nothing(device):
    tensors = make_experts(device)
    with Spy() as spy:
        with torch.no_grad():
            libmoe.experts(**tensors)
        for name in ("gate_up", "down", "weights"):
            tensors[name].requires_grad_(False)
        libmoe.experts(**tensors).sum().backward()
    inference, forward, backward = (results for _, _, results in spy.calls)
    assert (len(inference), len(forward)) == (1, 2)
    assert [grad.shape for grad in backward] == [tensors["x"].shape]


def test_a_weight_changed_before_backward_is_noticed():
    tensors = make_experts("cpu")
    y = libmoe.experts(**tensors)
    tensors["down"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
def test_weight_gradients_accumulate_in_fp32(device, autocast):
    tensors = make_experts(device, torch.bfloat16, bias=True)
    wide = reference.widen(tensors)
    sums = tuple(torch.ones_like(tensors[n], dtype=torch.float32) for n in ("gate_up", "down"))
    for _ in range(2):
        d_y = torch.randn_like(tensors["x"])
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            y = libmoe.experts(**tensors, accumulate_into=sums)
        y.backward(d_y)
        reference.experts(**wide).backward(d_y.double())
    for name, total in zip(("gate_up", "down"), sums, strict=True):
        assert tensors[name].grad is None
        assert_near(total, 1 + wide[name].grad, 1e-2)
        assert_near(tensors[f"{name}_bias"].grad, wide[f"{name}_bias"].grad, 1e-2)
    with pytest.raises(Exception, match="accumulate_into: cannot be traced"):
        torch.compile(libmoe.experts, fullgraph=True)(**tensors, accumulate_into=sums)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_partial_backward_adds_only_to_the_sums_that_it_asks_for(device, autocast):
    tensors = make_experts(device)
    x, weights = tensors["x"], [tensors["gate_up"], tensors["down"]]
    sums = tuple(torch.zeros_like(weight) for weight in weights)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        wanted = torch.autograd.grad(libmoe.experts(**tensors).sum(), weights)
        loss = libmoe.experts(**tensors, accumulate_into=sums).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward(inputs=[x], retain_graph=True)
    assert not sums[0].any() and not sums[1].any()
    loss.backward(inputs=weights[:1], retain_graph=True)
    assert not sums[1].any()
    torch.autograd.grad(loss, weights[1], allow_unused=True)
    for total, want in zip(sums, wanted, strict=True):
        assert_near(total, want, 1e-2 if autocast else 1e-6)


def test_export():
    module, x = libmoe.MoE(32, 16, 4, 2), torch.randn(5, 32)
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    x = torch.randn(9, 32)
    assert torch.equal(program.module()(x), module(x))


def test_fp32_follows_pytorchs_tf32_switch(gpu, monkeypatch):
    x, weight = torch.randn(512, 512, device=gpu), torch.randn(512, 512, device=gpu)
    device = libmoe._device.find(x.device, "x")
    assert not device.gemm_flags(torch.float32)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert device.gemm_flags(torch.float32) == libmoe._C.MOE_ALLOW_TF32
    assert_near(libmoe.grouped_linear(x, weight, None), x.double() @ weight.double().T, 2e-3)
