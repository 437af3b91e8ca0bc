import subprocess
from pathlib import Path

import pytest
import torch

import libmoe
from libmoe import _device
from reference import make_experts

BAD_EXPERTS = [
    ({"down": lambda t: t[:, :, :5]}, ValueError, "down: expected .*, got "),
    ({"gate_up": torch.Tensor.double}, ValueError, "gate_up: expected fp32.*fp64"),
    ({"ids": torch.Tensor.float}, ValueError, "ids: expected int32 or int64"),
    ({"ids": torch.Tensor.short}, ValueError, "ids: libmoe does not take torch.int16"),
    ({"weights": lambda t: t[1:]}, ValueError, r"weights: expected .*37.*36"),
    ({"live_tokens": lambda _: 3}, TypeError, "live_tokens: expected a tensor"),
    (
        {"x": lambda t: t[None], "ids": lambda t: t[:, None]},
        ValueError,
        r"ids: expected the leading dimensions \[1, 37\], got \[37, 1\]",
    ),
    ({"x": lambda t: t.sum()}, ValueError, "x: expected at least one dimension"),
    ({"x": lambda t: t.tolist()}, TypeError, "x: expected a tensor"),
    ({"down": lambda t: t.tolist()}, TypeError, "down: expected a tensor"),
    ({"down": lambda t: t[None, None]}, ValueError, "down: too many dimensions"),
    ({"down": lambda t: None}, TypeError, "down: expected a tensor.*NoneType"),
    ({"down": torch._neg_view}, ValueError, "down: a lazily negated view"),
    ({"x": lambda t: t.to("meta")}, ValueError, "x: .* on meta"),
    ({"down": lambda t: t.to("meta")}, ValueError, "down: .* on meta"),
    ({"activation": lambda _: "swoosh"}, ValueError, "activation: .*swiglu.*'swoosh'"),
    (
        {"activation": lambda _: libmoe.Activation(limit=0)},
        ValueError,
        "activation.limit: may not be zero",
    ),
    ({"capacity": lambda _: 0}, ValueError, "capacity: expected 1"),
    ({"capacity": lambda _: 2**32 + 1}, ValueError, "capacity: 4294967297 is out of range"),
    ({"capacity": lambda _: 1.5}, TypeError, "capacity: expected an int"),
    ({"keep": lambda _: "heaviest"}, ValueError, "keep: expected 'lowest_slot' or"),
    ({"down_bias": lambda _: torch.zeros(3)}, ValueError, "down_bias: expected"),
    ({"gate_up": lambda t: (t, t[:, 1:])}, ValueError, r"gate_up\[1\]: expected shape"),
    ({"gate_up": lambda t: libmoe.Fp8(t, t)}, ValueError, "gate_up.weight: expected torch.float8"),
    (
        {"gate_up": lambda t: libmoe.Fp8(t.to(torch.float8_e4m3fn), t, 128)},
        TypeError,
        "gate_up.block: expected a pair",
    ),
    ({"down": lambda t: libmoe.Mxfp4(None, t)}, TypeError, "down.blocks: expected a tensor"),
    ({"down": lambda t: libmoe.LoRA(t, t, t[:1])}, ValueError, "down.b: expected shape"),
    ({"accumulate_into": lambda _: torch.zeros(2)}, TypeError, "accumulate_into: expected a pair"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_EXPERTS)
def test_experts(device, changes, kind, message):
    operands = make_experts(device)
    operands |= {name: change(operands.get(name)) for name, change in changes.items()}
    with pytest.raises(kind, match="^" + message):
        libmoe.experts(**operands)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 9}, "k: expected 1 to 8"),
        ({"k": 0}, "k: expected 1 or more"),
        ({"score": "tanh"}, "score: expected 'softmax' or 'sigmoid'.*'tanh'"),
        ({"scale": 0}, "scale: may not be zero"),
        ({"keep_groups": 0}, "keep_groups: expected 1 or more"),
        ({"groups": 3}, "groups: 3 does not divide"),
        ({"bias": torch.zeros(7)}, "bias: expected"),
        ({"dtype": torch.float16}, "dtype: expected fp32"),
        ({"id_dtype": torch.float32}, "id_dtype: expected int32"),
        ({"ids": torch.zeros(3, 1, dtype=torch.int32)}, "ids: expected shape"),
    ],
)
def test_route(options, message):
    with pytest.raises(ValueError, match="^" + message):
        libmoe.route(torch.zeros(3, 8), **{"k": 2, **options})


def test_a_tensor_is_not_taken_for_a_number():
    with pytest.raises(TypeError, match=r"^scale: expected a number, got a tensor"):
        libmoe.route(torch.zeros(3, 8), 2, scale=torch.tensor(2.0))


def test_the_layer_and_the_gemm_name_their_own_arguments():
    x, router, gate_up, down = map(torch.zeros, [(3, 8), (4, 8), (4, 6, 8), (4, 8, 3)])
    plan, bad = libmoe.plan(torch.zeros(3, 2, dtype=torch.int32), 4), torch.zeros(5)
    for name, option, value in [
        ("router_bias", "router_bias", bad),
        ("selection_bias", "selection_bias", bad),
        ("shared.gate", "shared", libmoe.SharedExpert(gate_up[0], down[0], gate=bad)),
        ("shared.down", "shared", libmoe.SharedExpert(gate_up[0], bad)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            libmoe.layer(x, router, gate_up, down, 2, **{option: value})
    for name, value in {
        "x": x[:2], "weight": down, "bias": bad, "x_at": "tokens", "out_at": "token",
        "dtype": torch.float16,
    }.items():  # fmt: skip
        arguments = {"x": x, "weight": gate_up, "plan": plan, "x_at": "token", name: value}
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            libmoe.grouped_linear(**arguments)


def test_no_stage_takes_a_transposed_batch():
    ids, x, weights = torch.randint(4, (2, 3, 2)), torch.randn(2, 3, 8), torch.rand(3, 2, 2)
    plan, weight, rows = libmoe.plan(ids, 4), torch.randn(4, 5, 8), torch.randn(12, 8)
    for call in [
        lambda: libmoe.plan(ids, 4, capacity=2, keep="largest_weight", weights=weights),
        lambda: libmoe.grouped_linear(x, weight, plan, weights=weights, x_at="token"),
        lambda: libmoe.combine(rows, ids, weights),
        lambda: libmoe.combine_product(rows, ids, x.transpose(0, 1)),
    ]:
        with pytest.raises(ValueError, match="expected the leading dimensions"):
            call()


def test_a_meta_weight_is_refused_on_the_dispatchers_path_too():
    operands = make_experts("cpu")
    operands["down"] = operands["down"].to("meta")
    with torch.autocast("cpu"), pytest.raises(ValueError, match=r"^down: .* on meta"):
        libmoe.experts(**operands)


def test_meta_counts_do_not_pass_for_an_update():
    with pytest.raises(ValueError, match=r"^counts: .* on meta"):
        libmoe.update_bias(torch.zeros(4), torch.arange(4, device="meta"), 0.1)


def test_a_host_tensor_beside_gpu_ones(gpu):
    operands = make_experts(gpu)
    with pytest.raises(ValueError, match="ids: expected a tensor on cuda:0, got one on cpu"):
        libmoe.experts(**{**operands, "ids": operands["ids"].cpu()})


def test_choice_of_driver(monkeypatch):
    def choices():
        return [_device.backend_for(torch.device(kind)) for kind in ("cpu", "cuda")]

    monkeypatch.delenv("MOE_BACKEND", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    assert choices() == ["cpu", "cuda"]
    for name, gpu in [("cpu", "cuda"), ("opencl", "cuda"), (" HIP:1", "hip"), ("", "cuda")]:
        monkeypatch.setenv("MOE_BACKEND", name)
        assert choices() == ["cpu", gpu]
    monkeypatch.setattr(torch, "corex", True, raising=False)
    assert choices() == ["cpu", "corex"]
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert choices() == ["cpu", "hip"]
    monkeypatch.setenv("MOE_BACKEND", "abacus")
    with pytest.raises(RuntimeError, match='backend "abacus": unknown'):
        choices()


def test_a_missing_driver_says_how_to_build_it(monkeypatch):
    if Path(libmoe.__file__).with_name("libmoe_corex.so").exists():
        pytest.skip("the CoreX driver is built")
    monkeypatch.delenv("MOE_DRIVER_PATH", raising=False)
    monkeypatch.setenv("MOE_BACKEND", "corex")
    with pytest.raises(RuntimeError, match=r"cmake\.define\.MOE_COREX=ON"):
        _device.Device(torch.device("cuda:0"))


def test_another_major_version_of_hip_is_named(monkeypatch, tmp_path):
    link = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-o"]
    subprocess.run([*link, tmp_path / "hip.so", "-Wl,-soname,libamdhip64.so.6"], check=True)
    needs = ["-Wl,--no-as-needed", tmp_path / "hip.so"]
    subprocess.run([*link, tmp_path / "libmoe_hip.so", *needs], check=True)
    monkeypatch.setenv("MOE_DRIVER_PATH", f"/nowhere:{tmp_path}")
    monkeypatch.delenv("MOE_BACKEND", raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    with pytest.raises(RuntimeError, match=r"built for HIP 6, but this PyTorch uses HIP 7\.1"):
        _device.Device(torch.device("cuda:0"))
    _device._check_hip_version("6.4.43482")


def test_tokens_are_not_taken_for_a_plans_rows():
    operands = make_experts("cpu")
    plan = libmoe.plan(operands["ids"], len(operands["down"]))
    with pytest.raises(ValueError, match="is x_at right"):
        libmoe.grouped_linear(operands["x"], operands["gate_up"], plan)


def test_the_balance_loss_needs_counts():
    with pytest.raises(TypeError, match="counts"):
        libmoe.balance_loss(torch.zeros(3, 8), None, 2)


def test_higher_and_forward_derivatives_are_refused():
    operands = make_experts("cpu")
    x = operands.pop("x")
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(libmoe.experts(x, **operands).sum(), x, create_graph=True)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        for call in lambda: libmoe.experts(dual, **operands), lambda: libmoe.route(dual, 2):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("left", [0, 0.5])
@pytest.mark.parametrize("name", ["x", "weights", "gate_up", "down"])
def test_a_view_of_a_freed_storage(device, name, left, autocast):
    operands = make_experts(device)
    flat = torch.stack([operands[name].detach()] * 2)
    operands[name] = flat[1]
    flat.untyped_storage().resize_(int(left * flat.nbytes))
    refusal = pytest.raises(ValueError, match=f"^{name}: its storage has been freed")
    with refusal, torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        libmoe.experts(**operands)


def test_a_storage_freed_before_backward_or_routing(device):
    flat = torch.randn(2, 8, 8, device=device)
    y = libmoe.grouped_linear(flat[0].clone().requires_grad_(), flat[1], None)
    logits = flat[1]
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^weight: its storage"):
        y.sum().backward()
    with pytest.raises(ValueError, match=r"^logits: its storage"):
        libmoe.route(logits, 2)


def test_a_count_past_its_limit_is_refused_before_its_outputs_are_allocated(device):
    x, many = torch.zeros(1000, 8, device=device), 10**9
    ids = torch.zeros(1000, 2, dtype=torch.int32, device=device)
    experts = x.new_zeros(8, 8), x.new_zeros(8, 4, 8), x.new_zeros(8, 8, 2)
    plan = libmoe.plan(ids, 4096)
    for name, call in [
        ("k", lambda: libmoe.route(x, many)),
        ("k", lambda: libmoe.route(x[None], many)),
        ("k", lambda: libmoe.route(x, many, ids=ids)),
        ("k", lambda: libmoe.layer(x, *experts, many, return_routing=True)),
        ("capacity", lambda: libmoe.plan(ids, 4096, capacity=many, padded=True)),
        ("sizes", lambda: plan.tile_maps(16, many)),
        ("block", lambda: plan.align_blocks(many)),
        ("num_experts", lambda: libmoe.MoE(4096, 4096, many, 2)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            call()
