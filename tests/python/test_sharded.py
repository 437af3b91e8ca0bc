"""Packed experts under transformers' parallelism, on two ranks, beside one process."""

import functools
import os

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import libmoe
import ranks
import tiny
from libmoe._transformers.checkpoints.packing import Packed
from manual import run_examples
from published import KINDS
from stored import FP8, fp8, is_packed, mxfp4, write

HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")
EXPERTS = "model.layers.*.mlp.experts"
SPLIT = {f"{EXPERTS}.gate_up_proj": "packed_colwise", f"{EXPERTS}.down_proj": "rowwise"}
SPLIT |= {EXPERTS: "moe_tp_experts"}
MODES = {
    "ep": {"tp_size": 2, "enable_expert_parallel": True},
    "tp": {"tp_size": 2, "tp_plan": SPLIT} if HAS_EP_SIZE else {"tp_size": 2},
    "fsdp": {"fsdp_size": 2},
}
MODES |= {"ep+fsdp": {"fsdp_size": 2, "ep_size": 2}} if HAS_EP_SIZE else {}


def load(source, mode=None):
    folder, options = source
    if mode:
        options = {**options, "distributed_config": DistributedConfig(**MODES[mode])}
    return libmoe.from_pretrained(folder, dtype=torch.float32, **options)


def with_adapters(model, seed=0):
    torch.manual_seed(seed)
    targets = ["gate_up_proj", "down_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def step(model, tokens, own=slice(None)):
    output = model(tokens[own], labels=tokens[own], use_cache=False)
    output.loss.backward()
    whole = {n: getattr(g, "full_tensor", g.clone)() for n, g in tiny.gradients(model).items()}
    return output.logits, whole


def assert_same_step(model, one, has_own_batch):
    torch.manual_seed(1)
    tokens, rank = tiny.tokens(), dist.get_rank()
    own = slice(rank, rank + 1) if has_own_batch else slice(None)
    (got, gradients), (want, whole) = step(model, tokens, own), step(one, tokens)
    tiny.assert_same_tensors({"logits": got, **gradients}, {"logits": want[own], **whole})


def held_bytes(model):
    planes = (p for n, p in model.named_parameters() if "experts" in n)
    return sum(getattr(p, "to_local", p.detach)().nbytes for p in planes)


def check(source, mode, reads):
    reads.clear()
    model = load(source, mode)
    assert len(reads) == sum(is_packed(model)) * (4 if mode == "tp" else 2)  # of four experts
    one = load(source)
    assert held_bytes(model) < 0.6 * held_bytes(one)  # some scales are on both ranks
    assert_same_step(model, one, "fsdp" in mode)
    model.zero_grad(), one.zero_grad()
    assert_same_step(with_adapters(model, dist.get_rank()), with_adapters(one), "fsdp" in mode)


def check_the_rest(source, narrow):
    page = run_examples(
        "sharding.md", folder=source[0], adapter_folder=narrow / f"{dist.get_rank()}"
    )
    model, folder = page.model, page.adapter_folder
    model.zero_grad()
    one = peft.PeftModel.from_pretrained(load(source), folder, is_trainable=True)
    assert all(p.any() for name, p in one.named_parameters() if "lora_B" in name)
    assert_same_step(model, one, False)
    with pytest.raises(NotImplementedError, match="sharded across ranks"):
        libmoe.merge_adapters(model)
    with pytest.raises(NotImplementedError, match="sharded across ranks"):
        model.unload().save_pretrained(folder)
    with pytest.raises(
        ValueError, match=r"0\.mlp\.experts\.down_proj: .* cut a quantisation block"
    ):
        load((narrow, {"quantize": "int4"}), "tp")

    model, one = (with_adapters(load(source)) for _ in range(2))
    for module in *model.get_base_model().model.layers, model:
        fully_shard(module)
    assert held_bytes(model) < 0.6 * held_bytes(one)
    assert_same_step(model, one, True)


def on_each_rank(cases, narrow):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    reads, read = [], Packed._expert

    def counted(packed, rows, device):
        reads.extend([device] * (device != "meta"))
        return read(packed, rows, device)

    Packed._expert = counted
    for name, source, mode in cases:
        try:
            check(source, mode, reads)
        except Exception as error:
            raise AssertionError(f"{name} under {mode}") from error
    check_the_rest(cases[0][1], narrow)


def source_of(name, folder):
    sizes = {"moe_intermediate_size": 128, "num_experts": 4, "num_hidden_layers": 1}
    model = tiny.causal_model(**sizes)
    if name == "gpt_oss":
        model = tiny.causal_model(name, intermediate_size=96, num_local_experts=4)
        kind = mxfp4, None, {"quant_method": "mxfp4"}
    elif name == "fp8":
        kind = fp8((64, 64)), fp8((64, 64)), {**FP8, "weight_block_size": [64, 64]}
    else:
        encode, config = KINDS[name]() if name in KINDS else (None, None)
        kind = encode, encode, config
    (checkpoint := write(folder / name, model, *kind)).load()
    return checkpoint.folder, {"quantize": "int4"} if name == "quantize" else {}


SOME = {"nvfp4": MODES, "mxfp4": ["tp"], "fp8": ["tp"], "quantize": ["ep"], "plain": ["tp"]}
ALL = dict.fromkeys([*SOME, "kimi", "fp8-tensor", "int8-zeros", "awq", "modelopt"], MODES)
WHOLE = {"gpt_oss": [mode for mode in MODES if mode != "tp"]}  # it has no plan for that


@pytest.mark.parametrize("table", [SOME, pytest.param(ALL, marks=pytest.mark.large)], ids=len)
def test_two_ranks_match_one_process(tmp_path, table):
    sources = {name: source_of(name, tmp_path) for name in table | WHOLE}
    cases = [(n, sources[n], mode) for n, modes in (table | WHOLE).items() for mode in modes]
    tiny.causal_model(moe_intermediate_size=96).save_pretrained(tmp_path / "narrow")
    ranks.run(functools.partial(on_each_rank, cases, tmp_path / "narrow"), 2)


def on_four_ranks(source):
    rank = dist.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4")
    torch.manual_seed(1)
    tokens = tiny.tokens(batch=4)
    want = step(with_adapters(load(source)), tokens)[1]
    for sizes in (
        {"fsdp_size": 4, "ep_size": 2},
        {"fsdp_size": 2, "dp_replicate_size": 2, "ep_size": 2},
        {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
        {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
        {"fsdp_size": 2, "tp_size": 2, "tp_plan": SPLIT},
        {"fsdp_size": 2, "tp_size": 2},
    ):
        model = load((source[0], {"distributed_config": DistributedConfig(**sizes)}))
        count = sizes.get("tp_size", 1)  # of the ranks with one batch, and so of its rows
        own = slice(rank - rank % count, rank - rank % count + count)
        tiny.assert_same_tensors(step(with_adapters(model, rank), tokens, own)[1], want)


@pytest.mark.large
@pytest.mark.skipif(not HAS_EP_SIZE, reason="needs a transformers that combines the modes")
def test_adapters_on_meshes_of_two_dimensions(tmp_path):
    ranks.run(functools.partial(on_four_ranks, source_of("nvfp4", tmp_path)), 4)
