"""Large CPU buffers are reused, but never while a tensor still has them."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import libmoe

MIB = 1 << 20


def result(mebibytes, value=1.0):
    """A call whose output has that size."""
    index = torch.zeros(mebibytes, 1, dtype=torch.int32)
    return libmoe.combine(torch.full((1, MIB // 4), value), index)


def mapped():
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") / MIB


def not_reclaimable():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    sizes = {line.split()[0]: int(line.split()[1]) for line in lines}
    return (sizes["Rss:"] - sizes["LazyFree:"]) / 1024


@pytest.fixture(autouse=True)
def _empty_pool():
    result(4)  # starts the threads, whose stacks count as mapped
    libmoe.empty_cache()


@pytest.fixture
def cap():
    """Limits the address space to so many more MiB."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    yield lambda room: resource.setrlimit(
        resource.RLIMIT_AS, (int((mapped() + room) * MIB), before[1])
    )
    resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_block_returns_with_its_last_view():
    first = result(4)
    address, view = first.data_ptr(), first[0, 5:9].detach()
    del first
    second = result(4, 2.0)
    assert second.data_ptr() != address
    assert view.tolist() == [1] * 4
    del view
    assert result(4).data_ptr() == address


def test_little_more_is_kept_than_was_in_use_at_once():
    before = mapped()
    for size in range(4, 64, 4):
        result(size)
    assert mapped() - before < 3 * 64


def test_spare_blocks_are_the_kernels_to_take_or_can_be_unmapped():
    before = not_reclaimable(), mapped()
    result(128)
    assert not_reclaimable() - before[0] < 32
    assert mapped() - before[1] > 96
    libmoe.empty_cache()
    assert mapped() - before[1] < 32


def test_nothing_is_kept_under_a_cap(cap):
    cap(200)
    result(128)
    assert torch.empty(128 * MIB, dtype=torch.uint8).data_ptr()


def test_spare_blocks_make_way_for_a_new_one(cap):
    result(128)
    cap(64)
    assert result(100)[-1, -1] == 1


@pytest.mark.parametrize("setting", ["0", " Off "])
def test_it_can_be_turned_off(monkeypatch, setting):
    monkeypatch.setenv("MOE_CPU_POOL", setting)
    before = mapped()
    is_resizable = result(128).untyped_storage().resizable()  # pytest would print every byte
    assert is_resizable
    assert mapped() - before < 32
    monkeypatch.setenv("MOE_CPU_POOL", "never")
    with pytest.raises(ValueError, match="MOE_CPU_POOL: expected 0 or 1, got 'never'"):
        result(4)


def test_no_python_runs_when_a_buffer_is_dropped():
    """An exception from a signal's handler would be lost there."""
    y, calls = result(4), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del y
    sys.setprofile(None)
    assert not calls


def test_a_signal_during_a_call_is_raised():
    x, ids = torch.randn(1024, 512), torch.randint(2, (1024, 2))
    operands = x, ids, torch.rand(1024, 2), torch.randn(2, 512, 512), torch.randn(2, 512, 256)
    before = signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(3))
    try:
        for _ in range(8):
            with pytest.raises(SystemExit):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)  # of CPU time, so load is no matter
                while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                    libmoe.experts(*operands)
                libmoe.experts(*operands)
    finally:
        signal.signal(signal.SIGVTALRM, before)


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
