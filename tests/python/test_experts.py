from functools import partial

import pytest
import torch

import libmoe
import reference
from reference import BOUNDS, DTYPES, assert_near, assert_same_function, make_experts


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 300])
def test_types(device, dtype, tokens):
    tensors = make_experts(device, dtype, T=tokens, H=128, width=64, k=4, bias=True)
    theirs = partial(reference.experts, storage=dtype)
    assert_same_function(libmoe.experts, theirs, tensors, BOUNDS[dtype])


@pytest.mark.parametrize("activation", ["gpt_oss", *reference.GATES, *reference.FUNCTIONS])
def test_activations(device, activation):
    gates = 1 if activation in reference.FUNCTIONS else 2
    tensors = make_experts(device, torch.float64, gates=gates, bias=True)
    tensors["x"] = (4 * tensors["x"]).detach().requires_grad_()  # past gpt-oss's clamp
    ours, theirs = (partial(f, activation=activation) for f in (libmoe.experts, reference.experts))
    assert_same_function(ours, theirs, tensors, 1e-12)


def test_weight_on_input(device):
    ours, theirs = (partial(f, weight_on_input=True) for f in (libmoe.experts, reference.experts))
    assert_same_function(ours, theirs, make_experts(device, bias=True), 1e-5)


def test_gate_and_up_as_two_tensors(device):
    def ours(gate_up, gate_up_bias, **rest):
        gate, up = gate_up.chunk(2, 1)
        pairs = {"gate_up": (gate.clone(), up), "gate_up_bias": gate_up_bias.chunk(2, 1)}
        return libmoe.experts(**pairs, **rest)

    assert_same_function(ours, reference.experts, make_experts(device, bias=True), 1e-5)


def test_transposed_weights_get_gradients_in_their_own_layout(device):
    tensors = make_experts(device)
    for name in ("gate_up", "down"):
        tensors[name] = tensors[name].detach().mT.contiguous().mT.requires_grad_()
    assert_same_function(libmoe.experts, reference.experts, tensors, 1e-5)
    (grad,) = torch.autograd.grad(libmoe.experts(**tensors).sum(), tensors["down"])
    assert grad.stride() == tensors["down"].stride()


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_batch_dimensions_views_and_fp32_weights(device, id_dtype):
    def ours(x, ids, weights, **rest):
        x = x.t().contiguous().t().view(4, 9, -1)
        ids = ids.to(id_dtype).t().contiguous().t().view(4, 9, 2)
        y = libmoe.experts(x, ids, weights.view(4, 9, 2), **rest)
        assert y.shape == x.shape
        return y.flatten(0, 1)

    tensors = make_experts(device, torch.bfloat16, T=36)
    tensors["weights"] = tensors["weights"].detach().float().requires_grad_()
    assert_same_function(ours, reference.experts, tensors, 1e-2)


def test_expanded_input_and_gradient(device):
    def of_one_token(experts, x, **rest):
        return experts(x[:1].expand(x.shape), **rest).sum(1, keepdim=True)

    ours, theirs = (partial(of_one_token, f) for f in (libmoe.experts, reference.experts))
    assert_same_function(ours, theirs, make_experts(device, torch.float64), 1e-12)


def test_absent_slots_an_expert_map_and_live_tokens(device):
    tensors = make_experts(device, E=3)
    tensors["ids"] = ids = torch.randint(-1, 7, (37, 2), device=device)
    expert_map = torch.tensor([2, -1, 0, -1, 1, -1], device=device)
    local = expert_map[ids.clamp(0, 5)].where((ids >= 0) & (ids < 6), -1)
    local[30:] = -1
    live = torch.tensor(30, device=device)
    ours = partial(libmoe.experts, expert_map=expert_map, live_tokens=live)
    assert_same_function(ours, lambda ids, **t: reference.experts(ids=local, **t), tensors, 1e-5)


def test_capacity_drops_later_slots(device):
    tensors = make_experts(device)
    ids = tensors["ids"]
    _, offsets, _, rows = reference.plan(ids, 6)
    kept = ids.where(rows - offsets[ids] < 5, -1)
    assert (kept < 0).any()
    ours = partial(libmoe.experts, capacity=5)
    assert_same_function(ours, lambda ids, **t: reference.experts(ids=kept, **t), tensors, 1e-5)


def test_no_tokens(device):
    tensors = make_experts(device, T=0, bias=True)
    y = libmoe.experts(**tensors)
    assert y.shape == (0, 64)
    y.sum().backward()
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        assert not tensors[name].grad.any()


def test_fp32_input_beside_16_bit_weights_on_the_cpu():
    tensors = make_experts("cpu", torch.bfloat16)
    tensors["x"] = tensors["x"].float()
    assert_near(libmoe.experts(**tensors), reference.experts(**reference.widen(tensors)), 1e-5)


def test_inference_has_the_bits_of_training(device):
    tensors = make_experts(device, torch.bfloat16)
    with torch.inference_mode():
        y = libmoe.experts(**tensors)
    assert torch.equal(y, libmoe.experts(**tensors))


def test_batch_invariance(device):
    tensors = make_experts(device, torch.bfloat16, T=300, H=256, width=128)
    alone = {**tensors, **{name: tensors[name][7:8] for name in ("x", "ids", "weights")}}
    libmoe.set_batch_invariant(True)
    try:
        assert torch.equal(libmoe.experts(**alone), libmoe.experts(**tensors)[7:8])
    finally:
        libmoe.set_batch_invariant(False)
