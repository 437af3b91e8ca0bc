"""`libmoe.MoE`, and through it every option of `libmoe.layer`."""

import pytest
import torch
import torch.nn.functional as F

import libmoe
import manual
import reference
import tiny
from reference import assert_near

OPTIONS = {
    "plain": {},
    "gpt-oss": {"activation": "gpt_oss", "bias": True, "router_bias": True},
    "qwen2": {"renormalize": False, "shared_intermediate": 40, "shared_gate": True, "bias": True},
    "deepseek-v3": {
        **{"score": "sigmoid", "selection_bias": True, "scale": 2.5},
        **{"groups": 4, "keep_groups": 2, "shared_intermediate": 24},
    },
    "llama-4": {"score": "sigmoid", "renormalize": False, "weight_on_input": True},
    "switch": {"activation": "relu", "renormalize": False, "capacity_factor": 0.75},
}


def by_hand(moe, x, options):
    """From the primitives that the other tests check, and plain PyTorch."""
    logits = F.linear(x, moe.router, moe.router_bias)
    _, ids = libmoe.route(
        logits,
        3,
        moe.score,
        bias=moe.selection_bias,
        groups=moe.groups,
        keep_groups=moe.keep_groups,
    )
    weights = reference.route_weights(logits, ids, moe.score, moe.renormalize, moe.scale)
    counts = ids.flatten().bincount(minlength=8)
    if "capacity_factor" in options:  # 0.75 * 36 * 3 / 8, rounded up
        ids = ids.where(libmoe.plan(ids, 8, capacity=11).slot_to_row >= 0, -1)
    activation = options.get("activation", "swiglu")
    parameters = (moe.gate_up, moe.down, moe.gate_up_bias, moe.down_bias)
    y = reference.experts(x, ids, weights, *parameters, activation, moe.weight_on_input)
    if moe.shared_down is not None:
        a = reference.activate(F.linear(x, moe.shared_gate_up, moe.shared_gate_up_bias))
        shared = F.linear(a, moe.shared_down, moe.shared_down_bias)
        y = y + shared * (1 if moe.shared_gate is None else F.linear(x, moe.shared_gate).sigmoid())
    losses = libmoe.balance_loss(logits, counts, 3, moe.score) + libmoe.z_loss(logits)
    return y, losses, counts


@pytest.mark.parametrize("name", OPTIONS)
def test_output_losses_and_gradients(device, name):
    options = OPTIONS[name]
    moe = tiny.randomize(libmoe.MoE(32, 24, 8, 3, device=device, **options)).double()
    x = torch.randn(4, 9, 32, device=device, dtype=torch.float64, requires_grad=True)
    y, statistics = moe(x, statistics=True)
    want, losses, counts = by_hand(moe, x.flatten(0, 1), options)
    assert torch.equal(y, moe(x)) and torch.equal(statistics.counts, counts)
    assert_near(y.flatten(0, 1), want, 1e-12)
    ours = y.square().sum() + statistics.balance_loss + statistics.z_loss
    grads = (
        torch.autograd.grad(t, [x, *moe.parameters()]) for t in (ours, want.square().sum() + losses)
    )
    for got, expected in zip(*grads, strict=True):
        assert_near(got, expected, 1e-12)


def test_a_loss_alone_reaches_the_router(device):
    moe, x = libmoe.MoE(32, 24, 8, 3, device=device), torch.randn(20, 32, device=device)
    moe(x, statistics=True)[1].z_loss.backward()
    (want,) = torch.autograd.grad(F.linear(x, moe.router).logsumexp(1).square().mean(), moe.router)
    assert_near(moe.router.grad, want, 1e-5)
    assert not moe.down.grad.any()


def test_the_selection_bias_stays_fp32_and_evens_the_load(device):
    moe = libmoe.MoE(32, 8, 8, 2, score="sigmoid", selection_bias=True).to(device, torch.bfloat16)
    assert moe.selection_bias.dtype == torch.float32
    x = (torch.randn(512, 32, device=device) + 1).bfloat16()
    spreads = []
    for _ in range(60):
        y, statistics = moe(x, statistics=True)
        moe.update_bias(statistics.counts, 0.005)
        spreads.append(statistics.counts.float().std())
    y.sum().backward()
    assert spreads[-1] < spreads[0] / 5


def test_it_compiles_whole():
    moe = libmoe.MoE(32, 24, 8, 3, capacity_factor=1.0, selection_bias=True, shared_intermediate=8)
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 12):
        x = torch.randn(2, length, 32)
        torch.testing.assert_close(compiled(x, True), moe(x, True), rtol=0, atol=0)


def test_the_manual():
    page = manual.run_examples("python.md")
    assert len(page.changes.changed) == 4
    assert all(parameter.grad.any() for parameter in page.block.parameters())
