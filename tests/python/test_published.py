"""Checkpoints of compressed-tensors, ModelOpt, GPTQ and AWQ stay packed, or are refused by name."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file

import libmoe
import tiny
from published import KINDS, compressed, decompress, gptq
from stored import is_packed, mutate, save, write

UP = "model.layers.0.mlp.experts.2.up_proj"


def checkpoint_of(folder, kind, **sizes):
    encode, config = kind
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4, **sizes}
    return write(folder, tiny.causal_model(num_hidden_layers=1, **sizes), encode, encode, config)


def expert_bytes(tensors):
    return sum(t.nbytes for n, t in tensors.items() if "experts" in n and "g_idx" not in n)


@pytest.mark.parametrize("kind", KINDS)
def test_it_stays_packed_and_saves(tmp_path, kind):
    checkpoint = checkpoint_of(tmp_path, KINDS[kind](), moe_intermediate_size=256)
    checkpoint.check(model := checkpoint.load())
    assert is_packed(model) == [True] * 2
    assert expert_bytes(model.state_dict()) < 1.1 * expert_bytes(checkpoint.tensors)

    save(model, tmp_path / "again")
    again = libmoe.from_pretrained(tmp_path / "again")
    assert is_packed(again) == [True] * 2
    want = model.dequantize().state_dict()
    last_bit = 2**-22 if kind == "modelopt" else 0  # its multiplier is saved as a divisor
    torch.testing.assert_close(again.dequantize().state_dict(), want, rtol=last_bit, atol=0)

    config = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    if config["quant_method"] == "compressed-tensors" and kind != "gptq-partial-group":
        from compressed_tensors.quantization import QuantizationConfig

        (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
        assert any(re.match(target.removeprefix("re:"), UP) for target in scheme.targets)
        saved = load_file(tmp_path / "again/model.safetensors")
        own = {n.removeprefix(f"{UP}."): t for n, t in saved.items() if n.startswith(UP)}
        up = want["model.layers.0.mlp.experts.gate_up_proj"][2, 256:]
        last_bit = 2**-22 if "weight_global_scale" in own else 0
        torch.testing.assert_close(decompress(own, scheme), up, rtol=last_bit, atol=0)


def test_a_gate_and_up_with_their_own_scales_and_an_activation_of_their_own(tmp_path):
    checkpoint = checkpoint_of(tmp_path, KINDS["nvfp4"](), hidden_act="mish")
    with pytest.warns(UserWarning, match="with its own activation"):
        checkpoint.check(checkpoint.load())


def test_groups_that_the_kernels_lack_are_dequantised(tmp_path):
    checkpoint = checkpoint_of(tmp_path, compressed("W4A16", group_size=16))
    with pytest.warns(UserWarning, match="at full size"):
        checkpoint.check(checkpoint.load())


@pytest.mark.parametrize(
    ("kind", "change", "text"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ's marlin format"),
        ("awq", {"version": "gemv"}, "AWQ's gemv format"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ"),
        ("kimi", {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        ("kimi", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("kimi", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
    ],
)
def test_a_form_that_cannot_run_is_named(tmp_path, kind, change, text):
    encode, config = KINDS[kind]()
    with pytest.raises(NotImplementedError, match=text):
        checkpoint_of(tmp_path, (encode, config | change)).load()


@pytest.mark.parametrize("make", [lambda: gptq(bits=2), lambda: compressed("W4A16", num_bits=2)])
def test_other_widths_are_named(tmp_path, make):
    with pytest.raises(NotImplementedError, match="4 or 8 bits, got 2"):
        checkpoint_of(tmp_path, make()).load()


@pytest.mark.parametrize(("kind", "key"), [("gptq", "g_idx"), ("kimi", "weight_g_idx")])
def test_reordered_groups_are_named(tmp_path, kind, key):
    checkpoint = checkpoint_of(tmp_path, KINDS[kind]())
    with pytest.raises(NotImplementedError, match=f"{UP}.{key}: .* reordered groups"):
        checkpoint.load(checkpoint.tensors | {f"{UP}.{key}": torch.randperm(128).int() // 32})


@pytest.mark.filterwarnings("ignore:libmoe holds")
@pytest.mark.parametrize("kind", ["int4-zeros", "int8-zeros", "nvfp4", "modelopt", "gptq", "awq"])
def test_mutations(tmp_path, kind):
    checkpoint, draw, refused = checkpoint_of(tmp_path, KINDS[kind]()), random.Random(kind), 0
    names = sorted(name for name, t in checkpoint.tensors.items() if "_proj" in name and t.ndim)
    for _ in range(30):
        name = draw.choice(names)
        tensors, how = mutate(checkpoint.tensors, name, draw)
        try:
            model = checkpoint.load(tensors)
        except (ValueError, NotImplementedError) as error:
            stems = {
                n.rpartition(".")[0] for n in {name, *tensors.keys() - checkpoint.tensors.keys()}
            }
            assert any(stem in str(error) for stem in stems), (how, name, error)
            refused += 1
        else:
            checkpoint.check(model)
    assert refused > 15
