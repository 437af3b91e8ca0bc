"""The maths of docs/semantics.md in plain PyTorch, and the measure that results are held to."""

import torch
import torch.nn.functional as F

BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
DTYPES = list(BOUNDS)

SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: F.softplus(z, threshold=50).sqrt(),
    "identity": lambda z: z,
}
FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda z: F.relu(z) ** 2,
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}


def assert_near(got, want, bound, name="result"):
    """Bounds the error of each row, or each expert, by its norm or by the rows' mean one."""
    assert got.shape == want.shape, name
    rows = want.shape[0] if want.ndim > 1 else 1
    got, want = (t.detach().double().reshape(rows, -1) for t in (got, want.to(got.device)))
    norms = want.norm(dim=1)
    assert norms.max() > 0, f"{name}: the reference is all zeros"
    error = ((got - want).norm(dim=1) / norms.clamp(min=norms.square().mean().sqrt())).max()
    assert error <= bound, f"{name}: error {error:.3g}, bound {bound:.3g}"


def widen(tensors):
    """fp64 copies that are leaves of their own graph."""
    return {
        name: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in tensors.items()
    }


def assert_same_function(ours, theirs, tensors, bound, **own_bounds):
    """Compares the result, and the gradient of each tensor that asks for one, with fp64."""
    wide = widen(tensors)
    got, want = ours(**tensors), theirs(**wide)
    assert_near(got.flatten(0, -2), want.flatten(0, -2), bound)
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    d_out = torch.randn_like(got)
    grads = torch.autograd.grad(got, [tensors[name] for name in names], d_out)
    wanted = torch.autograd.grad(want, [wide[name] for name in names], d_out.double())
    for name, grad, reference in zip(names, grads, wanted, strict=True):
        assert grad.dtype == tensors[name].dtype
        assert_near(grad, reference, own_bounds.get(name, bound), f"gradient of {name}")


def normal(*shape, device, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()


def random_ids(tokens, experts, k, device):
    return torch.rand(tokens, experts, device=device).topk(k).indices


def make_experts(device, dtype=torch.float32, T=37, H=64, width=48, E=6, k=2, bias=False, gates=2):
    """The operands of `libmoe.experts`, by name."""
    like = {"device": device, "dtype": dtype}
    tensors = {
        "x": normal(T, H, **like),
        "ids": random_ids(T, E, k, device),
        "weights": torch.rand(T, k, device=device).add(0.5).to(dtype).requires_grad_(),
        "gate_up": normal(E, gates * width, H, **like, scale=H**-0.5),
        "down": normal(E, H, width, **like, scale=width**-0.5),
    }
    if bias:
        tensors["gate_up_bias"] = normal(E, gates * width, **like, scale=0.3)
        tensors["down_bias"] = normal(E, H, **like, scale=0.3)
    return tensors


def make_layer(device, dtype=torch.float32, **sizes):
    """The tensor operands of `libmoe.layer`, by name."""
    tensors = make_experts(device, dtype, **sizes)
    del tensors["ids"], tensors["weights"]
    E, H, _ = tensors["down"].shape
    return {**tensors, "router": normal(E, H, device=device, dtype=dtype, scale=H**-0.5)}


def choose(keys, k):
    return keys.sort(descending=True, stable=True).indices[..., :k]


def route_weights(logits, ids, score="softmax", renormalize=True, scale=1.0):
    weights = SCORES[score](logits).gather(-1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if score == "softmax" else 1e-20))
    return weights * scale


def activate(z, activation="swiglu"):
    if activation == "gpt_oss":
        gate, up = z[..., ::2].clamp(max=7), z[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation in GATES:
        gate, up = z.chunk(2, -1)
        return FUNCTIONS[GATES[activation]](gate) * up
    return FUNCTIONS[activation](z)


def experts(
    x,
    ids,
    weights,
    gate_up,
    down,
    gate_up_bias=None,
    down_bias=None,
    activation="swiglu",
    weight_on_input=False,
    storage=None,
):
    """`storage` is the type that z is rounded to, which the gradients do not see."""
    y = torch.zeros_like(x)
    for e in range(len(down)):
        token, choice = torch.where(ids == e)
        w = weights[token, choice, None]
        b1, b2 = (None if bias is None else bias[e] for bias in (gate_up_bias, down_bias))
        z = F.linear(x[token] * w if weight_on_input else x[token], gate_up[e], b1)
        if storage is not None:
            z = z + (z.to(storage) - z).detach()
        out = F.linear(activate(z, activation), down[e], b2)
        y = y.index_add(0, token, out if weight_on_input else out * w)
    return y


def plan(ids, num_experts):
    """counts, offsets, row_to_slot and slot_to_row."""
    flat = ids.flatten().long()
    keys = flat.where((flat >= 0) & (flat < num_experts), num_experts)
    counts = keys.bincount(minlength=num_experts + 1)[:num_experts]
    order = keys.argsort(stable=True)
    row_to_slot = order.where(keys[order] < num_experts, -1)
    slot_to_row = order.argsort().where(keys < num_experts, -1).view(ids.shape)
    return [t.int() for t in (counts, F.pad(counts.cumsum(0), (1, 0)), row_to_slot, slot_to_row)]
