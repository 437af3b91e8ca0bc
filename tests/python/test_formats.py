"""Every format, against the project that defines it."""

import dataclasses

import pytest
import torch

import foreign
import libmoe
import reference
from reference import BOUNDS, assert_same_function, make_experts

WRITERS = pytest.mark.parametrize("write", foreign.WRITERS.values(), ids=foreign.WRITERS)


def values_of(weight, inputs, dtype, device, rows):
    """Multiplies by the identity, so many rows at a time: few and many have different kernels."""
    identity = torch.eye(inputs, dtype=dtype, device=device)
    return torch.cat(
        [libmoe.grouped_linear(part, weight, None) for part in identity.split(rows)]
    ).T.cpu()


def stack(weights):
    """Single matrices as experts."""

    def join(name):
        first, *_ = parts = [getattr(weight, name) for weight in weights]
        if name == "tensor_scale":
            return torch.cat(parts)
        return torch.stack(parts) if isinstance(first, torch.Tensor) else first

    return type(weights[0])(*(join(field.name) for field in dataclasses.fields(weights[0])))


def experts_in(write, shape, device):
    weights, values = zip(
        *(write(matrix, device) for matrix in torch.randn(shape) / 16), strict=True
    )
    return stack(weights), torch.stack(values).double().to(device)


@WRITERS
@pytest.mark.parametrize("rows", [2, 512])
def test_the_values_are_the_writers_own_to_the_bit(device, write, rows):
    weight, want = write(torch.randn(128, 512) * torch.rand(128, 1), device)
    dtype = want.dtype if device.type == "cpu" or want.dtype != torch.float32 else torch.bfloat16
    assert want.count_nonzero() > want.numel() // 2
    assert torch.equal(values_of(weight, 512, dtype, device, rows), want.to(dtype))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "int4", "int4-zeros-bf16"])
def test_one_token_through_a_matrix_that_fills_a_gpu(gpu, name):
    width = 2176 if "zeros" in name else 2112  # whole groups
    weight, want = foreign.WRITERS[name](torch.randn(9024, width), gpu)
    if "int4" not in name:
        nan = 0x7F if name == "nvfp4" else 0xFF
        weight.scales.view(torch.uint8)[21, 5], want[21] = nan, torch.nan
    if name == "mxfp8":
        weight.weight.view(torch.uint8)[40, 77], want[40] = 0xFF, torch.nan
    for column in range(0, width, 53):
        x = torch.zeros(1, width, dtype=torch.bfloat16, device=gpu)
        x[0, column] = 1
        got = libmoe.grouped_linear(x, weight, None)[0].cpu()
        torch.testing.assert_close(got, want[:, column].bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_an_inverted_global_scale_moves_a_value_by_at_most_its_last_bit(device):
    weight, want = foreign.nvfp4(torch.randn(64, 256), device, global_scale=633.3)
    got = values_of(weight, 256, want.dtype, device, 256)
    assert (got != want).float().mean() < 0.01
    torch.testing.assert_close(got, want, rtol=2**-7, atol=0)


def test_int8_arithmetic_is_off_until_it_is_asked_for():
    weight, values = foreign.WRITERS["Q4_0"](torch.randn(64, 256), torch.device("cpu"))
    x = torch.randn(3, 256)
    want = x.double() @ values.double().T

    def error():
        return (libmoe.grouped_linear(x, weight, None) - want).norm() / want.norm()

    libmoe.set_int8_arithmetic(True)
    try:
        rounded = error()
    finally:
        libmoe.set_int8_arithmetic(False)
    assert error() < 1e-5 and rounded < 0.01
    assert rounded > 1e-3 or "avx2" not in libmoe.describe("cpu").tiers


@WRITERS
@pytest.mark.parametrize("tokens", [3, 60])
def test_experts_train_through_it_beside_another_format(device, write, tokens):
    gate, up, down = (
        experts_in(each, (3, 256, 256), device) for each in (write, foreign.nvfp4, write)
    )
    tensors = make_experts(device, torch.bfloat16, T=tokens, H=256, width=256, E=3, k=2)
    del tensors["gate_up"], tensors["down"]
    plain = {"gate_up": torch.cat([gate[1], up[1]], 1), "down": down[1], "storage": torch.bfloat16}
    assert_same_function(
        lambda **rest: libmoe.experts(gate_up=(gate[0], up[0]), down=down[0], **rest),
        lambda **rest: reference.experts(**plain, **rest),
        tensors,
        BOUNDS[torch.bfloat16],
        weights=2 * BOUNDS[torch.bfloat16],  # the manual's bound where k is under 16
    )


def test_it_compiles_with_an_adapter(device):
    weight, _ = foreign.nvfp4(torch.randn(64, 32), device)
    a, b, x = (
        torch.randn(shape, device=device).bfloat16() for shape in [(8, 32), (64, 8), (5, 32)]
    )

    def run(x):
        return libmoe.grouped_linear(x, libmoe.LoRA(weight, a, b), None)

    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


@pytest.mark.parametrize(
    ("field", "change", "text"),
    [
        ("codes", lambda t: t[:, :-1], "weight: expected shape .1 or more, 16., got .64, 15."),
        ("scales", lambda t: t[:, :1], "weight.scales: expected shape .64, 2."),
        ("scales", lambda t: t.view(torch.uint8), "weight.scales: expected torch.float8_e4m3fn"),
        ("tensor_scale", lambda t: t.repeat(2), "weight.tensor_scale: expected shape .1."),
        ("tensor_scale", lambda t: t.requires_grad_(), "has no gradient"),
    ],
)
def test_a_wrong_tensor_is_named(field, change, text):
    weight, _ = foreign.nvfp4(torch.randn(64, 32), "cpu")
    weight = dataclasses.replace(weight, **{field: change(getattr(weight, field))})
    with pytest.raises(ValueError, match=text):
        libmoe.grouped_linear(torch.randn(2, 32), weight, None)


def test_a_scale_for_each_channel_takes_any_width(device):
    codes, scales = torch.randn(8, 45).to(torch.float8_e4m3fn), torch.rand(8, 1)
    weight = libmoe.Fp8(codes.to(device), scales.to(device), (1, 45))
    assert torch.equal(
        values_of(weight, 45, torch.half, device, 45), (codes.float() * scales).half()
    )
    with pytest.raises(
        ValueError, match=r"weight.block: expected a multiple of 32 inputs, or all 45"
    ):
        values_of(dataclasses.replace(weight, block=(1, 44)), 45, torch.half, device, 45)


def test_a_gguf_file_is_read_where_it_lies(tmp_path):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q5_1
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen3moe")
    writer.add_tensor(
        "blk.0.ffn_up_exps.weight",
        gguf.quantize(torch.randn(2, 8, 64).numpy(), kind),
        raw_dtype=kind,
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    stored = gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors[0]
    weight = libmoe.Gguf(torch.from_numpy(stored.data), stored.tensor_type.name)
    got = libmoe.grouped_linear(torch.eye(64).repeat(2, 1), weight, torch.tensor([0, 64, 128]))
    assert torch.equal(got.view(2, 64, 8).mT, torch.from_numpy(gguf.dequantize(stored.data, kind)))
    with pytest.raises(ValueError, match=r"weight.type: expected 'Q4_0' or .* got 'IQ1_S'"):
        libmoe.grouped_linear(torch.eye(64), libmoe.Gguf(weight.blocks[0], "IQ1_S"), None)
    with pytest.raises(ValueError, match="weight: expected whole blocks of 256 inputs, got 64"):
        libmoe.grouped_linear(torch.eye(64), libmoe.Gguf(weight.blocks[0], "Q4_K"), None)
