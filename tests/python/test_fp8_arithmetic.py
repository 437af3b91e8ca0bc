"""`set_fp8_arithmetic`, against an oracle that quantises the same way."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import libmoe
from reference import normal, random_ids

RUN = 128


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


class Case:
    def __init__(self, device, T=700, H=384, width=256, E=5, k=2, dtype=torch.bfloat16):
        self.x = normal(T, H, device=device, dtype=dtype)
        self.ids = random_ids(T, E, k, device)
        self.weights = torch.rand(T, k, device=device).add(0.5).requires_grad_()
        self.gate_up, self.gate_up_values = fp8(E, 2 * width, H, device)
        self.down, self.down_values = fp8(E, H, width, device)

    def run(self, tokens=slice(None)):
        operands = (self.x[tokens], self.ids[tokens], self.weights[tokens])
        return libmoe.experts(*operands, self.gate_up, self.down)

    @torch.no_grad()
    def oracle(self, quantise):
        y = torch.zeros_like(self.x, dtype=torch.float64)
        for expert in range(len(self.down_values)):
            tokens, choices = torch.where(self.ids == expert)
            z = quantise(self.x[tokens]) @ self.gate_up_values[expert].T
            gate, up = z.to(self.x.dtype).double().chunk(2, -1)
            out = quantise(F.silu(gate) * up) @ self.down_values[expert].T
            y.index_add_(0, tokens, out * self.weights[tokens, choices, None])
        return y


def error(got, want):
    return float((got.detach().double() - want.double()).norm() / want.double().norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("T", "H", "width"), [(700, 384, 256), (700, 336, 192), (60, 2880, 320), (3000, 80, 64)]
)
def test_matches_an_oracle_that_quantises(hopper, dtype, T, H, width):
    case = Case(hopper, T, H, width, dtype=dtype)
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


def test_gives_the_gradients_of_frozen_weights(hopper):
    case = Case(hopper)
    d_y = torch.randn_like(case.x)
    quantised = torch.autograd.grad(case.run(), (case.x, case.weights), d_y)
    libmoe.set_fp8_arithmetic(False)
    plain = torch.autograd.grad(case.run(), (case.x, case.weights), d_y)
    for got, want in zip(quantised, plain, strict=True):
        assert 0 < error(got, want) < 6e-2


def test_can_be_batch_invariant(hopper):
    libmoe.set_batch_invariant(True)
    case = Case(hopper)
    y = case.run()
    assert error(y, case.oracle(through_fp8)) < 1.5e-2
    for tokens in slice(5, 6), slice(100, 117), slice(300, 700):
        assert torch.equal(case.run(tokens), y[tokens])


@torch.no_grad()
def test_replays_from_a_graph(hopper):
    case = Case(hopper)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = case.run()
    for _ in range(2):
        case.x.normal_()
        case.ids.copy_(random_ids(*case.ids.shape[:1], 5, 2, hopper))
        graph.replay()
        assert torch.equal(y, case.run())


def test_keeps_nan_to_its_token_and_zero_at_zero(hopper):
    case = Case(hopper)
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


def test_other_devices_run_as_without_it():
    case = Case("cpu", T=100)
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
