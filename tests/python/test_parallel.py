"""Expert parallelism over torch.distributed. Every rank draws the same whole problem."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import libmoe
import manual
import ranks
from ranks import own_device
from reference import BOUNDS, assert_near, normal

HIDDEN, WIDTH, EXPERTS, TOP_K = 24, 16, 12, 3
TOKENS = (21, 0, 34, 9)
PER_TOKEN = ("x", "ids", "weights")


def problem(counts=TOKENS, dtype=torch.float32):
    torch.manual_seed(0)
    counts, rank = counts[: dist.get_world_size()], dist.get_rank()
    tokens, draw = sum(counts), partial(normal, device=own_device(), dtype=dtype)
    whole = {
        "x": draw(tokens, HIDDEN),
        "ids": torch.randint(-1, EXPERTS + 1, (tokens, TOP_K), device=own_device()),
        "weights": draw(tokens, TOP_K),
        "gate_up": draw(EXPERTS, 2 * WIDTH, HIDDEN, scale=0.2),
        "down": draw(EXPERTS, HIDDEN, WIDTH, scale=0.2),
        "down_bias": draw(EXPERTS, HIDDEN),
    }
    return whole, slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def share(name, tensor, tokens, group):
    parallel = group if isinstance(group, libmoe.ExpertParallel) else libmoe.ExpertParallel(group)
    part = tensor[tokens] if name in PER_TOKEN else tensor[parallel.own_experts(EXPERTS)]
    return part.detach().requires_grad_(tensor.requires_grad)


def assert_matches(got, want, name):
    assert got.shape == want.shape and got.dtype == want.dtype, name
    if want.numel():
        assert_near(got, want, BOUNDS[want.dtype], name)


def check_step(group, counts=TOKENS, dtype=torch.float32, wrap=lambda f: f, kept=None, **options):
    whole, tokens = problem(counts, dtype)
    mine = {name: share(name, tensor, tokens, group) for name, tensor in whole.items()}
    want = libmoe.experts(
        **{**whole, "ids": kept(whole["ids"]) if kept else whole["ids"]}, **options
    )
    got = wrap(partial(libmoe.experts, group=group, **options))(**mine)
    assert_matches(got, want[tokens], "y")
    d_y = torch.randn_like(want)
    want.backward(d_y)
    got.backward(d_y[tokens])
    for name, tensor in mine.items():
        if tensor.requires_grad and tensor.numel():
            assert_matches(tensor.grad, share(name, whole[name].grad, tokens, group), name)


def steps():
    world, size = dist.group.WORLD, dist.get_world_size()
    for dtype in BOUNDS:
        check_step(world, dtype=dtype)
    check_step(world, (5, 17, 1, 8), weight_on_input=True, activation="gpt_oss")
    check_step(world, (15, 17, 1, 8), capacity=4, keep="largest_weight")
    with mock.patch.dict(libmoe._staging.STAGED_FROM, cpu=0, cuda=0):
        check_step(world)
        check_step(libmoe.ExpertParallel(world, rows_per_peer=max(TOKENS)))
    uneven = [min(e * e % 7, size - 1) for e in range(EXPERTS)]
    none_on_0 = [1 + e % (size - 1) for e in range(EXPERTS)]
    for placement in (uneven, none_on_0):
        for rows in (None, max(TOKENS)):
            parallel = libmoe.ExpertParallel(world, placement=placement, rows_per_peer=rows)
            check_step(parallel)
            check_step(parallel, wrap=lambda f: partial(checkpoint, f, use_reentrant=False))
            assert rows is None or not (parallel.dropped or parallel.refused.any())


def live_tokens():
    world = dist.group.WORLD
    whole, tokens = problem((9, 8, 7, 6))
    mine = {name: share(name, tensor, tokens, world) for name, tensor in whole.items()}
    y = libmoe.experts(**mine, live_tokens=torch.tensor(4, device=own_device()), group=world)
    assert_matches(y[:4], libmoe.experts(**whole)[tokens][:4], "y")
    assert not y[4:].any()


def overflow():
    size, rows, lost = dist.get_world_size(), 6, []

    def kept(ids):
        parts = []
        for part in ids.split(TOKENS[:size]):
            goes = [part // (EXPERTS // size) == rank for rank in range(size)]
            late = [g.any(1) & (g.any(1).cumsum(0) > rows) for g in goes]
            lost.append(sum(int(tokens.sum()) for tokens in late))
            for slots, tokens in zip(goes, late, strict=True):
                part = part.masked_fill(slots & tokens[:, None], -1)
            parts.append(part)
        return torch.cat(parts)

    parallel = libmoe.ExpertParallel(dist.group.WORLD, rows_per_peer=rows)
    check_step(parallel, kept=kept)
    assert lost[0] > 0 and parallel.dropped == lost[dist.get_rank()]


def modules():
    options = {"bias": True, "router_bias": True, "shared_intermediate": 8, "shared_gate": True}
    options |= {"score": "sigmoid", "selection_bias": True, "scale": 2.5, "groups": 2}
    whole, tokens = problem((13, 7, 2, 5))
    make = partial(libmoe.MoE, HIDDEN, WIDTH, EXPERTS, TOP_K, device=own_device(), **options)
    alone = make()
    for tensor in alone.state_dict().values():
        tensor.normal_(std=0.2)
    parallel = libmoe.ExpertParallel(dist.group.WORLD)
    split, own = copy.deepcopy(make(group=parallel)), parallel.own_experts(EXPERTS)

    def is_split(name):
        return name.startswith(("gate_up", "down"))

    split.load_state_dict({n: t[own] if is_split(n) else t for n, t in alone.state_dict().items()})
    x, d_y = whole["x"], torch.randn_like(whole["x"])
    own_x = share("x", x, tokens, parallel)
    want, all_routing = alone(x, statistics=True)
    got, routing = split(own_x[None], statistics=True)
    assert_matches(got[0], want[tokens], "y")
    assert torch.equal(routing.ids[0], all_routing.ids[tokens])
    dist.all_reduce(routing.counts)
    assert torch.equal(routing.counts, all_routing.counts)
    want.backward(d_y)
    got.backward(d_y[None, tokens])
    assert_matches(own_x.grad, x.grad[tokens], "x")
    for name, parameter in split.named_parameters():
        wanted = alone.get_parameter(name).grad
        if not is_split(name):
            dist.all_reduce(parameter.grad)
        assert_matches(parameter.grad, wanted[own] if is_split(name) else wanted, name)
    with torch.autocast(x.device.type, torch.bfloat16), torch.no_grad():
        assert_matches(split(own_x), alone(x)[tokens], "y under autocast")


def mistakes():
    world, is_culprit = dist.group.WORLD, dist.get_rank() == 0
    whole, tokens = problem((5, 6, 7, 8))
    mine = {name: share(name, tensor, tokens, world) for name, tensor in whole.items()}

    def call(group, **wrong):
        return libmoe.experts(**{**mine, **(wrong if is_culprit else {})}, group=group)

    with pytest.raises(RuntimeError, match="rows_per_peer: is"):
        call(libmoe.ExpertParallel(world, rows_per_peer=9 + is_culprit))
    want = call(world)
    with pytest.raises(RuntimeError, match="hidden: is"):
        call(world, x=mine["x"][:, 1:])
    for wrong in ({"down": mine["down"][..., 1:]}, {"weights": mine["weights"][1:]}):
        with pytest.raises(ValueError if is_culprit else RuntimeError, match=r"expected|rank 0"):
            call(world, **wrong)
    assert torch.equal(call(world), want)

    # With fixed rows the others go on, without the culprit's experts.
    ids = mine["ids"].where(mine["ids"] >= EXPERTS // dist.get_world_size(), -1)
    without = libmoe.experts(**{**mine, "ids": ids}, group=world)
    for wrong in ({"ids": ids.float()}, {"x": mine["x"].half()}, {"down": mine["down"][..., 1:]}):
        fixed = libmoe.ExpertParallel(world, rows_per_peer=8)
        call(fixed)
        if is_culprit:
            with pytest.raises(ValueError, match=next(iter(wrong))):
                call(fixed, **wrong)
        else:
            assert_matches(call(fixed), without, "y")
            assert fixed.refused.nonzero().tolist() == [[0]]
        assert_matches(call(fixed), want, "y")


def early_mistakes():
    """Those that Python finds, before the library has seen the call."""
    world, is_culprit = dist.group.WORLD, dist.get_rank() == 0
    whole, tokens = problem((5, 6, 7, 8))
    mine = {name: share(name, tensor, tokens, world) for name, tensor in whole.items()}
    x, down, want = mine["x"], mine["down"], libmoe.experts(**whole)[tokens]
    freed = torch.stack([x, x]).detach()[1]
    freed.untyped_storage().resize_(0)
    for wrong in [
        {"capacity": 0},
        {"activation": "swoosh"},
        {"down": libmoe.Fp8(down.detach().to(torch.float8_e4m3fn), down.detach().double())},
        {"x": None},
        {"x": x.to("meta")},
        {"x": freed},
        {"expert_map": mine["ids"][0]},
        {"accumulate_into": (down.detach(), down.detach())},
    ]:
        for rows, is_first in (None, True), (None, False), (8, True), (8, False):
            parallel = libmoe.ExpertParallel(world, rows_per_peer=rows)
            call = partial(libmoe.experts, **mine, group=parallel)
            if not is_first:
                call()
            if is_culprit:
                with pytest.raises((ValueError, TypeError), match=f"^{next(iter(wrong))}"):
                    call(**wrong)
            elif rows and not is_first:
                call()
                assert parallel.refused.nonzero().tolist() == [[0]]
            else:
                with pytest.raises(RuntimeError, match="rank 0: its call was refused"):
                    call()
            assert_matches(call(), want, "y")

    moe = libmoe.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, capacity_factor=1, group=world, device=x.device)
    want = moe(x)
    for wrong in x[:, 1:], x.double(), None:
        with pytest.raises((ValueError, TypeError) if is_culprit else RuntimeError):
            moe(wrong if is_culprit else x)
        assert torch.equal(moe(x), want)


def capacity_factor():
    whole, tokens = problem()
    for keep in "lowest_slot", "first_choices", "largest_weight":
        for factor, rows in (2, None), (0.6, None), (0.6, max(TOKENS)):
            options = {"capacity_factor": factor, "keep": keep, "device": own_device()}
            make = partial(libmoe.MoE, HIDDEN, WIDTH, EXPERTS, TOP_K, **options)
            alone = make()
            split = make(group=libmoe.ExpertParallel(dist.group.WORLD, rows_per_peer=rows))
            split.load_state_dict(alone.state_dict())
            assert_matches(split(whole["x"][tokens]), alone(whole["x"])[tokens], "y")


def everything():
    steps()
    live_tokens()
    overflow()
    modules()
    mistakes()
    early_mistakes()
    capacity_factor()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_gloo(size):
    ranks.run(everything, size)


def test_nccl(gpu):
    ranks.run(everything, 2, "nccl")


def traffic():
    """DeepSeek-V3's routing and width in bf16. Prints the table of docs/parallel.md."""
    torch.manual_seed(dist.get_rank())
    tokens, hidden, held, world = 512, 7168, 256 // dist.get_world_size(), dist.group.WORLD
    draw = partial(normal, device="cpu", dtype=torch.bfloat16)
    operands = draw(tokens, 8), draw(held, 2, hidden), draw(held, hidden, 1)
    ids = torch.randn(tokens, 256).topk(8).indices
    homes = torch.zeros(tokens, world.size()).scatter_add(1, ids // held, torch.ones(ids.shape))
    homes[:, world.rank()] = 0
    totals = {"least": 8 * hidden * homes.count_nonzero(), "a row a slot": 8 * hidden * homes.sum()}
    for name, rows in (("exact", None), ("fixed", tokens)):
        step = partial(libmoe.experts, draw(tokens, hidden), ids, *operands)
        parallel = libmoe.ExpertParallel(world, rows_per_peer=rows)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            step(group=parallel).sum().backward()
        calls = [call.args for call in spy.call_args_list]
        totals[name] = sum(
            out.shape[1] * (sum(to) - to[world.rank()]) for _, out, _, to, _ in calls
        )
    sent = torch.tensor([float(total) for total in totals.values()], dtype=torch.float64)
    dist.all_reduce(sent)
    ratios = dict(zip(totals, sent / sent[0], strict=True))
    for name, total in zip(totals, sent, strict=True) if world.rank() == 0 else ():
        print(f"{name}: {total / 1e6:.1f} MB, {ratios[name]:.3f} of the least", flush=True)
    assert 1 < ratios["exact"] < 1.005 < ratios["fixed"] < 1.15


def test_traffic():
    ranks.run(traffic, 4)


def compiled():
    for group in (dist.group.WORLD, libmoe.ExpertParallel(dist.group.WORLD, rows_per_peer=21)):
        check_step(group, (21, 9), wrap=partial(torch.compile, backend="aot_eager"))


def test_compiled():
    ranks.run(compiled, 2, ranks.best_backend())


def run_page():
    page = manual.run_examples("parallel.md")
    assert page.moe.down.shape[0] == 4 and page.moe.down.grad.abs().sum() > 0


def test_manual():
    ranks.run(run_page, 2)
