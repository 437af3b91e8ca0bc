"""Tiny configurations of transformers' models."""

import copy
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

VOCABULARY = 96

# Whichever of these a configuration has are set.
SIZES = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 64,
    "expert_ffn_hidden_size": 32,
    "moe_hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 16,
    "num_local_experts": 16,
    "n_routed_experts": 16,
    "moe_num_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "swiglu_limit": 1.0,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
    "n_shared_experts": 1,
    "top_k_experts": 3,
    "moe_topk": 3,
    "enable_moe_block": True,
    "vocab_size_per_layer_input": VOCABULARY,
    "ngram_vocab_size_base": 512,
}
SIZES |= dict.fromkeys(
    [
        "dense_intermediate_size",
        "intermediate_size_mlp",
        "shared_intermediate_size",
        "o_lora_rank",
        "moe_shared_expert_intermediate_size",
        "hidden_size_per_layer_input",
        "router_hidden_size",
        "hc_lowrank",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "linear_head_dim",
        "linear_key_head_dim",
        "swa_head_dim",
        "linear_value_head_dim",
        "rotary_dim",
    ],
    32,
)
SIZES |= dict.fromkeys(
    [
        "linear_num_heads",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "index_n_heads",
        "mamba_n_heads",
        "mamba_num_heads",
        "n_groups",
        "swa_num_attention_heads",
        "swa_num_key_value_heads",
    ],
    2,
)
SIZES |= dict.fromkeys(["chunk_size", "mamba_chunk_size", "mamba_d_state", "ssm_state_size"], 16)

# What a family needs beyond that.
SPARSE = {"mlp_layer_types": ["sparse"] * 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
EXTRAS = {
    "deepseek_ocr2": SPARSE,
    "ernie4_5_vl_moe": {
        **SPARSE,
        "moe_intermediate_size": [32, 16],
        "rope_parameters": {**ROPE, "mrope_section": [6, 6, 4]},
    },
    "glm4v_moe": {"rope_parameters": {**ROPE, "mrope_section": [2, 3, 3]}},
    "glm5_next": {**SPARSE, "qk_rope_head_dim": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "glm_moe_dsa": SPARSE,
    "beam": SPARSE,
    "flint": {"mlp_only_layers": []},
    "hy_v4_vl": {"rope_parameters": {**ROPE, "mrope_section": [6, 6, 4]}},
    "inkling2_loop": {
        "num_hidden_layers": 3,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "longcat_flash": {"num_layers": 1, "ffn_hidden_size": 48, "zero_expert_num": 4},
    "step3p7": {**SPARSE, "sliding_window": 8},
}


def families():
    """The name of every model whose experts go through the experts interface."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    marked = re.compile("^@use_experts_implementation", re.MULTILINE)
    return [file.parent.name for file in files if marked.search(file.read_text())]


def make_config(kind, family, **overrides):
    fields = {field.name for field in dataclasses.fields(kind)}
    sizes = {name: value for name, value in SIZES.items() if name in fields}
    return kind(**{**sizes, **copy.deepcopy(EXTRAS.get(family, {})), **overrides})


def text_model_class(family):
    """The family's stack of decoder layers, without any vision or audio tower."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    models = {
        name: kind
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__ and re.search("(?<!PreTrained)Model$", name)
    }
    return models[min(models, key=lambda name: (not name.endswith("TextModel"), len(name)))]


def randomize(model):
    """Some models start their routers and biases at zero, where every expert ties."""
    for module in model.modules():
        if hasattr(module, "tid2eid"):  # a hash router's table, which would name expert 0 alone
            table = module.tid2eid
            table.copy_(torch.rand(len(table), len(module.weight)).topk(table.shape[1]).indices)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and not tensor.any() and "mask" not in name:
            tensor.detach().normal_(std=0.1)
    return model


def text_model(family, **overrides):
    kind = text_model_class(family)
    config = make_config(kind.config_class, family, **overrides)
    return randomize(kind._from_config(config, experts_implementation="eager")).eval()


def causal_model(family="qwen3_moe", implementation="eager", **overrides):
    torch.manual_seed(0)
    config = make_config(text_model_class(family).config_class, family, **overrides)
    build = transformers.AutoModelForCausalLM.from_config
    return randomize(build(config, experts_implementation=implementation))


def tokens(batch=2, length=12, device="cpu"):
    return torch.randint(3, VOCABULARY, (batch, length), device=device)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_tensors(got, want, bound=1e-4):
    """For two fp32 runs of a whole model. A gradient that cancels to nothing is only noise."""
    assert got.keys() == want.keys() and want
    floor = 1e-3 * max(tensor.norm() for tensor in want.values())
    assert floor > 0
    for name, tensor in want.items():
        error = (got[name] - tensor).norm() / tensor.norm().clamp(min=floor)
        assert error <= bound, f"{name}: error {error:.3g}"
