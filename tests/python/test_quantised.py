"""Quantised weights and adapters in the functions."""

import pytest
import torch

import libmoe
import reference
from quantised import fp8, mxfp4
from reference import BOUNDS, assert_near, assert_same_function, make_experts, normal

FORMATS = pytest.mark.parametrize("draw", [mxfp4, fp8])
E, H, WIDTH = 6, 64, 96


def without_weights(device, dtype, tokens):
    tensors = make_experts(device, dtype, T=tokens, H=H, width=WIDTH, E=E, bias=True)
    del tensors["gate_up"], tensors["down"]
    return tensors


def adapters(device, dtype, rank=8):
    shapes = {"a1": (rank, H), "b1": (2 * WIDTH, rank), "a2": (rank, WIDTH), "b2": (H, rank)}
    return {n: normal(E, *s, device=device, dtype=dtype, scale=0.1) for n, s in shapes.items()}


def adapted(gate_up, down):
    def run(a1, b1, a2, b2, **rest):
        first, last = libmoe.LoRA(gate_up, a1, b1, 2.0), libmoe.LoRA(down, a2, b2)
        return libmoe.experts(gate_up=first, down=last, **rest)

    return run


def merged(gate_up, down):
    def run(a1, b1, a2, b2, **rest):
        first, last = gate_up + 2 * b1 @ a1, down + b2 @ a2
        return reference.experts(gate_up=first, down=last, storage=torch.float16, **rest)

    return run


@FORMATS
@pytest.mark.parametrize("tokens", [3, 150])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_experts_train_through_frozen_codes(device, draw, tokens, dtype):
    (gate_up, first), (down, last) = draw(E, 2 * WIDTH, H, device), draw(E, H, WIDTH, device)
    tensors = without_weights(device, dtype, tokens)
    if dtype == torch.float32 and device.type != "cpu":
        with pytest.raises(NotImplementedError, match="only a CPU"):
            libmoe.experts(gate_up=gate_up, down=down, **tensors)
        return
    assert_same_function(
        lambda **rest: libmoe.experts(gate_up=gate_up, down=down, **rest),
        lambda **rest: reference.experts(
            gate_up=first.double(), down=last.double(), storage=dtype, **rest
        ),
        tensors,
        BOUNDS[dtype],
    )


def test_codes_may_start_at_any_address(device):
    def shifted(weight):
        blocks = torch.cat([weight.blocks.new_zeros(1), weight.blocks.flatten()])[1:]
        return libmoe.Mxfp4(blocks.view_as(weight.blocks), weight.scales)

    (gate_up, first), (down, last) = mxfp4(E, 2 * WIDTH, H, device), mxfp4(E, H, WIDTH, device)
    assert_same_function(
        lambda **rest: libmoe.experts(gate_up=shifted(gate_up), down=shifted(down), **rest),
        lambda **rest: reference.experts(
            gate_up=first.double(), down=last.double(), storage=torch.float16, **rest
        ),
        without_weights(device, torch.float16, 150),
        BOUNDS[torch.float16],
    )


@pytest.mark.parametrize("draw", [mxfp4, fp8, None])
def test_adapters_get_their_gradients(device, draw):
    drawn = [(draw or mxfp4)(E, *shape, device) for shape in ((2 * WIDTH, H), (H, WIDTH))]
    bases = [packed if draw else values.half() for packed, values in drawn]
    tensors = without_weights(device, torch.float16, 40) | adapters(device, torch.float16)
    theirs = merged(*(values.double() for _, values in drawn))
    assert_same_function(adapted(*bases), theirs, tensors, BOUNDS[torch.float16])


def test_a_scale_that_starts_at_one_can_learn(device):
    def ours(down, a2, b2, scale, **rest):
        return libmoe.experts(down=libmoe.LoRA(down, a2, b2, scale), **rest)

    def theirs(down, a2, b2, scale, **rest):
        return reference.experts(down=down + scale * b2 @ a2, **rest)

    tensors = make_experts(device, torch.float64, H=H, width=WIDTH, E=E)
    tensors |= {n: t for n, t in adapters(device, torch.float64).items() if n in ("a2", "b2")}
    tensors["scale"] = torch.ones((), device=device, dtype=torch.float64, requires_grad=True)
    assert_same_function(ours, theirs, tensors, 1e-12)


@FORMATS
def test_compiled_under_autocast(device, draw):
    function = adapted(draw(E, 2 * WIDTH, H, device)[0], draw(E, H, WIDTH, device)[0])
    tensors = without_weights(device, torch.float32, 9) | adapters(device, torch.float32)
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    torch.compiler.reset()
    results = []
    for run in function, torch.compile(function, fullgraph=True, backend="aot_eager"):
        with torch.autocast(device.type, torch.bfloat16):
            y = run(**tensors)
        results.append([y, *torch.autograd.grad(y.sum(), leaves)])
    assert results[0][0].dtype == torch.bfloat16
    assert all(map(torch.equal, *results))


def test_a_linear_layer_and_a_shared_expert(device):
    x = normal(5, H, device=device, dtype=torch.float16)
    (packed, values), (down, _) = fp8(E, 2 * WIDTH, H, device), fp8(E, H, WIDTH, device)
    first, last = (libmoe.Fp8(w.weight[0], w.scales[0], w.block) for w in (packed, down))
    z = libmoe.grouped_linear(x, first, None)
    assert_near(z, x.float() @ values[0].T, 2e-3)
    arguments = (x, normal(E, H, device=device, dtype=x.dtype), packed, down, 2)
    shared = libmoe.grouped_linear(libmoe.activate(z), last, None)
    y = libmoe.layer(*arguments, shared=libmoe.SharedExpert(first, last))
    assert_near(y, libmoe.layer(*arguments).float() + shared, 2e-3)


def test_refusals(device):
    x, offsets = torch.ones(4, H, device=device).half(), torch.tensor([0, 4], device=device)
    mx, f8 = mxfp4(1, 32, H, device)[0], fp8(1, 32, H, device)[0]
    a = torch.ones(1, 4, H, device=device)
    for weight, complaint in [
        (libmoe.Fp8(f8.weight.clone().requires_grad_(), f8.scales, f8.block), "has no gradient"),
        (libmoe.Fp8(f8.weight, f8.scales), r"scales: expected shape \[1, 1, 1\], got \[1, 2, 2\]"),
        (libmoe.Fp8(f8.weight, f8.scales, (16, 48)), "block: expected a multiple of 32"),
        (libmoe.Fp8(f8.weight.mT.contiguous().mT, f8.scales, f8.block), "unit inner stride"),
        (libmoe.Fp8(f8.weight.half(), f8.scales), "weight: expected torch.float8_e4m3fn"),
        (f8.weight, "scales: missing"),
        (libmoe.Mxfp4(mx.blocks, mx.scales.float()), "scales: expected torch.uint8"),
        (libmoe.Mxfp4(mx.blocks.flatten(-2), mx.scales), "blocks: expected shape"),
        (libmoe.LoRA(mx, a, a), r"weight.b: expected shape \[1, 32, 4\]"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            libmoe.grouped_linear(x, weight, offsets)


def test_a_gpu_widens_a_few_experts_at_a_time(gpu):
    experts, width, tokens = 100, 2048, 2048
    drawn = [mxfp4(1, outputs, width, gpu) for outputs in (2 * width, width)]
    factors = torch.arange(experts, dtype=torch.uint8, device=gpu)[:, None, None] % 3
    packed = [
        libmoe.Mxfp4(codes.blocks.expand(experts, -1, -1, -1), codes.scales - 3 - factors)
        for codes, _ in drawn
    ]
    plain = [values.half() * 0.5 ** (3 + factors).half() for _, values in drawn]
    x = normal(tokens, width, device=gpu, dtype=torch.float16)
    ids, weights = reference.random_ids(tokens, experts, 2, gpu), normal(tokens, 2, device=gpu)

    def step(gate_up, down):
        torch.cuda.reset_peak_memory_stats()
        y = libmoe.experts(x, ids, weights, gate_up, down)
        results = [y, *torch.autograd.grad(y, (x, weights), x.detach())]
        return [result.cpu() for result in results], torch.cuda.max_memory_allocated()

    (want, base), (got, peak) = step(*plain), step(*packed)
    assert peak - base <= 260 << 20 < plain[1].nbytes
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, 1e-3)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_gpu_decodes_fp8_for_many_rows_as_it_would_widen_it(gpu, shift):
    """A batch-invariant call always widens. Shifted codes are too awkward for a matrix tier."""
    tensors = make_experts(gpu, torch.bfloat16, T=4000, H=512, width=256, E=40, k=2)
    for name in "gate_up", "down":
        codes, _ = fp8(*tensors[name].shape, gpu, block=(128, 128))
        room = codes.weight.new_empty(shift + codes.weight.numel())
        moved = room[shift:].view_as(codes.weight).copy_(codes.weight)
        tensors[name] = libmoe.Fp8(moved, codes.scales, codes.block)
    got = libmoe.experts(**tensors)
    libmoe.set_batch_invariant(True)
    try:
        want = libmoe.experts(**tensors)
    finally:
        libmoe.set_batch_invariant(False)
    assert_near(got, want, BOUNDS[torch.bfloat16] if shift else 0)
