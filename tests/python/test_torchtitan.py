"""`patch_torchtitan`, on a small model made of torchtitan's experts and token dispatcher."""

import copy
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import libmoe
import ranks
from spy import Spy

moe = pytest.importorskip("torchtitan.models.common.moe.moe")
import torch_remat  # noqa: E402
from torchtitan.distributed.spmd_types import set_spmd_meshes  # noqa: E402
from torchtitan.models.common import activation  # noqa: E402
from torchtitan.models.common.moe import token_dispatcher  # noqa: E402

HIDDEN, WIDTH, EXPERTS, TOP_K = 32, 16, 8, 2
STOCK = moe.RoutedExperts.forward


class Block(torch.nn.Module):
    def __init__(self, function=activation.SwiGLU, linear=moe.GroupedLinear, ranks=1):
        super().__init__()
        linear = partial(linear.Config, group_size=EXPERTS)
        self.router = torch.nn.Linear(HIDDEN, EXPERTS)
        self.experts = moe.RoutedExperts.Config(
            w13=linear(in_features=HIDDEN, out_features=WIDTH, num_linears=2),
            w2=linear(in_features=WIDTH, out_features=HIDDEN),
            activation_fn=function.Config(),
            token_dispatcher=token_dispatcher.AllToAllTokenDispatcher.Config(
                num_experts=EXPERTS, top_k=TOP_K
            ),
        ).build()
        for parameter in self.experts.parameters():
            parameter.data = torch.randn(EXPERTS // ranks, *parameter.shape[1:]) * 0.2

    def forward(self, x, ids):
        """The ids are given, as one that rounding had changed would part two runs for good."""
        scores = self.router(x).softmax(-1).gather(1, ids)
        return self.experts(x, scores, ids, ids.flatten().bincount(minlength=EXPERTS))


@pytest.fixture(autouse=True)
def _stock_again():
    yield
    moe.RoutedExperts.forward = STOCK


def batch(tokens, device, scale=1.0):
    x = torch.randn(tokens, HIDDEN, device=device) * scale
    return x.requires_grad_(), x[:, :EXPERTS].topk(TOP_K).indices


def results(block, x, ids, call=None):
    y = (call or block)(x, ids)
    return y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()])


def assert_same(got, want, bound=2e-2):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() <= bound * theirs.norm()


def check_block(block, x, ids):
    moe.RoutedExperts.forward = STOCK
    want = results(block, x, ids)
    libmoe.patch_torchtitan()
    libmoe.patch_torchtitan()
    with Spy() as spy:
        got = results(block, x, ids)
    assert spy.names == ["experts", "experts_backward"]
    assert_same(got, want)
    for saved in [], ["*grouped_mm"]:
        block.experts.configure_remat_regions(saved)
        assert_same(results(block, x, ids, torch_remat.checkpoint()(block)), got, 1e-6)


def test_swiglu(device):
    check_block(Block().to(device), *batch(40, device))


def test_gpt_oss(device):
    # Its package also imports the whole model, which needs a later PyTorch.
    package = mock.Mock(
        __spec__=None, __path__=[moe.__file__.replace("common/moe/moe.py", "gpt_oss")]
    )
    with mock.patch.dict(sys.modules, {"torchtitan.models.gpt_oss": package}):
        from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear
    block = Block(activation.ClampedSwiGLU, GptOssGroupedLinear).to(device)
    x, ids = batch(40, device, scale=4)  # reaches the clamps, where one rounding decides a gradient
    want = block(x, ids)
    check_block(block, *batch(40, device))
    assert_same([block(x, ids)], [want])


def test_another_activation_is_left_alone():
    block, inputs = Block(activation.SiTUGLU), batch(9, "cpu")
    want = block(*inputs)
    libmoe.patch_torchtitan()
    with pytest.warns(UserWarning, match="SiTUGLU"):
        assert torch.equal(block(*inputs), want)


def losses(block, device):
    torch.manual_seed(dist.get_rank())
    optimizer, found = torch.optim.Adam(block.parameters(), 0.01), []
    for _ in range(50):
        x, ids = batch(64 + dist.get_rank(), device)
        loss = (block(x, ids) - x.detach().roll(1, 1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for parameter in block.router.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found)


def uneven_all_to_all(outputs, inputs, group):
    """torchtitan sends lists of tensors, which gloo takes only if their sizes are equal."""
    sizes, joined = [[len(t) for t in side] for side in (outputs, inputs)], torch.cat(outputs)
    dist.all_to_all_single(joined, torch.cat(inputs), *sizes, group)
    for output, part in zip(outputs, joined.split(sizes[0]), strict=True):
        output.copy_(part)


def on_two_ranks():
    if dist.get_backend() == "gloo":
        dist.all_to_all = uneven_all_to_all
    device = ranks.own_device()
    mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    torch.manual_seed(dist.get_rank())
    block = Block(ranks=2).to(device)
    for parameter in block.router.parameters():
        dist.broadcast(parameter.detach(), 0)
    want = losses(copy.deepcopy(block), device)
    check_block(block, *batch(40 + dist.get_rank(), device))
    assert want[-5:].mean() < 0.8 * want[:5].mean()
    torch.testing.assert_close(losses(block, device), want, rtol=1e-2, atol=0)


def test_fifty_steps_with_expert_parallelism():
    ranks.run(on_two_ranks, 2, ranks.best_backend())
