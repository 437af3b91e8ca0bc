"""`set_fused_accumulation` gives the gradients that autograd would, under whatever watches them."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import libmoe
import ranks
import tiny
from libmoe import _accumulation

E, H, WIDTH = 4, 16, 8


def watch(monkeypatch):
    """Lists the gradients that are added in the kernel from now on."""
    found, original = [], _accumulation.fused_sums

    def noting(weights):
        found.extend((sums := original(weights)).values())
        return sums

    monkeypatch.setattr(_accumulation, "fused_sums", noting)
    return found


@pytest.fixture
def fused(monkeypatch):
    libmoe.set_fused_accumulation(True)
    yield watch(monkeypatch)
    libmoe.set_fused_accumulation(False)


class Block:
    """One weight is used through its transpose, as gpt-oss's are."""

    def __init__(self, device):
        torch.manual_seed(0)
        shapes = (E, H, 2 * WIDTH), (E, H, WIDTH), (E, H)
        self.parameters = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
        self.gate_up, self.down, self.bias = self.parameters
        self.x = torch.randn(12, H, device=device, requires_grad=True)
        self.weights, self.ids = libmoe.route(torch.randn(12, E, device=device), 2)

    def loss(self, down=None):
        down = self.down if down is None else down
        operands = self.x, self.ids, self.weights, self.gate_up.mT, down
        return libmoe.experts(*operands, down_bias=self.bias).square().sum()

    def assert_grads(self, times):
        once = torch.autograd.grad(self.loss(), self.parameters)
        for parameter, grad in zip(self.parameters, once, strict=True):
            torch.testing.assert_close(parameter.grad, times * grad, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_micro_batches_add_up(device, fused, reentrant):
    block = Block(device)
    for _ in range(3):
        if reentrant is None:
            block.loss().backward()
        else:
            checkpoint(lambda _: block.loss(), block.x, use_reentrant=reentrant).backward()
    block.assert_grads(3)
    assert len(fused) == 4


def test_a_gradient_that_is_dropped_after_forward_is_made_anew(device, fused):
    block = Block(device)
    block.loss().backward()
    loss = block.loss()
    for parameter in block.parameters:
        parameter.grad = None
    loss.backward()
    block.assert_grads(1)


def test_passes_that_must_not_touch_grad(device, fused):
    block = Block(device)
    block.loss().backward()
    assert all(grad.any() for grad in torch.autograd.grad(block.loss(), block.parameters))
    torch.autograd.grad(block.loss(), block.x)
    block.loss().backward(inputs=[block.x])
    block.assert_grads(1)
    assert not fused


def test_hooks_still_run(device, fused):
    block, seen = Block(device), []
    block.loss().backward()
    block.down.register_hook(lambda grad: seen.append(grad.clone()))
    block.gate_up.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad / 2))
    block.loss().backward()
    assert len(seen) == 2 and not fused
    for grad in seen:
        parameter = block.down if grad.shape == block.down.shape else block.gate_up
        torch.testing.assert_close(grad, parameter.grad / 2)


def test_an_adapter_beside_a_learning_weight(device, fused):
    block = Block(device)
    a = torch.randn(E, 2, WIDTH, device=device, requires_grad=True)
    b = torch.randn(E, H, 2, device=device, requires_grad=True)
    once = torch.autograd.grad(block.loss(libmoe.LoRA(block.down, a, b)), (block.down, a, b))
    for _ in range(2):
        block.loss(libmoe.LoRA(block.down, a, b)).backward()
    torch.testing.assert_close([t.grad / 2 for t in (block.down, a, b)], list(once))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_under_trainer(tmp_path, fused, family):
    data = [{"input_ids": row, "labels": row} for row in tiny.tokens(8)]

    def train(implementation):
        model = tiny.causal_model(family, implementation)
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"optim": "sgd", "learning_rate": 1, "max_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **options)
        before = copy.deepcopy(model.state_dict())
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return {name: t - before[name] for name, t in model.state_dict().items() if t.ndim == 3}

    tiny.assert_same_tensors(train("libmoe"), train("eager"), 1e-3)
    assert len(fused) == 2 * 2 * 2  # steps, layers and weights


def micro_batches(wrap, is_fused, syncs_each):
    libmoe.set_fused_accumulation(is_fused)
    torch.manual_seed(0)
    block = libmoe.MoE(H, WIDTH, E, 2).to(device := ranks.own_device())
    model = wrap(block)
    torch.manual_seed(dist.get_rank())
    for index in range(3):
        syncs = syncs_each or index == 2
        if wrap is fully_shard:
            model.set_requires_gradient_sync(syncs)
        else:
            model.require_backward_grad_sync = syncs  # what no_sync() sets
        model(torch.randn(10, H, device=device)).square().sum().backward()
    return [p.grad.to_local() if wrap is fully_shard else p.grad for p in block.parameters()]


def with_bucket_views(block):
    return DistributedDataParallel(block, gradient_as_bucket_view=True, find_unused_parameters=True)


def on_each_rank():
    fused = watch(pytest.MonkeyPatch())
    for wrap in (DistributedDataParallel, with_bucket_views, fully_shard):
        for syncs_each in (False, True):
            got, want = (micro_batches(wrap, is_fused, syncs_each) for is_fused in (True, False))
            assert all(grad.any() for grad in want)
            torch.testing.assert_close(got, want)
            assert len(fused) == (0 if wrap is fully_shard and syncs_each else 2 * 3)
            fused.clear()


def test_under_ddp_and_fsdp2():
    ranks.run(on_each_rank, 2, ranks.best_backend())
