"""`out`, `workspace` and `workspace_size`."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import libmoe
from reference import make_experts, make_layer

CALLS = {
    "experts": (libmoe.experts, make_experts),
    "layer": (libmoe.layer, lambda device: {**make_layer(device), "k": 2}),
}


def first(tokens, operands):
    per_token = {"x", "ids", "weights"}
    return {name: t[:tokens] if name in per_token else t for name, t in operands.items()}


def workspace_for(function, operands):
    """One that starts at an odd address."""
    size = libmoe.workspace_size(function, **operands)
    return torch.full((size + 1,), 255, dtype=torch.uint8, device=operands["x"].device)[1:]


@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_the_same_bits_with_nothing_allocated(device, name):
    function, make = CALLS[name]
    operands = make(device)
    workspace = workspace_for(function, operands)
    for tokens in len(operands["x"]), 5, 1, 0:
        some = first(tokens, operands)
        want, wide = function(**some), some["x"].repeat(1, 2)
        out = wide[:, : want.shape[1]]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            assert function(**some, out=out, workspace=workspace) is out
        assert not [event for event in profiler.events() if "empty" in event.name]
        assert torch.equal(wide, torch.cat([want, some["x"]], 1))
        assert torch.equal(function(**some, workspace=workspace), want)
    assert (workspace != 255).any()


@torch.no_grad()
def test_a_batch_with_its_routing_and_under_compilation(device):
    operands = {**make_layer(device), "k": 2, "return_routing": True}
    operands["x"] = operands["x"][None]
    want, workspace = libmoe.layer(**operands), workspace_for(libmoe.layer, operands)
    for layer in libmoe.layer, torch.compile(libmoe.layer, fullgraph=True, backend="aot_eager"):
        out = torch.zeros_like(want[0])
        routing = layer(**operands, out=out, workspace=workspace)[1]
        torch.testing.assert_close((out, routing), want, rtol=0, atol=0)


@torch.no_grad()
def test_a_graph_replays_into_out(gpu):
    operands = make_experts(gpu)
    buffers = torch.empty_like(operands["x"]), workspace_for(libmoe.experts, operands)
    libmoe.experts(**operands)  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        libmoe.experts(**operands, out=buffers[0], workspace=buffers[1])
    operands["ids"].copy_(operands["ids"].roll(1, 0))
    graph.replay()
    assert torch.equal(buffers[0], libmoe.experts(**operands))


def test_refusals(device):
    operands = make_experts(device)
    x, workspace = operands["x"].detach(), workspace_for(libmoe.experts, operands)
    with pytest.raises(ValueError, match=r"^out: is for inference"):
        libmoe.experts(**operands, out=x.clone())
    shared = workspace.new_empty(workspace.nbytes + x.nbytes)
    for name, buffers in [
        ("out", {"out": x[1:].clone()}),
        ("out", {"out": x.double()}),
        ("out", {"out": x.to("meta")}),
        ("out|x", {"out": x}),
        ("out", {"out": x[:1].clone().expand_as(x)}),
        ("workspace", {"workspace": workspace[:-512]}),
        ("workspace", {"workspace": workspace.repeat(2)[::2]}),
        (
            "out|workspace",
            {"workspace": shared, "out": shared[: x.nbytes].view(x.dtype).view_as(x)},
        ),
    ]:
        with torch.no_grad(), pytest.raises(ValueError, match=f"^({name}): "):
            libmoe.experts(**operands, **buffers)


def test_autograd_notices_that_out_was_overwritten():
    operands = make_experts("cpu")
    out = torch.ones_like(operands["x"])
    loss = (operands["x"] * out).sum()
    with torch.no_grad():
        libmoe.experts(**operands, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
