"""Backward in several calls: the bits of a single one, in less memory."""

import weakref
from functools import partial

import pytest
import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

import libmoe
from libmoe import _device, _staging
from reference import assert_near, make_experts, make_layer
from spy import Spy

ALWAYS = {"cpu": 0, "cuda": 0}


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(_staging, "STAGED_FROM", ALWAYS)


@pytest.fixture
def calls(monkeypatch):
    """The gradients that each backward call of the library was asked for."""
    made, run = [], _device.Device.run

    def note(device, entry, args, outputs, grads=None, *rest):
        if grads is not None:
            made.append({name for name, value in grads.items() if value is not None})
        return run(device, entry, args, outputs, grads, *rest)

    monkeypatch.setattr(_device.Device, "run", note)
    return made


def gradients(y, tensors, **options):
    learners = [t for t in tensors.values() if t.requires_grad]
    d_y = torch.arange(y.numel(), device=y.device).sin().view_as(y).to(y.dtype)
    return torch.autograd.grad(y, learners, d_y, **options)


def plain(device, run=libmoe.experts, frozen=(), **options):
    tensors = make_experts(device, torch.bfloat16, bias=True)
    for name in frozen:
        tensors[name].requires_grad_(False)
    return gradients(run(**tensors, **options), tensors)


def apart(device):
    tensors = make_experts(device, torch.float16)
    return gradients(
        libmoe.experts(**tensors | {"gate_up": tensors["gate_up"].chunk(2, 1)}), tensors
    )


def adapted(device):
    tensors, weights = make_experts(device, torch.bfloat16, H=64, width=32), {}
    for name in "gate_up", "down":
        count, outputs, inputs = (base := tensors.pop(name).detach()).shape
        a, b = (base.new_empty(count, *s).normal_() for s in ((8, inputs), (outputs, 8)))
        tensors |= {f"{name}.a": a.requires_grad_(), f"{name}.b": b.requires_grad_()}
        weights[name] = libmoe.LoRA(libmoe.quantize(base, "mxfp4"), a, b)
    y = libmoe.experts(tensors["x"], tensors["ids"], tensors["weights"], **weights)
    return gradients(y, tensors)


def into_sums(device):
    tensors = make_experts(device, torch.bfloat16, bias=True)
    sums = tuple(torch.ones_like(tensors[n], dtype=torch.float32) for n in ("gate_up", "down"))
    libmoe.experts(**tensors, accumulate_into=sums).square().sum().backward()
    return sums, [t.grad for t in tensors.values()]


def into_grads(device):
    tensors = make_experts(device, torch.bfloat16, bias=True)
    for tensor in tensors["gate_up"], tensors["down"]:
        tensor.grad = torch.ones_like(tensor)
    libmoe.set_fused_accumulation(True)
    try:
        libmoe.experts(**tensors).square().sum().backward()
    finally:
        libmoe.set_fused_accumulation(False)
    return [t.grad for t in tensors.values()]


def retained(device):
    tensors = make_experts(device)
    y = libmoe.experts(**tensors)
    both = gradients(y, tensors, retain_graph=True), gradients(y, tensors)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(y, tensors)
    return both


def recomputed(device, reentrant):
    tensors = make_experts(device)
    y = checkpoint(libmoe.experts, *tensors.values(), use_reentrant=reentrant)
    y.square().sum().backward()
    return [t.grad for t in tensors.values()]


def whole_layer(x, router, gate_up, down):
    shared = libmoe.SharedExpert(gate_up[0], down[0], gate=router[:1])
    y, routing = libmoe.layer(x, router, gate_up, down, 2, shared=shared, return_routing=True)
    return y + libmoe.z_loss(routing.logits)


def layer(device):
    tensors = make_layer(device)
    return gradients(whole_layer(**tensors), tensors)


def exported(device):
    module, x = libmoe.MoE(32, 16, 4, 2).to(device), torch.randn(5, 32, device=device)
    program = torch.export.export(module, (x,)).module()
    return gradients(program(x), dict(program.named_parameters()))


STEPS = {  # and how many calls each makes
    "plain": (plain, 3),
    "frozen": (partial(plain, frozen=("gate_up", "down")), 2),
    "only down": (partial(plain, frozen=("x", "gate_up", "gate_up_bias")), 1),
    "on input": (partial(plain, weight_on_input=True), 2),
    "apart": (apart, 3),
    "adapted": (adapted, 2),
    "into sums": (into_sums, 2),
    "into grads": (into_grads, 2),
    "retained": (retained, 6),
    "checkpoint": (partial(recomputed, reentrant=False), 3),
    "reentrant checkpoint": (partial(recomputed, reentrant=True), 3),
    "layer": (layer, 3),  # and the z-loss
    "exported": (exported, 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_bits_are_those_of_one_call(device, name, calls, monkeypatch):
    step, count = STEPS[name]
    want = step(device)
    assert not any("d_z" in call for call in calls)
    calls.clear()
    monkeypatch.setattr(_staging, "STAGED_FROM", ALWAYS)
    torch.manual_seed(0)
    torch.testing.assert_close(step(device), want, rtol=0, atol=0)
    assert len(calls) == count


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_one_compiled_graph_has_the_stages_for_every_token_count(device, calls, monkeypatch):
    def block(x, router, gate_up, down):
        weights, ids = libmoe.route(x[:, : len(down)], 2)
        return libmoe.experts(whole_layer(x, router, gate_up, down), ids, weights, gate_up, down)

    monkeypatch.setattr(_staging, "STAGED_FROM", {device.type: 1 << 40})
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # which spares a C++ compiler
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in 37, 60:
        tensors = make_layer(device, T=tokens)
        torch._dynamo.mark_dynamic(tensors["x"], 0)
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            got = gradients(compiled(**tensors), tensors)
        for grad, want in zip(got, gradients(block(**tensors), tensors), strict=True):
            assert_near(grad, want, 1e-5)
    assert sum("d_z" in call for call in calls) == 2 * (3 + 2)


@pytest.mark.parametrize("retain", [False, True])
def test_z_is_freed_after_the_first_call(device, staged, retain, monkeypatch):
    tensors, saved, alive = make_experts(device), [], []
    run = _device.Device.run

    def note(*arguments):
        alive.extend(storage() is not None for storage in saved)
        if (result := run(*arguments)) is not None:
            saved.append(weakref.ref(result.untyped_storage()))
        return result

    monkeypatch.setattr(_device.Device, "run", note)
    gradients(libmoe.experts(**tensors), tensors, retain_graph=retain)
    assert alive == [True, retain, retain]


def peak_of(step, device):
    """Bytes, by the allocator's own count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


def test_the_peak_beyond_the_results_is_d_z(device, monkeypatch):
    """In one call it is z, d_z and the rows of d_x."""
    monkeypatch.setenv("MOE_CPU_POOL", "0")
    monkeypatch.setattr(libmoe._cpu_pool, "LARGE", 0)  # or a thread keeps its workspace
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # each takes megabytes of that
    tensors = make_experts(device, torch.bfloat16, T=1024, H=256, width=96, E=128, k=2)
    d_y, learners = torch.randn_like(tensors["x"]), [t for t in tensors.values() if t.requires_grad]
    z, rows, results = 2048 * 192 * 2, 2048 * 256 * 2, sum(t.nbytes for t in (d_y, *learners))

    def step():
        y = libmoe.experts(**tensors)
        return y, torch.autograd.grad(y, learners, d_y)

    assert peak_of(step, device) - results >= 2 * z + rows
    monkeypatch.setattr(_staging, "STAGED_FROM", ALWAYS)
    assert z <= peak_of(step, device) - results < 1.2 * z


def test_opcheck(device, staged):
    with Spy() as spy:
        plain(device)
        layer(device)
    first_calls = {op: args for op, args, _ in spy.calls if "_d_z_" in op.name()}
    assert len(first_calls) == 4
    for op, args in first_calls.items():
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)
        # The rows of d_z that belong to absent slots are never written, so cannot compare.
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
