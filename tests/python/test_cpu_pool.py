"""Large CPU buffers are reused, but never while a tensor still has them."""

import torch

import libmoe
from libmoe._cpu_pool import LARGE, Pool


def test_a_block_returns_with_its_last_view():
    pool = Pool()
    first = pool.lend(LARGE).fill_(1)
    address, view = first.data_ptr(), first[5:9].detach()
    del first
    second = pool.lend(LARGE).fill_(2)
    assert second.data_ptr() != address
    assert view.tolist() == [1] * 4
    del view
    assert pool.lend(LARGE).data_ptr() == address


def test_little_more_is_kept_than_was_in_use_at_once():
    pool = Pool()
    for count in range(1, 40):
        pool.lend(count * LARGE)
    assert sum(block.nbytes for block in pool.spare.values()) <= 2 * pool.most_lent
    assert pool.most_lent < 45 * LARGE


def test_gradients_keep_their_values_and_layout_through_later_steps():
    gate_up = torch.randn(4, 512, 1024).mT.requires_grad_()
    down = torch.randn(4, 512, 512, requires_grad=True)
    x, ids, weights = torch.randn(8, 512), torch.randint(4, (8, 2)), torch.rand(8, 2)

    def step(scale):
        y = libmoe.experts(x, ids, weights, gate_up, down)
        return torch.autograd.grad(y.sum() * scale, (gate_up, down))

    first = step(1)
    addresses = {grad.data_ptr() for grad in step(4)}
    third = step(2)
    assert {grad.data_ptr() for grad in third} == addresses
    for once, twice, weight in zip(first, third, (gate_up, down), strict=True):
        assert once.stride() == weight.stride()
        assert once.any()
        assert torch.equal(2 * once, twice)
