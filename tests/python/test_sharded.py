"""Packed experts under transformers' parallelism, on two ranks, beside one process."""

import functools
import importlib.util
import math
import os
from unittest import mock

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
from stored import FP8, fp8, mxfp4, narrow_experts, write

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
    model = libmoe.from_pretrained(folder, dtype=torch.float32, **options)
    return model if mode or "distributed_config" in options else model.to(ranks.own_device())


def with_adapters(model, seed=0):
    torch.manual_seed(seed)
    targets = ["gate_up_proj", "down_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def step(model, tokens, own=slice(None)):
    tokens = tokens[own].to(ranks.own_device())
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    whole = {n: getattr(g, "full_tensor", g.clone)() for n, g in tiny.gradients(model).items()}
    return output.logits, whole


def assert_same_step(model, one, has_own_batch):
    torch.manual_seed(1)
    tokens, rank = tiny.tokens(), dist.get_rank()
    own = slice(rank, rank + 1) if has_own_batch else slice(None)
    with narrow_experts(ranks.own_device()) as bound:
        (got, gradients), (want, whole) = step(model, tokens, own), step(one, tokens)
    tiny.assert_same_tensors({"logits": got, **gradients}, {"logits": want[own], **whole}, bound)


def held_bytes(model):
    planes = (p for n, p in model.named_parameters() if "experts" in n)
    return sum(getattr(p, "to_local", p.detach)().nbytes for p in planes)


def load_and_count(source, mode):
    """Also gives the number of the experts' values that were read."""
    counts, sources, expert = [], Packed._sources, Packed._expert

    def counting(packed, *where):
        pieces, order = sources(packed, *where)
        counts.append(sum(math.prod(matrix.shape) for matrix, _ in pieces))
        return pieces, order

    def unless_outlining(packed, rows, device, *share):
        result = expert(packed, rows, device, *share)
        counts[-1] *= device != "meta"
        return result

    with mock.patch.multiple(Packed, _sources=counting, _expert=unless_outlining):
        return load(source, mode), sum(counts)


def check(source, mode, share):
    (model, read), one = load_and_count(source, mode), load(source)
    packed = [p for p in one.parameters() if p.numel() == 0]
    assert read == share * sum(math.prod(p.shape) for p in packed)
    assert held_bytes(model) < 0.6 * held_bytes(one)  # some scales are on both ranks
    assert_same_step(model, one, "fsdp" in mode)
    model.zero_grad(), one.zero_grad()
    assert_same_step(with_adapters(model, dist.get_rank()), with_adapters(one), "fsdp" in mode)


def check_the_rest(source, narrow):
    with narrow_experts(ranks.own_device()):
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


def as_torchrun_would():
    rank, device = dist.get_rank(), ranks.own_device()
    local = rank if device.type == "cpu" else device.index
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local), WORLD_SIZE=str(dist.get_world_size()))


def on_each_rank(cases, narrow):
    as_torchrun_would()
    for name, source, mode in cases:
        try:
            check(source, mode, READ_UNDER_TP.get(name, 0.5) if mode == "tp" else 0.5)
        except Exception as error:
            raise AssertionError(f"{name} under {mode}") from error
    check_the_rest(cases[0][1], narrow)


def source_of(name, folder):
    width = 256 if name == "to-fp8" else 128
    model = tiny.causal_model(moe_intermediate_size=width, num_experts=4, num_hidden_layers=1)
    if name == "gpt_oss":
        sizes = {"intermediate_size": 96, "num_local_experts": 4, "num_hidden_layers": 1}
        model, kind = tiny.causal_model(name, **sizes), (mxfp4, None, {"quant_method": "mxfp4"})
    elif name in ("fp8", "fp8-to-int4", "stacked-fp8"):
        kind = fp8((64, 64)), fp8((64, 64)), {**FP8, "weight_block_size": [64, 64]}
    else:
        encode, config = KINDS[name]() if name in KINDS else (None, None)
        kind = encode, encode, config
    form = {"save_original_format": not name.startswith("stacked")}
    (checkpoint := write(folder / name, model, *kind, **form)).load()
    return checkpoint.folder, {"quantize": name.rpartition("-")[2]} if "to-" in name else {}


# "to-" is `quantize=`. NVFP4's tensor scale is made from a whole expert.
READ_UNDER_TP = {"to-nvfp4": 1}
TP = ["tp"]
SOME = {"awq": MODES, "nvfp4": TP, "mxfp4": TP, "fp8": TP, "to-int4": ["ep", "tp"], "plain": TP}
ALL = dict.fromkeys([*SOME, "kimi", "fp8-tensor", "int8-zeros", "modelopt", "gptq"], MODES)
ALL |= dict.fromkeys(["int4-zeros", "int4-channel", "fp8-channel", "gptq-v2-8-bits"], TP)
ALL |= dict.fromkeys(["to-nvfp4", "to-mxfp4", "to-fp8", "fp8-to-int4"], TP)
ALL |= dict.fromkeys(["stacked-fp8", "stacked-to-mxfp4"], TP)
WHOLE = {"gpt_oss": [mode for mode in MODES if mode != "tp"]}  # it has no plan for that


@pytest.mark.parametrize("table", [SOME, pytest.param(ALL, marks=pytest.mark.large)], ids=len)
def test_two_ranks_match_one_process(tmp_path, table):
    if not importlib.util.find_spec("compressed_tensors"):
        table = {n: m for n, m in table.items() if n not in KINDS or n.startswith(("awq", "gptq"))}
    if torch.__version__ < "2.13":  # `step` cannot gather a strided shard of a weight's gradient
        table = {name: modes for name, modes in table.items() if name != "plain"}
    sources = {name: source_of(name, tmp_path) for name in table | WHOLE}
    cases = [(n, sources[n], mode) for n, modes in (table | WHOLE).items() for mode in modes]
    tiny.causal_model(moe_intermediate_size=96).save_pretrained(tmp_path / "narrow")
    ranks.run(functools.partial(on_each_rank, cases, tmp_path / "narrow"), 2, ranks.best_backend())


def on_four_ranks(source):
    as_torchrun_would()
    with narrow_experts(ranks.own_device()) as bound:
        check_meshes(source, dist.get_rank(), bound)


def check_meshes(source, rank, bound):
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
        tiny.assert_same_tensors(step(with_adapters(model, rank), tokens, own)[1], want, bound)


@pytest.mark.large
@pytest.mark.skipif(not HAS_EP_SIZE, reason="needs a transformers that combines the modes")
def test_adapters_on_meshes_of_two_dimensions(tmp_path):
    ranks.run(
        functools.partial(on_four_ranks, source_of("nvfp4", tmp_path)), 4, ranks.best_backend()
    )
