"""A few rows times MXFP4 weights on the CPU, with inputs that its integer sums cannot all hold."""

import pytest
import torch

import libmoe
import quantised

INPUTS = 224


def one_code_for_each_output():
    """Output i sees input i alone, so the others can hide nothing that is lost of it."""
    codes = torch.diag(torch.randint(1, 8, (INPUTS,)) + 8 * torch.randint(2, (INPUTS,)))
    blocks = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(INPUTS, -1, 16)
    scales = torch.full(blocks.shape[:-1], 127, dtype=torch.uint8)
    values = quantised.convert_moe_packed_tensors(blocks[None], scales[None])[0].mT
    return libmoe.Mxfp4(blocks, scales), values.double()


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_small_inputs_beside_large_ones_are_exact(rows, dtype):
    weight, values = one_code_for_each_output()
    for lowest in (-120, -107, -8, 100):
        for spread in (1, 15, 16, 17, 24):
            powers = torch.randint(lowest, lowest + spread, (rows, INPUTS))
            x = ((torch.rand(rows, INPUTS) + 1) * torch.exp2(powers)).to(dtype)
            x[:, :128] = x[:, :128].bfloat16()
            x *= torch.randint(-1, 2, x.shape)
            got = libmoe.grouped_linear(x, weight, None, dtype=torch.float32)
            assert torch.equal(got, (x.double() @ values.T).float()), (lowest, spread)


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
def test_inputs_that_are_not_finite_spread(special):
    weight, values = one_code_for_each_output()
    x = torch.zeros(2, INPUTS, dtype=torch.bfloat16)
    x[1, 70] = special
    got = libmoe.grouped_linear(x, weight, None, dtype=torch.float32)
    want = (x[:, None] * values).sum(-1).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
