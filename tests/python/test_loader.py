"""`from_pretrained` goes by what is stored: it gives the right logits, or names a tensor."""

import random
import re

import pytest
import torch
import transformers

import libmoe
import tiny
from spy import Spy
from stored import FP8, UE8M0, fp8, is_packed, mutate, mxfp4, save, write

pytestmark = pytest.mark.filterwarnings("ignore:libmoe runs .* with its own activation")

WHOLE = 10**6
E8M0 = torch.float8_e8m0fnu
EXPERT = "model.layers.0.mlp.experts"
QUERY = "model.layers.0.self_attn.q_proj.weight"


def qwen(**sizes):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 12, **sizes}
    return tiny.causal_model(**sizes)


@pytest.fixture(scope="module")
def qwen_fp8(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fp8"), qwen(), fp8(), fp8(), FP8)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    model, config = tiny.causal_model("gpt_oss", intermediate_size=96), {"quant_method": "mxfp4"}
    return write(tmp_path_factory.mktemp("mxfp4"), model, mxfp4, None, config)


def blocks(*sides):
    return {**FP8, "weight_block_size": [*sides] or None}


FP8_KINDS = {
    "bytes for scales": (fp8(scale_type=torch.uint8), UE8M0),
    "bytes for each 32": (fp8((1, 32), torch.uint8), {**UE8M0, "weight_block_size": [1, 32]}),
    "mxfp8": (fp8((1, 32), torch.uint8), {"quant_method": "mxfp8"}),
    "e8m0 scales": (fp8(scale_type=E8M0), UE8M0),
    "fp32 scales said to be ue8m0": (fp8(), UE8M0),
    "bf16 scales": (fp8(scale_type=torch.bfloat16), FP8),
    "named scale": (fp8(scale="scale"), FP8),
    "named weight_scale": (fp8(scale="weight_scale"), FP8),
    "one for each matrix": (fp8((WHOLE, WHOLE)), blocks()),
    "one for each channel": (fp8((1, WHOLE), scale="weight_scale"), blocks()),
    "blocks of 48 x 96": (fp8((48, 96)), blocks(48, 96)),
    "not the config's blocks": (fp8((32, 64)), FP8),
    "no config": (fp8(), None),
    "listed as unconverted": (fp8(), {**FP8, "modules_to_not_convert": [EXPERT, "q_proj"]}),
}


@pytest.mark.parametrize("kind", FP8_KINDS)
def test_kinds_of_fp8(tmp_path, kind):
    encode, config = FP8_KINDS[kind]
    checkpoint = write(tmp_path, qwen(num_hidden_layers=1), encode, encode, config)
    checkpoint.check(model := checkpoint.load())
    assert is_packed(model) == [True] * 2


@pytest.mark.parametrize("intermediate", [64, 192, 200, 320])
@pytest.mark.parametrize("form", ["apart", "joined", "joined late"])
def test_gate_and_up_with_partial_blocks(tmp_path, device, intermediate, form):
    def encode(name, weight):
        if form != "joined late" or "gate_up" not in name or intermediate == 200:
            return fp8()(name, weight)
        (gate, low), (up, high) = (fp8()(name, half) for half in weight.chunk(2, 1))
        return {k: torch.cat([gate[k], up[k]], 1) for k in gate}, torch.cat([low, high], 1)

    model = qwen(moe_intermediate_size=intermediate, hidden_size=160, num_hidden_layers=1)
    checkpoint = write(tmp_path, model, encode, fp8(), FP8, save_original_format=form == "apart")
    model = checkpoint.load()
    assert is_packed(model) == [True] * 2
    checkpoint.check(model)
    save(model, tmp_path / "again")
    checkpoint.check(libmoe.from_pretrained(tmp_path / "again"))
    experts = model.model.layers[0].mlp.experts
    inputs = torch.randn(9, 160).half(), torch.rand(9, 12).topk(3).indices, torch.ones(9, 3)
    want = experts(inputs[0].float(), *inputs[1:])
    got = experts.to(device)(*(t.to(device) for t in inputs))
    tiny.assert_same_tensors({"y": got.cpu().float()}, {"y": want}, 3e-3)


@pytest.mark.parametrize("experts", ["fp8", "fp4"])
def test_deepseek_v4_as_published(tmp_path, experts):
    dense = fp8(scale_type=E8M0, scale="scale")
    model = tiny.causal_model("deepseek_v4", hidden_size=128, moe_intermediate_size=64)
    config = {**UE8M0, "fmt": "e4m3", "expert_dtype": experts}
    checkpoint = write(tmp_path, model, mxfp4 if experts == "fp4" else dense, dense, config)
    published = {name.removeprefix("model."): t for name, t in checkpoint.tensors.items()}
    assert "layers.0.ffn.experts.0.w1.scale" in published
    checkpoint.check(model := checkpoint.load(published))
    assert is_packed(model) == [True] * 4


@pytest.mark.filterwarnings("ignore:libmoe holds")
@pytest.mark.parametrize("family", tiny.families())
def test_every_family_in_fp8(tmp_path, family):
    """Their converters stack, join, interleave, split and transpose."""
    encode = fp8((32, 32))
    model = tiny.text_model(family)
    checkpoint = write(tmp_path, model, encode, encode, blocks(32, 32))
    checkpoint.check(model := checkpoint.load())
    assert all(is_packed(model)) or family == "inkling2_loop"  # its converter reads the values


@pytest.mark.parametrize("listing", ["modules_to_not_convert", "ignored_layers", None])
@pytest.mark.parametrize("plain", [EXPERT, "down_proj"])
def test_some_experts_are_not_quantised(tmp_path, listing, plain):
    def encode(name, weight):
        return None if plain in name else fp8()(name, weight)

    names = [f"{EXPERT}.{i}.{part}_proj" for i in range(12) for part in ("gate", "up", "down")]
    checkpoint = write(tmp_path, qwen(), encode, fp8(), {**FP8, listing or "other": names})
    checkpoint.check(model := checkpoint.load())
    assert is_packed(model) == (
        [False, False, True, True] if plain == EXPERT else [True, False] * 2
    )


@pytest.mark.parametrize("kind", ["one plain expert", "e5m2", "narrow blocks"])
def test_experts_that_cannot_be_packed_are_dequantised(tmp_path, kind):
    encode = {
        "one plain expert": lambda name, w: None if "experts.3." in name else fp8()(name, w),
        "e5m2": fp8(code="e5m2"),
        "narrow blocks": fp8((16, 16)),
    }[kind]
    checkpoint = write(tmp_path, qwen(num_hidden_layers=1), encode, None, FP8)
    with pytest.warns(UserWarning, match=f"{EXPERT}.down_proj and 1 more at full size"):
        checkpoint.check(checkpoint.load())


def test_packed_experts_that_are_listed_as_unconverted(gpt_oss):
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [EXPERT]}
    gpt_oss.check(model := gpt_oss.load(config={"quantization_config": config}))
    assert is_packed(model) == [True] * 4


def test_a_config_inside_text_config_and_transposed_stacks(tmp_path):
    """As Qwen3-VL's FP8 checkpoints are."""

    def encode(name, weight):
        inputs = 96 if "down" in name else 64
        return fp8((32, 64))(name, weight if weight.shape[1] == inputs else weight.mT.contiguous())

    text = tiny.make_config(transformers.Qwen3VLMoeTextConfig, "", moe_intermediate_size=96)
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text.to_dict(), vision_config=vision)
    model = tiny.randomize(transformers.Qwen3VLMoeForConditionalGeneration(config))
    checkpoint = write(tmp_path, model, encode)
    inner = {**checkpoint.config["text_config"], "quantization_config": blocks(32, 64)}
    checkpoint.check(model := checkpoint.load(config={"text_config": inner}))
    assert is_packed(model) == [True] * 4
    for format in None, "int4":
        model = checkpoint.load(config={"text_config": inner}, quantize=format)
        save(model, tmp_path / str(format))
        again = libmoe.from_pretrained(tmp_path / str(format), type(model))
        torch.testing.assert_close(
            *(m.dequantize().state_dict() for m in (again, model)), rtol=0, atol=0
        )


def test_the_text_model_of_a_checkpoint_with_a_tower(tmp_path):
    checkpoint = write(
        tmp_path, tiny.causal_model("qwen3_5_moe", num_hidden_layers=4), fp8(), fp8()
    )
    tensors = {
        n.replace("model.", "model.language_model."): t for n, t in checkpoint.tensors.items()
    }
    tensors = {n.replace("language_model.language_", "language_"): t for n, t in tensors.items()}
    tensors["model.visual.blocks.0.norm1.weight"] = torch.ones(4)
    text = {**checkpoint.config, "quantization_config": FP8}
    checkpoint.config = {"model_type": "qwen3_5_moe", "text_config": text}
    checkpoint.model_class = None
    checkpoint.check(model := checkpoint.load(tensors))
    assert is_packed(model) == [True] * 8


def test_a_renamed_tensor_takes_the_models_type(tmp_path):
    checkpoint = write(tmp_path, tiny.causal_model("mixtral"), fp8(), fp8(), FP8)
    model = checkpoint.load(dtype=torch.float16)
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.float16}
    checkpoint.check(model, 1e-2)


def test_tensors_that_are_not_needed(qwen_fp8):
    more = [f"{EXPERT}.0.up_proj.input_scale", f"{EXPERT}.1.up_proj.activation_scale"]
    more += ["model.layers.0.self_attn.k_scale", "model.layers.2.eh_proj.weight", "mtp.norm.weight"]
    more += ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    qwen_fp8.check(qwen_fp8.load(qwen_fp8.tensors | {name: torch.ones(1) for name in more}))


def test_other_heads_and_fewer_layers(qwen_fp8):
    qwen_fp8.load()
    load = transformers.AutoModelForSequenceClassification
    model = libmoe.from_pretrained(qwen_fp8.folder, load, num_labels=3, num_hidden_layers=1)
    assert model(qwen_fp8.tokens).logits.shape == (2, 3) and is_packed(model) == [True] * 2


def test_an_unquantised_model_is_an_ordinary_one(tmp_path):
    checkpoint = write(tmp_path, tiny.causal_model(tie_word_embeddings=True), config=FP8)
    checkpoint.check(model := checkpoint.load())
    model.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    checkpoint.check(libmoe.from_pretrained(tmp_path / "again"))
    options = {"vocab_size": 100, "ignore_mismatched_sizes": True}
    assert len(checkpoint.load(**options).lm_head.weight) == 100


ABSENT = {
    f"{QUERY}_scale_inv": QUERY,
    f"{EXPERT}.7.": f"{EXPERT}.7.",
    f"{EXPERT}.11.": f"{EXPERT}.11.",
    rf"{EXPERT}.\d+.down_proj.weight$": rf"{EXPERT}\S*down_proj",
    rf"{EXPERT}.\d+.up_proj": "up_proj",
    "model.norm": "model.norm.weight",
}


@pytest.mark.parametrize("pattern", ABSENT)
def test_an_absent_tensor_is_named(qwen_fp8, pattern):
    kept = {name: t for name, t in qwen_fp8.tensors.items() if not re.match(pattern, name)}
    with pytest.raises(ValueError, match=ABSENT[pattern]):
        qwen_fp8.load(kept)


def test_an_absent_bias_is_named(gpt_oss):
    name = f"{EXPERT}.down_proj_bias"
    with pytest.raises(ValueError, match=name):
        gpt_oss.load({key: t for key, t in gpt_oss.tensors.items() if key != name})


@pytest.mark.parametrize("extra", [f"{EXPERT}.12.up_proj.weight", f"{QUERY}_zero_point"])
def test_a_tensor_with_no_place_is_named(qwen_fp8, extra):
    with pytest.raises(ValueError, match=extra):
        qwen_fp8.load(qwen_fp8.tensors | {extra: torch.ones(128, 256)})


@pytest.mark.parametrize("sides", [(128,), (0, 128), (128.0, 128)])
def test_a_bad_block_is_named(qwen_fp8, sides):
    with pytest.raises(ValueError, match="weight_block_size"):
        qwen_fp8.load(config={"quantization_config": blocks(*sides)})


@pytest.mark.filterwarnings("ignore:libmoe holds")
@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "fp4", "stacked", "bytes", "plain"])
def test_mutations(tmp_path, kind):
    family, experts, attention, config = {
        "fp8": ("qwen3_moe", fp8((32, 32)), fp8((32, 32)), blocks(32, 32)),
        "mxfp4": ("gpt_oss", mxfp4, None, {"quant_method": "mxfp4"}),
        "fp4": ("mixtral", mxfp4, fp8(scale_type=E8M0, scale="scale"), UE8M0),
        "stacked": ("granitemoe", fp8((32, 32)), None, blocks(32, 32)),
        "bytes": ("olmoe", fp8(scale_type=torch.uint8), fp8(scale_type=torch.uint8), UE8M0),
        "plain": ("qwen3_moe", None, None, None),
    }[kind]
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "num_local_experts": 4}
    checkpoint = write(tmp_path, tiny.causal_model(family, **sizes), experts, attention, config)
    checkpoint.check(checkpoint.load())
    draw, refused = random.Random(kind), 0
    for _ in range(60):
        name = draw.choice(sorted(checkpoint.tensors))
        tensors, how = mutate(checkpoint.tensors, name, draw)
        try:
            model = checkpoint.load(tensors)
        except ValueError as error:
            # By its name in the file or in the model, or by that of the weight that it is part of.
            names = {name, *tensors.keys() - checkpoint.tensors.keys()}
            stems = {re.sub(r"(_blocks|_scales|\.\w*(weight|scale)\w*)$", "", n) for n in names}
            stems |= {"gate", "router", "experts"} if "sparse_moe" in name else set()
            assert any(stem in str(error) for stem in stems), (how, name, error)
            refused += 1
        else:
            checkpoint.check(model)
    assert 30 < refused < 60


@pytest.mark.parametrize("family", ["llama4", "jetmoe"])
def test_models_without_the_interface(tmp_path, family):
    checkpoint = write(tmp_path, tiny.causal_model(family))
    if family == "llama4":
        with Spy() as spy:
            checkpoint.check(checkpoint.load())
        assert spy.names.count("experts") == 2
    else:
        with pytest.warns(UserWarning, match="left .* JetMoeParallelExperts"):
            checkpoint.check(model := checkpoint.load())
        assert model.config._experts_implementation != "libmoe"
    with pytest.warns(UserWarning, match="does not use transformers' experts interface"):
        checkpoint.model_class.from_pretrained(checkpoint.folder, experts_implementation="libmoe")
