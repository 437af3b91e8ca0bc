"""`set_fp8_arithmetic`, against an oracle that quantises the same way."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import libmoe
from reference import normal, random_ids

RUN = 128
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.fixture(autouse=True)
def allowed():
    libmoe.set_fp8_arithmetic(True)
    yield
    libmoe.set_fp8_arithmetic(False)
    libmoe.set_batch_invariant(False)


@pytest.fixture
def hopper(gpu):
    if "sm90" not in libmoe.describe(gpu).tiers:
        pytest.skip("needs the sm90 tier")
    return gpu


def through_fp8(vectors):
    width = vectors.shape[-1]
    runs = F.pad(vectors.float(), (0, -width % RUN)).unflatten(-1, (-1, RUN))
    largest = runs.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    codes = (runs * (torch.tensor(448.0) / largest)).to(torch.float8_e4m3fn)
    return (codes.double() * (largest / 448)).flatten(-2)[..., :width]


def fp8(experts, outputs, inputs, device):
    """In blocks of 128 by 128, of which those at the edges may be partial."""
    codes = (64 * torch.randn(experts, outputs, inputs, device=device)).to(torch.float8_e4m3fn)
    scales = torch.rand(experts, -(-outputs // RUN), -(-inputs // RUN), device=device) + 0.5
    scales *= inputs**-0.5 / 64
    spread = scales.repeat_interleave(RUN, 1).repeat_interleave(RUN, 2)[:, :outputs, :inputs]
    return libmoe.Fp8(codes, scales), codes.double() * spread


def mxfp4(experts, outputs, inputs, device):
    """Its scales span three binades, so FP8 holds every value."""
    shape, like = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "device": device}
    blocks = torch.randint(256, (*shape, 16), **like)
    usual = 127 + round(math.log2(inputs**-0.5 / 4))
    scales = torch.randint(usual - 1, usual + 2, shape, **like)
    table = torch.tensor(E2M1 + [-value for value in E2M1], device=device)
    values = table[torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2).int()]
    values *= torch.exp2(scales.float() - 127)[..., None]
    return libmoe.Mxfp4(blocks, scales), values.flatten(-2)


in_each_format = pytest.mark.parametrize("draw", [fp8, mxfp4])


class Case:
    """By default its experts have enough rows for either format."""

    def __init__(self, device, T=1000, H=384, width=256, E=5, k=2, dtype=torch.bfloat16, draw=fp8):
        self.x = normal(T, H, device=device, dtype=dtype)
        self.ids = random_ids(T, E, k, device)
        self.weights = torch.rand(T, k, device=device).add(0.5).requires_grad_()
        self.gate_up, self.gate_up_values = draw(E, 2 * width, H, device)
        self.down, self.down_values = draw(E, H, width, device)
        self.options = {}

    def run(self, tokens=slice(None)):
        operands = (self.x[tokens], self.ids[tokens], self.weights[tokens])
        return libmoe.experts(*operands, self.gate_up, self.down, **self.options)

    def activate(self, z, expert):
        gate, up = z.to(self.x.dtype).double().chunk(2, -1)
        return F.silu(gate) * up

    def finish(self, out, expert):
        return out

    @torch.no_grad()
    def oracle(self, quantise):
        y = torch.zeros_like(self.x, dtype=torch.float64)
        for expert in range(len(self.down_values)):
            tokens, choices = torch.where(self.ids == expert)
            z = quantise(self.x[tokens]) @ self.gate_up_values[expert].double().T
            out = quantise(self.activate(z, expert)) @ self.down_values[expert].double().T
            y.index_add_(0, tokens, self.finish(out, expert) * self.weights[tokens, choices, None])
        return y


class GptOss(Case):
    def __init__(self, device, T, H, width, E, k):
        super().__init__(device, T, H, width, E, k, draw=mxfp4)
        self.options["activation"] = "gpt_oss"
        for name, outputs in ("gate_up_bias", 2 * width), ("down_bias", H):
            self.options[name] = torch.randn(E, outputs, device=device).div(4).to(self.x.dtype)

    def activate(self, z, expert):
        z = (z + self.options["gate_up_bias"][expert]).to(self.x.dtype).double()
        gate, up = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    def finish(self, out, expert):
        return out + self.options["down_bias"][expert]


def error(got, want):
    return float((got.detach().double() - want.double()).norm() / want.double().norm())


def check_against_oracles(case):
    y = case.run()
    same_way, unquantised = (
        error(y, case.oracle(through_fp8)),
        error(y, case.oracle(torch.Tensor.double)),
    )
    print(
        f"\n{same_way:.1e} from the oracle, {unquantised:.1e} from the unquantised result", end=""
    )
    assert same_way < 1.5e-2
    assert 2e-2 < unquantised < 6e-2
    assert torch.equal(y, case.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("draw", "T", "H", "width"),
    [
        (fp8, 700, 384, 256),
        (fp8, 700, 336, 192),
        (fp8, 60, 2880, 320),
        (fp8, 3000, 80, 64),
        (mxfp4, 960, 384, 256),
        (mxfp4, 1000, 352, 192),
        (mxfp4, 3000, 96, 64),
    ],
)
def test_matches_an_oracle_that_quantises(hopper, dtype, draw, T, H, width):
    check_against_oracles(Case(hopper, T, H, width, dtype=dtype, draw=draw))


def test_takes_gate_and_up_as_two_mxfp4_tensors(hopper):
    case = Case(hopper, width=160, draw=mxfp4)
    halves = zip(case.gate_up.blocks.chunk(2, 1), case.gate_up.scales.chunk(2, 1), strict=True)
    case.gate_up = tuple(libmoe.Mxfp4(blocks, scales) for blocks, scales in halves)
    check_against_oracles(case)


def test_converts_gpt_oss_a_few_experts_at_a_time(hopper):
    """In FP8, gate_up is three batches and down is two. One expert has no rows."""
    case = GptOss(hopper, T=3200, H=2880, width=2880, E=33, k=4)
    case.ids[case.ids == 12] = -1
    check_against_oracles(case)


def test_leaves_mxfp4_alone_with_fewer_rows(hopper):
    case = Case(hopper, T=959, draw=mxfp4)
    y = case.run()
    libmoe.set_fp8_arithmetic(False)
    assert torch.equal(y, case.run())


def test_ignores_the_scale_of_mxfp4_zeros_unless_it_is_nan(hopper):
    case = Case(hopper, draw=mxfp4)
    case.down.blocks[:, :, 1] = 0x80
    y = case.run()
    case.down.scales[:, :, 1] = 254
    assert torch.equal(y, case.run())
    case.down.scales[:, 70, 1] = 255
    expected = y.detach().clone()
    expected[:, 70] = torch.nan
    torch.testing.assert_close(case.run().detach(), expected, rtol=0, atol=0, equal_nan=True)


@in_each_format
def test_gives_the_gradients_of_frozen_weights(hopper, draw):
    case = Case(hopper, draw=draw)
    d_y = torch.randn_like(case.x)
    quantised = torch.autograd.grad(case.run(), (case.x, case.weights), d_y)
    libmoe.set_fp8_arithmetic(False)
    plain = torch.autograd.grad(case.run(), (case.x, case.weights), d_y)
    for got, want in zip(quantised, plain, strict=True):
        assert 0 < error(got, want) < 6e-2


@in_each_format
def test_can_be_batch_invariant(hopper, draw):
    libmoe.set_batch_invariant(True)
    case = Case(hopper, draw=draw)
    y = case.run()
    assert error(y, case.oracle(through_fp8)) < 1.5e-2
    for tokens in slice(5, 6), slice(100, 117), slice(300, 700):
        assert torch.equal(case.run(tokens), y[tokens])


@in_each_format
@torch.no_grad()
def test_replays_from_a_graph(hopper, draw):
    case = Case(hopper, draw=draw)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = case.run()
    for _ in range(2):
        case.x.normal_()
        case.ids.copy_(random_ids(*case.ids.shape[:1], 5, 2, hopper))
        graph.replay()
        assert torch.equal(y, case.run())


@in_each_format
def test_keeps_nan_to_its_token_and_zero_at_zero(hopper, draw):
    case = Case(hopper, draw=draw)
    with torch.no_grad():
        case.x[3, 200], case.x[4, 7], case.x[5] = torch.nan, torch.inf, 0
    y = case.run()
    assert y[3:5].isnan().all()
    assert y.isnan().sum() == y[3:5].numel()
    assert not y[5].any()


def test_refuses_weights_at_an_odd_address(hopper):
    case = Case(hopper)
    codes = case.down.weight
    moved = codes.new_empty(codes.numel() + 4)[4:].view_as(codes).copy_(codes)
    case.down = libmoe.Fp8(moved, case.down.scales)
    with pytest.raises(NotImplementedError, match=r"down.*multiple of 16"):
        case.run()


@in_each_format
def test_other_devices_run_as_without_it(draw):
    case = Case("cpu", T=100, draw=draw)
    y = case.run()
    libmoe.set_fp8_arithmetic(False)
    assert torch.equal(y, case.run())


def test_the_log_says_that_it_is_not_used():
    script = "import libmoe, test_fp8_arithmetic as t\n"
    script += "libmoe.set_fp8_arithmetic(True)\nt.Case('cpu', T=100).run()"
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "MOE_LOG": "1", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"cpu:0 uses no FP8 arithmetic, as this device has no" in done.stderr
