"""`gguf_file=`, beside transformers' own dequantisation of the same file."""

import shutil
import subprocess

import peft
import pytest
import torch
import transformers

import foreign
import libmoe
import tiny
from stored import is_packed

gguf = pytest.importorskip("gguf")

SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "head_dim": 128}


def write_gguf(path, model, type_of=lambda name: "F32", rope_scaling=None, **splitting):
    """With the gguf package's names, writer and quantiser."""
    config, state = model.config, model.state_dict()
    architecture = config.model_type.replace("_", "")
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    if rope_scaling:
        writer.add_rope_scaling_type(rope_scaling)
    for name in [name for name in state if name.endswith("experts.down_proj")]:
        stem = name.removesuffix("down_proj")
        gate, up = state.pop(f"{stem}gate_up_proj").chunk(2, 1)
        parts = {"gate": gate, "up": up, "down": state.pop(name)}
        state |= {f"{stem}{part}_proj.weight": tensor for part, tensor in parts.items()}
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for name, tensor in state.items():
        name, tensor = names.get_name(name, (".weight", ".bias")), tensor.squeeze().contiguous()
        kind = gguf.GGMLQuantizationType[type_of(name) if tensor.ndim > 1 else "F32"]
        if kind.name.endswith("_K"):
            data = foreign.gguf_blocks(kind.name, tensor.flatten(0, -2), "cpu")[0].blocks
            data = data.unflatten(0, tensor.shape[:-1]).numpy()
        elif kind.name == "IQ2_XXS":
            data = torch.zeros(*tensor.shape[:-1], 66, dtype=torch.uint8).numpy()
        else:
            data = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def qwen(family="qwen3_moe"):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return tiny.causal_model(
        family,
        **SIZES if family == "qwen3_moe" else {k: SIZES[k] for k in [*SIZES][:3]},
        norm_topk_prob=family == "qwen3_moe",
        rope_parameters=rope,
        initializer_range=0.05,
    )


def dequantised_self(folder, file, model):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, gguf_file=file, config=model.config, experts_implementation="eager")


def assert_same_logits(model, other, bound=1e-4):
    tokens = tiny.tokens()
    with torch.no_grad():
        tiny.assert_same_tensors(*({"logits": m(tokens).logits} for m in (model, other)), bound)


def mixed(name):
    types = {"down_exps": "Q6_K", "0.ffn_gate_exps": "Q4_K", "0.ffn_up_exps": "Q4_K"}
    types |= {"exps": "MXFP4", "attn_q": "Q4_0", "attn_k": "BF16", "attn_v": "F16", "embd": "Q8_0"}
    return next((kind for part, kind in types.items() if part in name), "F32")


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe"])
def test_experts_stay_in_their_blocks(tmp_path, family):
    write_gguf(tmp_path / "model.gguf", plain := qwen(family), mixed)
    model = libmoe.from_pretrained(tmp_path, gguf_file="model.gguf")
    assert is_packed(model) == [True] * 4
    assert_same_logits(model, eager := dequantised_self(tmp_path, "model.gguf", plain))
    with pytest.raises(NotImplementedError, match="writes no GGUF"):
        model.save_pretrained(tmp_path / "packed")
    model.dequantize().save_pretrained(tmp_path / "plain")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(again.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_an_unquantised_file_in_parts_is_the_model(tmp_path):
    write_gguf(tmp_path / "model.gguf", plain := qwen(), split_max_tensors=10)
    first = "model-00001-of-00003.gguf"
    assert_same_logits(libmoe.from_pretrained(tmp_path, gguf_file=first), plain)
    assert all(is_packed(libmoe.from_pretrained(tmp_path, gguf_file=first, quantize="fp8")))


def test_adapters_on_it(tmp_path):
    write_gguf(tmp_path / "model.gguf", qwen(), mixed)
    config = peft.LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    model = libmoe.from_pretrained(tmp_path, gguf_file="model.gguf")
    model = tiny.randomize(peft.get_peft_model(model, config))
    model.save_pretrained(tmp_path / "adapter")
    again = libmoe.from_pretrained(tmp_path / "adapter", gguf_file="model.gguf")
    with pytest.raises(NotImplementedError, match="cannot quantise to GGUF's types"):
        libmoe.merge_adapters(model, requantize=True)
    assert_same_logits(libmoe.merge_adapters(model), again)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"type_of": lambda n: "IQ2_XXS" if "exps" in n else "F32"}, "_exps.weight: .* IQ2_XXS"),
        ({"rope_scaling": gguf.RopeScalingType.YARN}, "rope.scaling.type"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, options, text):
    write_gguf(tmp_path / "model.gguf", qwen(), **options)
    with pytest.raises(NotImplementedError, match=text):
        libmoe.from_pretrained(tmp_path, gguf_file="model.gguf")


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs")
def test_a_file_from_llama_quantize(tmp_path):
    write_gguf(tmp_path / "f32.gguf", plain := qwen())
    command = ["llama-quantize", "f32.gguf", "q.gguf", "Q4_K_M", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tensors = gguf.GGUFReader(tmp_path / "q.gguf").tensors
    assert {t.tensor_type.name for t in tensors if "exps" in t.name} == {"Q4_K", "Q6_K"}
    model = libmoe.from_pretrained(tmp_path, gguf_file="q.gguf")
    assert is_packed(model) == [True] * 4
    assert_same_logits(model, dequantised_self(tmp_path, "q.gguf", plain))


def test_another_architecture_is_left_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("libmoe._transformers.checkpoints.gguf._ARCHITECTURES", ("qwen2moe",))
    write_gguf(tmp_path / "model.gguf", plain := qwen())
    with pytest.warns(UserWarning, match="transformers dequantises qwen3moe to its full size"):
        model = libmoe.from_pretrained(tmp_path, gguf_file="model.gguf", config=plain.config)
    assert_same_logits(model, plain)
