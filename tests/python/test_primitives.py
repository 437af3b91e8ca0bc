import time
import timeit
from functools import partial

import pytest
import torch

import libmoe
import reference
from reference import BOUNDS, DTYPES, assert_near, assert_same_function, normal, random_ids


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_route(device, score, renormalize):
    logits = normal(3, 11, 60, device=device)
    options = {"score": score, "renormalize": renormalize, "scale": 2.5}
    _, ids = libmoe.route(logits, 4, **options)
    assert torch.equal(ids, reference.choose(logits, 4))
    assert_same_function(
        lambda logits: libmoe.route(logits, 4, **options)[0],
        partial(reference.route_weights, ids=ids, **options),
        {"logits": logits},
        1e-5,
    )


@pytest.mark.parametrize("group_score", ["top2", "max"])
def test_route_with_a_bias_and_groups(device, group_score):
    logits, bias = normal(50, 32, device=device, dtype=torch.float64), torch.randn(32).to(device)
    keys = (logits.sigmoid() + bias).view(50, 8, 4)
    scores = keys.topk(2 if group_score == "top2" else 1).values.sum(-1)
    lost = torch.ones_like(scores, dtype=torch.bool).scatter(1, scores.topk(3).indices, False)
    want = reference.choose(keys.masked_fill(lost[..., None], -torch.inf).flatten(1), 6)
    options = {"bias": bias, "groups": 8, "keep_groups": 3, "group_score": group_score}
    weights, ids = libmoe.route(logits, 6, "sigmoid", order="id", **options)
    assert torch.equal(ids, want.sort().values)
    assert_near(weights, reference.route_weights(logits, ids, "sigmoid"), 1e-12)


def test_route_with_given_ids_and_a_live_count(device):
    logits, given = normal(9, 8, device=device), random_ids(9, 8, 3, device)
    weights, ids = libmoe.route(logits, 3, ids=given, live_tokens=torch.tensor(7, device=device))
    assert torch.equal(ids[:7], given[:7]) and (ids[7:] == -1).all() and not weights[7:].any()
    assert_near(weights[:7], reference.route_weights(logits, given)[:7], 1e-6)


def test_route_types(device):
    logits = torch.randn(8, 5, device=device).bfloat16().t()
    weights, ids = libmoe.route(logits, 2)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int64)
    narrow, same = libmoe.route(logits, 2, dtype=torch.bfloat16, id_dtype=torch.int32)
    assert same.dtype == torch.int32 and torch.equal(same, ids)
    assert torch.equal(narrow, weights.bfloat16())


@pytest.mark.parametrize("tokens", [0, 1, 500])
def test_plan(device, tokens):
    ids = torch.randint(-1, 13, (tokens, 3), device=device)
    for got, want in zip(libmoe.plan(ids, 12), reference.plan(ids, 12), strict=False):
        assert got.dtype == torch.int32 and torch.equal(got, want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_combine_with_repeated_and_absent_rows(device, dtype):
    def theirs(rows, index, weights):
        return (rows[index] * (weights * (index >= 0))[..., None]).sum(1)

    tensors = {
        "rows": normal(20, 72, device=device, dtype=dtype),
        "index": torch.randint(-1, 20, (33, 4), device=device),
        "weights": normal(33, 4, device=device, dtype=dtype),
    }
    assert_same_function(libmoe.combine, theirs, tensors, BOUNDS[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_stages_make_the_experts(device, dtype):
    def ours(x, ids, weights, gate_up, down, gate_up_bias, down_bias):
        plan = libmoe.plan(ids, len(down))
        z = libmoe.grouped_linear(libmoe.dispatch(x, plan), gate_up, plan, gate_up_bias)
        rows = libmoe.grouped_linear(libmoe.activate(z), down, plan.offsets, down_bias)
        return libmoe.combine(rows, plan, weights)

    tensors = reference.make_experts(device, dtype, H=128, bias=True)
    tensors["ids"][::5, 0] = -1
    assert_same_function(ours, partial(reference.experts, storage=dtype), tensors, BOUNDS[dtype])


def test_a_dense_gemm_with_an_fp32_result(device):
    like = {"device": device, "dtype": torch.bfloat16}
    tensors = {"x": normal(30, 64, **like), "weight": normal(24, 64, **like)}
    ours = partial(libmoe.grouped_linear, plan=None, dtype=torch.float32)
    assert_near(ours(**tensors), tensors["x"].double() @ tensors["weight"].double().T, 1e-5)
    assert_same_function(ours, lambda x, weight: x @ weight.T, tensors, 1e-2)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_losses(device, score):
    counts = random_ids(40, 8, 2, device).flatten().bincount(minlength=8)

    def ours(logits):
        return torch.stack([libmoe.balance_loss(logits, counts, 2, score), libmoe.z_loss(logits)])

    def theirs(logits):
        p = reference.SCORES[score](logits)
        balance = 8 * (counts.double() / 80 * (p / p.sum(1, keepdim=True)).mean(0)).sum()
        return torch.stack([balance, logits.logsumexp(1).square().mean()])

    tensors = {"logits": normal(40, 8, device=device, dtype=torch.float64)}
    assert_same_function(lambda **t: ours(**t)[None], lambda **t: theirs(**t)[None], tensors, 1e-12)


def test_update_bias(device):
    bias = torch.ones(3, device=device)
    libmoe.update_bias(bias, torch.tensor([1, 4, 7], device=device), 0.25)
    assert bias.tolist() == [1.25, 1, 0.75]


@pytest.mark.parametrize("experts", [64, 5000])
def test_route_gives_the_same_bits_with_no_graph(device, experts):
    """Without autograd it takes a shorter way, which must hand on what it cannot do."""
    logits = normal(5, 2 * experts, device=device, dtype=torch.bfloat16)
    bias = torch.randn(2 * experts, device=device)
    for view, options in [
        (logits, {"dtype": torch.bfloat16, "id_dtype": torch.int32, "scale": 2.5}),
        (
            logits[:, :experts],
            {"score": "sigmoid", "bias": bias[:experts], "groups": 8, "keep_groups": 2},
        ),
        (logits[:, ::2], {"renormalize": False, "order": "id"}),
        (logits, {"bias": bias.half()}),
    ]:
        got, want = (libmoe.route(z, 4, **options) for z in (view.detach(), view))
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_routing_on_the_cpu_is_not_quadratic():
    """Ascending logits are the worst case: each displaces one of those kept."""

    def seconds(experts, k, **options):
        logits = torch.arange(experts, dtype=torch.float32)[None]
        ids = libmoe.route(logits, k, "identity", **options)[1]
        assert torch.equal(ids, logits.topk(k).indices)
        timer = timeit.Timer(
            lambda: libmoe.route(logits, k, "identity", **options), timer=time.thread_time
        )
        return min(timer.repeat(5, 1))

    # A sorted list takes 16 times as long, and a heap 2.
    assert seconds(60000, 1024) < 6 * seconds(60000, 65)
    # Here they take 1000 times as long, and 50.
    few, many = (seconds(2 * n, 2, groups=n, keep_groups=n // 2) for n in (1000, 32000))
    assert many < 250 * few
