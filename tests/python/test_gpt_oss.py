"""The reference layer: transformers' own GptOssMLP, in fp64, beside `libmoe.layer`."""

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssMLP

import libmoe
from reference import BOUNDS, assert_near


def make_module(width, device, dtype):
    config = GptOssConfig(
        hidden_size=width, intermediate_size=width, num_local_experts=8, num_experts_per_tok=2
    )
    config._experts_implementation = "eager"
    with device:
        module = GptOssMLP(config)
    for parameter in module.parameters():
        torch.nn.init.xavier_uniform_(parameter if parameter.ndim > 1 else parameter[None])
    return module.to(dtype).double()


def use_ids(module, ids):
    """Gives the router libmoe's choice, once that is seen to be its own but for near-ties."""

    def hook(_module, _inputs, outputs):
        logits = outputs[0]
        chosen = logits.gather(1, ids)
        assert (chosen - logits.topk(2).values).abs().max() <= 1e-4
        return logits, chosen.softmax(1), ids

    module.router.register_forward_hook(hook)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("length", "width"), [(64, 360), pytest.param(1024, 2880, marks=pytest.mark.large)]
)
def test_output_and_every_gradient(device, dtype, length, width):
    module = make_module(width, device, dtype)
    theirs = dict(module.named_parameters())
    theirs["x"] = torch.randn(4, length, width, device=device).to(dtype).double().requires_grad_()
    ours = {name: t.detach().to(dtype).requires_grad_() for name, t in theirs.items()}
    assert len(ours) == 7

    y, routing = libmoe.layer(
        ours["x"],
        ours["router.weight"],
        ours["experts.gate_up_proj"].mT,
        ours["experts.down_proj"].mT,
        k=2,
        router_bias=ours["router.bias"],
        gate_up_bias=ours["experts.gate_up_proj_bias"],
        down_bias=ours["experts.down_proj_bias"],
        activation="gpt_oss",
        return_routing=True,
    )
    use_ids(module, routing.ids.flatten(0, 1))
    want, _ = module(theirs["x"])
    assert_near(y.flatten(0, 1), want.flatten(0, 1), BOUNDS[dtype])

    (of_mean,) = torch.autograd.grad(y.mean(), y)
    for d_y in (of_mean, torch.randn_like(y)):
        grads = torch.autograd.grad(y, [*ours.values()], d_y, retain_graph=True)
        wanted = torch.autograd.grad(want, [*theirs.values()], d_y.double(), retain_graph=True)
        for name, got, expected in zip(ours, grads, wanted, strict=True):
            rows = (-1, width) if name == "x" else got.shape
            assert_near(got.reshape(rows), expected.reshape(rows), BOUNDS[dtype], name)
        del grads, wanted
