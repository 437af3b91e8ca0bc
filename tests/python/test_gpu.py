"""Graphs, streams and memory."""

import threading

import pytest
import torch

import libmoe
from reference import make_experts, make_layer

SIZES = {"T": 512, "H": 256, "width": 128, "E": 16, "k": 4}


def train(function, tensors):
    y = function(**tensors)
    return [y, *torch.autograd.grad(y, [t for t in tensors.values() if t.requires_grad], y)]


def layer(**tensors):
    return libmoe.layer(**tensors, k=4)


def assert_same_bits(got, want):
    assert all(a.any() and torch.equal(a, b) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("tokens", [2, 512])
@pytest.mark.parametrize(
    ("function", "make"), [(libmoe.experts, make_experts), (layer, make_layer)]
)
def test_a_graph_replays_with_new_routing(gpu, function, make, tokens):
    sizes = {**SIZES, "T": tokens}
    static, stream = make(gpu, torch.bfloat16, **sizes), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(function, static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = train(function, static)
    for _ in range(2):
        fresh = make(gpu, torch.bfloat16, **sizes)
        for name, tensor in fresh.items():
            static[name].detach().copy_(tensor.detach())
        graph.replay()
        assert_same_bits(replayed, train(function, fresh))


def test_a_graph_captured_on_one_expert_replays_with_others_and_an_absent_slot(gpu):
    x, ids = torch.ones(4, 8, device=gpu), torch.zeros(4, 1, dtype=torch.int32, device=gpu)
    weight = torch.stack([(e + 1) * torch.eye(8, device=gpu) for e in range(3)])

    def toy():
        plan = libmoe.plan(ids, 3)
        return libmoe.combine(libmoe.grouped_linear(x, weight, plan, x_at="token"), plan)

    assert (toy() == 1).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = toy()
    ids.copy_(torch.tensor([[2], [1], [2], [-1]]))
    graph.replay()
    assert y.tolist() == [8 * [value] for value in (3, 2, 3, 0)]


def test_calls_follow_the_current_stream(gpu):
    tensors = make_layer(gpu, torch.bfloat16, **SIZES)
    want = train(layer, tensors)
    late = {name: torch.zeros_like(t).requires_grad_() for name, t in tensors.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for name, tensor in tensors.items():
            late[name].detach().copy_(tensor.detach())
        got = train(layer, late)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


def test_two_threads_at_once(device):
    problems = [make_layer(device, torch.bfloat16, **SIZES) for _ in range(2)]
    results = {}

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            results[i] = [train(layer, problems[i]) for _ in range(5)]

    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    synchronize()
    for i, tensors in enumerate(problems):
        want = train(layer, tensors)
        for got in results[i]:
            assert_same_bits(got, want)


def test_only_z_and_the_plan_are_kept(device):
    tensors = make_experts(device, torch.bfloat16, **SIZES)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        libmoe.experts(**tensors)
    own = sum(t.nbytes for t in kept) - sum(t.nbytes for t in tensors.values())
    z = 512 * 4 * 2 * 128 * 2
    assert z <= own <= z + 32 * 512 * 4 + 16 * 16 + 4096


def test_memory_of_a_qwen3_30b_layer(gpu):
    T, H, width, E, k = 8192, 2048, 768, 128, 8
    tensors = make_experts(gpu, torch.bfloat16, T=T, H=H, width=width, E=E, k=k)
    workspace = 1.05 * T * k * (H + 3 * width) * 2 + 16 * 2**20
    saved = T * k * (2 * width * 2 + 32) + 16 * E + 4096

    def measure(function):
        """The result, the bytes that stay beside it, and those that were held on the way."""
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        results = function()
        stats = torch.cuda.memory_stats()
        after, peak = stats["requested_bytes.all.current"], stats["requested_bytes.all.peak"]
        return results, after - before - sum(t.nbytes for t in results), peak - after

    with torch.no_grad():
        _, kept, held = measure(lambda: [libmoe.experts(**tensors)])
    assert kept == 0 and held <= workspace
    (y,), kept, held = measure(lambda: [libmoe.experts(**tensors)])
    assert 0 < kept <= saved and held <= workspace
    learners = [t for t in tensors.values() if t.requires_grad]
    _, _, held = measure(lambda: torch.autograd.grad(y, learners, y, retain_graph=True))
    assert held <= workspace


def test_a_large_layer_repeats_step_after_step(gpu):
    """Races between blocks need a full device and many tries to show."""
    tensors = make_layer(gpu, torch.bfloat16, T=8192, H=2048, width=768, E=128, k=4)
    want = train(layer, tensors)
    for _ in range(200):
        assert_same_bits(train(layer, tensors), want)


def test_steps_repeat_beside_a_busy_stream(gpu):
    """Blocks claim their tiles in whatever order they become free, on two streams at once."""
    tensors = make_experts(gpu, torch.bfloat16, T=4096, H=512, width=384, E=24, k=4)
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    d_y = torch.randn_like(tensors["x"])

    def step():
        y = libmoe.experts(**tensors)
        return y, *torch.autograd.grad(y, leaves, d_y)

    expected, side = step(), torch.cuda.Stream()
    wrong = torch.zeros(2, dtype=torch.int64, device=gpu)
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(1000):
        with torch.cuda.stream(side), torch.no_grad():
            wrong[1] += (libmoe.experts(**tensors) != expected[0]).sum()
        for got, want in zip(step(), expected, strict=True):
            wrong[0] += (got != want).sum()
    side.synchronize()
    assert wrong.tolist() == [0, 0]
