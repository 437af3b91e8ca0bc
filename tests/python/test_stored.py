"""What version 0.1.0 saved still loads, and a copy of an `MoE` is a model of its own.

stored/whole.pt has one module pickled, its state dict, and an input with its output. rank0.pt and
rank1.pt are the state dicts of the same module on two ranks. Version 0.1.0 wrote all three.
"""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch as safetensors
import torch
import torch.distributed as dist

import libmoe
import ranks

STORED = Path(__file__).with_name("stored")


def make(**options):
    options |= {"bias": True, "router_bias": True, "selection_bias": True}
    return libmoe.MoE(4, 2, 4, 2, shared_intermediate=2, shared_gate=True, **options)


def whole():
    return torch.load(STORED / "whole.pt", weights_only=False)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def pickled(module):
    return through_a_file(module, weights_only=False)


def replica(module):
    """As nn.DataParallel makes one."""
    made = module._replicate_for_data_parallel()
    for name, parameter in module._parameters.items():
        setattr(made, name, None if parameter is None else parameter.detach().clone())
    return made


def test_a_state_dict_and_a_pickle():
    stored, moe = whole(), make()
    moe.load_state_dict(stored["state"])
    for module in moe, stored["module"]:
        torch.testing.assert_close(module(stored["x"]), stored["y"])


def check_copy(moe, make_copy, x):
    want, other = moe(x), make_copy(moe)
    with torch.no_grad():
        for parameter in moe.parameters():
            parameter.add_(torch.rand_like(parameter))
    assert torch.equal(other(x), want) and not torch.equal(moe(x), want)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, pickled, replica])
def test_a_copy_is_its_own(device, make_copy):
    check_copy(make(device=device), make_copy, torch.randn(5, 4, device=device))


def on_two_ranks():
    stored, own = whole(), torch.load(STORED / f"rank{dist.get_rank()}.pt")
    for state in stored["state"], own:
        for assign in False, True:
            moe = make(group=dist.group.WORLD)
            moe.load_state_dict(copy.deepcopy(state), assign=assign)
            torch.testing.assert_close(moe(stored["x"]), stored["y"])

    # A rank's own file is still what it was.
    again = through_a_file(moe.state_dict())
    assert {type(tensor) for tensor in again.values()} == {torch.Tensor}
    for state in again, moe.state_dict():
        torch.testing.assert_close(state, own, rtol=0, atol=0)
        assert state["down"].size() == own["down"].size()

    torch.testing.assert_close(safetensors.load(safetensors.save(moe.state_dict())), own)

    for make_copy in copy.deepcopy, pickled:
        check_copy(moe, make_copy, stored["x"])
    files = [None, None]
    file = io.BytesIO()
    torch.save(moe, file)
    dist.all_gather_object(files, file.getvalue())
    with pytest.raises(ValueError, match="group: this is rank"):
        torch.load(io.BytesIO(files[1 - dist.get_rank()]), weights_only=False)


def test_a_ranks_own():
    ranks.run(on_two_ranks, 2)
