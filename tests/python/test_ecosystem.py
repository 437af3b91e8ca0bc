"""A patched model beside an eager one, under the tools that hook its modules."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import libmoe
import ranks
import reference
import tiny
from spy import Spy


def pair(family="qwen3_moe", **overrides):
    ours, eager = (tiny.causal_model(family, **overrides) for _ in range(2))
    assert libmoe.patch(ours).changed
    return ours, eager


def step(model, tokens, **options):
    output = model(tokens, labels=tokens, use_cache=False, **options)
    output.loss.backward()
    return {"logits": output.logits, **tiny.gradients(model)}


def test_from_pretrained(tmp_path):
    eager, tokens = tiny.causal_model(), tiny.tokens()
    eager.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with Spy() as spy:
        got = step(load(tmp_path, experts_implementation="libmoe"), tokens)
    assert spy.names == 2 * ["experts"] + 2 * ["experts_backward"]
    tiny.assert_same_tensors(got, step(eager, tokens))


def test_patch_keeps_the_state_dict_and_survives_copies():
    (ours, eager), tokens = pair(), tiny.tokens()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert str(libmoe.patch(ours)).splitlines() == [
        "libmoe runs 2 x Qwen3MoeExperts",
        "libmoe runs 2 x Qwen3MoeTopKRouter",
    ]
    want = step(eager, tokens)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        tiny.assert_same_tensors(step(twin, tokens), want)
    assert not tiny.gradients(ours)


def test_patch_leaves_what_it_does_not_know():
    assert "left 2 x PhimoeTopKRouter" in str(libmoe.patch(tiny.text_model("phimoe")))
    model = tiny.text_model("mixtral")
    model.layers[0].mlp.gate.forward = own = lambda x: x
    assert list(libmoe.patch(model).left) == ["layers.0.mlp.gate"]
    assert model.layers[0].mlp.gate.forward is own
    assert "no MoE module" in str(libmoe.patch(torch.nn.Linear(2, 2)))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_auxiliary_loss(family):
    tokens = tiny.tokens()
    models = pair(family, router_aux_loss_coef=1.0)
    tiny.assert_same_tensors(*(step(m, tokens, output_router_logits=True) for m in models))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_lora_on_expert_parameters(family, patch_first):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    targets += ["gate.weight"] if family == "qwen3_moe" else []
    tokens, results = tiny.tokens(), []
    for patched in (True, False):
        model = tiny.causal_model(family)
        if patched and patch_first:
            libmoe.patch(model)
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets)
        model = tiny.randomize(peft.get_peft_model(model, config))
        if patched and not patch_first:
            libmoe.patch(model)
        with Spy() as spy:
            results.append(step(model, tokens))
        assert ({"experts", "route"} <= set(spy.names)) == patched
    assert sum("lora_" in name for name in results[0]) == 2 * 2 * len(targets)
    tiny.assert_same_tensors(*results)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_accelerate_offload(family, patch_first, tmp_path):
    ours, eager, tokens = tiny.causal_model(family), tiny.causal_model(family), tiny.tokens()
    if patch_first:
        libmoe.patch(ours)
    accelerate.disk_offload(ours.model.layers, tmp_path, execution_device="cpu")
    if not patch_first:
        libmoe.patch(ours)
    assert all(parameter.is_meta for parameter in ours.model.layers.parameters())
    with torch.no_grad(), Spy() as spy:
        tiny.assert_same_tensors(*({"logits": model(tokens).logits} for model in (ours, eager)))
    assert spy.names == 2 * ["route", "experts"]


def test_generate(device):
    ours, eager = (model.to(device).eval() for model in pair())
    prompt, options = tiny.tokens(device=device), {"min_new_tokens": 12, "max_new_tokens": 12}
    with Spy() as spy:
        got = ours.generate(prompt, do_sample=False, **options)
    assert spy.names.count("experts") == 2 * 12
    assert torch.equal(got, eager.generate(prompt, do_sample=False, **options))


def test_trainer(tmp_path):
    data = [{"input_ids": row, "labels": row} for row in tiny.tokens(batch=16)]
    results = []
    for model in pair():
        before = copy.deepcopy(model.state_dict())
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=4,
            optim="sgd",
            learning_rate=1.0,
            gradient_checkpointing=True,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()
        results.append({name: t - before[name] for name, t in model.state_dict().items()})
    tiny.assert_same_tensors(*results)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4"])
def test_a_patched_block_compiles_whole(family):
    name = "feed_forward" if family == "llama4" else "mlp"
    ours, eager = (getattr(model.model.layers[0], name) for model in pair(family))
    x, results = torch.randn(2, 12, 64), []
    for block, run in [
        (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")),
        (eager,) * 2,
    ]:
        y = run(x)
        y = y[0] if isinstance(y, tuple) else y
        y.square().sum().backward()
        results.append({"y": y, **tiny.gradients(block)})
    tiny.assert_same_tensors(*results)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v4", "nemotron_h"])
def test_compiled_experts_stay_fused(family):
    def note_operators(graph, _inputs):
        operators.extend(
            node.target for node in graph.graph.nodes if str(node.target).startswith("libmoe.")
        )
        return graph

    model = tiny.text_model(family)
    libmoe.patch(model)
    experts = next(module for module in model.modules() if hasattr(module, "is_concatenated"))
    operands = torch.randn(9, 64), reference.random_ids(9, 16, 3, "cpu"), torch.rand(9, 3)
    operators = []
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend=note_operators)
    assert torch.equal(compiled(*operands), experts(*operands))
    assert operators == [torch.ops.libmoe.experts.default]


def sharded_step():
    device, results = ranks.own_device(), []
    mesh = init_device_mesh(device.type, (2,))
    for model in pair():
        model.to(device)
        fully_shard(model.model.layers[0].mlp.experts, mesh=mesh)
        fully_shard(model.model.layers[0].mlp.gate, mesh=mesh)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        torch.manual_seed(mesh.get_rank())
        step(model, tiny.tokens(device=device))
        results.append({name: grad.full_tensor() for name, grad in tiny.gradients(model).items()})
    tiny.assert_same_tensors(*results)

    tensors = reference.make_experts(device)
    for name in ("x", "down"):
        distributed = distribute_tensor(tensors[name].detach(), mesh, [Replicate()])
        with pytest.raises(TypeError, match=f"{name}.*DTensor"):
            libmoe.experts(**{**tensors, name: distributed})


def test_fsdp2_on_two_ranks():
    ranks.run(sharded_step, 2, ranks.best_backend())
