"""libmoe's errors beside eager PyTorch's on the same normal inputs. `pytest -s` prints them."""

import pytest
import torch
import torch.nn.functional as F

import libmoe
import quantised
from reference import make_experts

NAMES = ["y", "x", "weights", "gate_up", "down"]
FUNCTIONS = {"swiglu": F.silu, "reglu": F.relu}


def eager(x, ids, weights, gate_up, down, activation):
    """Expert by expert, as transformers does it. Each operation rounds to its operands' type."""
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, choices = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        out = F.linear(FUNCTIONS[activation](gate) * up, down[expert])
        y = y.index_add(0, tokens, out * weights[tokens, choices, None])
    return y


def results(function, tensors, d_y, activation):
    y = function(**tensors, activation=activation)
    names = [name for name in NAMES[1:] if getattr(tensors[name], "requires_grad", False)]
    grads = torch.autograd.grad(y, [tensors[name] for name in names], d_y.to(y.dtype))
    return dict(zip(["y", *names], [y.detach(), *grads], strict=True))


def errors(got, want):
    """For each result: over the whole tensor, and of its worst row against the rows' mean norm."""
    found = {}
    for name, wanted in want.items():
        rows = (got[name].double() - wanted).flatten(1).norm(dim=1)
        found[name] = (rows.norm() / wanted.norm(), rows.max() * len(rows) ** 0.5 / wanted.norm())
    return found


@pytest.mark.parametrize(
    ("activation", "weights"), [("swiglu", "bf16"), ("swiglu", "fp8"), ("reglu", "fp8")]
)
def test_no_further_from_the_maths_than_eager(device, activation, weights):
    H, width, E = 256, 128, 4
    ours = make_experts(device, torch.bfloat16, T=1024, H=H, width=width, E=E, k=2)
    exact = {
        name: t.detach().double().requires_grad_() for name, t in ours.items() if name != "ids"
    }
    exact["ids"], theirs = ours["ids"], dict(ours)
    if weights == "fp8":
        for name, shape in ("gate_up", (2 * width, H)), ("down", (H, width)):
            ours[name], values = quantised.fp8(E, *shape, device, (128, 128))
            exact[name], theirs[name] = values.double(), values.bfloat16()
    d_y = torch.randn_like(ours["x"])
    want = results(eager, exact, d_y, activation)
    own = errors(results(libmoe.experts, ours, d_y, activation), want)
    eagers = errors(results(eager, theirs, d_y, activation), want)
    for name in want:
        print(f"\n{device} {activation} {weights} {name}:", end=" ")
        print("libmoe {:.1e} {:.1e}, eager {:.1e} {:.1e}".format(*own[name], *eagers[name]), end="")
        assert own[name][0] <= 1.02 * eagers[name][0], name  # both are mostly the same roundings
