"""What becomes of a packed model after it is loaded."""

import copy
import io
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import libmoe
import tiny
from published import KINDS, compressed
from stored import FP8, fp8, is_packed, mxfp4, write

EXPERTS = ["gate_up_proj", "down_proj"]


LATER = [pytest.param(kind, marks=pytest.mark.large) for kind in ("nvfp4", "gptq")]


@pytest.fixture(scope="module", params=["fp8", "mxfp4", *LATER])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param in ("nvfp4", "gptq"):
        encode, config = KINDS[request.param]()
        return write(folder, tiny.causal_model(), encode, encode, config)
    if request.param == "fp8":
        return write(folder, tiny.causal_model(moe_intermediate_size=192), fp8(), fp8(), FP8)
    model = tiny.causal_model("gpt_oss", intermediate_size=96)
    return write(folder, model, mxfp4, None, {"quant_method": "mxfp4"})


def with_adapters(model, targets=EXPERTS):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets)
    return tiny.randomize(peft.get_peft_model(model, config))


def logits(model, checkpoint):
    with torch.no_grad():
        return {"logits": model(checkpoint.tokens).logits}


def in_stock_transformers(model, folder):
    model.save_pretrained(folder)
    assert "quant" not in (folder / "config.json").read_text()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, experts_implementation="eager")


@pytest.mark.parametrize("assign", [False, True])
def test_its_state_dict_loads(checkpoint, assign):
    torch.save(checkpoint.load().state_dict(), file := io.BytesIO())
    model = copy.deepcopy(checkpoint.load())
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    checkpoint.check(model)
    assert with_adapters(model)(checkpoint.tokens).logits.isfinite().all()


def test_a_state_dict_of_another_format_is_refused(tmp_path):
    """These two have planes of the same names, shapes and types."""
    encode, config = compressed("W4A16", torch.float16, group_size=32)
    checkpoint = write(tmp_path, tiny.causal_model(num_hidden_layers=1), encode, None, config)
    torch.save(checkpoint.load().state_dict(), file := io.BytesIO())
    with pytest.raises(ValueError, match=r"_proj: .*scales=float16.* the model .*scales=bfloat16"):
        checkpoint.load(quantize="int4").load_state_dict(torch.load(io.BytesIO(file.getvalue())))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_other_implementations_are_refused(checkpoint, implementation):
    (model := checkpoint.load()).set_experts_implementation(implementation)
    with pytest.raises(RuntimeError, match="packed experts run only with"):
        model(checkpoint.tokens)


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(checkpoint, strict):
    model, options = checkpoint.load(), {"use_cache": False, "return_dict": False}
    libmoe.patch(model)
    program = torch.export.export(model, (checkpoint.tokens,), options, strict=strict)
    assert sum("libmoe.experts" in str(node.target) for node in program.graph.nodes) == 2
    torch.export.save(program, file := io.BytesIO())
    again = torch.export.load(io.BytesIO(file.getvalue())).module()
    got = again(checkpoint.tokens, **options)[0]
    tiny.assert_same_tensors({"logits": got}, {"logits": checkpoint.want})


def test_it_compiles(checkpoint):
    block, x = checkpoint.load().model.layers[0].mlp, torch.randn(2, 5, 64)
    libmoe.patch(block)
    got, want = torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x)
    assert torch.equal(got[0], want[0])


def test_it_dequantises(checkpoint, tmp_path):
    model = checkpoint.load().dequantize()
    assert not any(is_packed(model)) and all(p.requires_grad for p in model.parameters())
    checkpoint.check(model)
    checkpoint.check(in_stock_transformers(model, tmp_path))
    want = load_file(checkpoint.folder.with_name("plain") / "model.safetensors")
    last_bit = 2**-22 * any("global_scale" in name for name in checkpoint.tensors)  # a divisor
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), want, rtol=last_bit, atol=0
    )


@pytest.mark.parametrize("targets", [EXPERTS, ["down_proj"]])
def test_adapters_merge(checkpoint, tmp_path, targets):
    model = with_adapters(checkpoint.load(), targets)
    want = logits(model, checkpoint)
    merged = model.merge_and_unload()
    assert is_packed(merged) == [len(targets) == 1, False] * 2
    tiny.assert_same_tensors(logits(merged, checkpoint), want)
    if len(targets) == 1:
        with pytest.warns(UserWarning, match="misread experts of which only some are quantised"):
            merged.save_pretrained(tmp_path / "half")
        half = libmoe.from_pretrained(tmp_path / "half")
        tiny.assert_same_tensors(logits(half, checkpoint), want)
        merged.dequantize()
    tiny.assert_same_tensors(logits(in_stock_transformers(merged, tmp_path), checkpoint), want)


def test_a_merge_can_be_undone(checkpoint):
    model = with_adapters(checkpoint.load())
    model.merge_adapter()
    with model.disable_adapter():
        checkpoint.check(model)


@pytest.mark.parametrize("how", ["its folder", "beside the model", "load_adapter"])
def test_an_adapters_folder_loads(checkpoint, tmp_path, how):
    trained = with_adapters(checkpoint.load())
    trained.save_pretrained(tmp_path)
    if how == "beside the model":
        shutil.copytree(checkpoint.folder, tmp_path, dirs_exist_ok=True)
    model = libmoe.from_pretrained(checkpoint.folder if how == "load_adapter" else tmp_path)
    if how == "load_adapter":
        model.load_adapter(tmp_path)
    assert sum(p.numel() == 0 for p in model.parameters()) == 4
    tiny.assert_same_tensors(logits(model, checkpoint), logits(trained, checkpoint))


def test_an_adapter_that_lacks_a_tensor_is_refused(checkpoint, tmp_path):
    with_adapters(checkpoint.load()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    kept = {
        name: t.clone() for name, t in load_file(file).items() if "1.mlp.experts.lora_B" not in name
    }
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"1\.mlp\.experts\.lora_B"):
        libmoe.from_pretrained(tmp_path)


def test_a_router_that_was_trained_whole_loads_or_is_named(checkpoint, tmp_path):
    """transformers 5.17 skips it."""
    config = peft.LoraConfig(
        target_modules=[], target_parameters=EXPERTS, modules_to_save=["gate", "router"]
    )
    trained = tiny.randomize(peft.get_peft_model(checkpoint.load(), config))
    for parameter in (p for p in trained.parameters() if p.requires_grad):
        parameter.detach().neg_()
    trained.save_pretrained(tmp_path)
    try:
        model = libmoe.from_pretrained(tmp_path)
    except ValueError as error:
        assert "PeftModel.from_pretrained" in str(error)
        model = peft.PeftModel.from_pretrained(checkpoint.load(), tmp_path)
    tiny.assert_same_tensors(logits(model, checkpoint), logits(trained, checkpoint))


def quantise_with(library, weight):
    if library == "bitsandbytes":
        return (
            pytest.importorskip(library).nn.Params4bit(weight.data, requires_grad=False).to("cpu")
        )
    ao = pytest.importorskip("torchao.quantization")
    return torch.nn.Parameter(ao.Float8Tensor.from_hp(weight.data.bfloat16()), False)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_other_libraries_tensors_are_refused_by_name(library, family):
    early, late = (tiny.causal_model(family) for _ in range(2))
    libmoe.patch(early)
    for model in early, late:
        for experts in [m for m in model.modules() if type(m).__name__.endswith("Experts")]:
            experts.down_proj = quantise_with(library, experts.down_proj)
    with pytest.raises(NotImplementedError, match=f"down_proj: libmoe cannot read {library}'s"):
        early(tiny.tokens())
    assert "Experts: quantised in a format that libmoe lacks" in str(libmoe.patch(late))
