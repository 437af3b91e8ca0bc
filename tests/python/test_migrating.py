"""The recipes of docs/migrating.md, at the sizes that the stacks they replace are tested at."""

import pytest
import torch
import torch.nn.functional as F

import libmoe
import reference
from manual import run_examples
from reference import BOUNDS, DTYPES, assert_near, assert_same_function, normal, random_ids


@pytest.fixture(scope="module")
def page():
    return run_examples("migrating.md")


def test_the_examples(device):
    with device:
        assert run_examples("migrating.md").y.device.type == device.type


def tile_tables(counts, block, slots):
    tiles = [-(-count // block) for count in counts.tolist()]
    entries = [65536 * i + e for e, count in enumerate(tiles) for i in range(count)]
    experts = len(tiles)
    length = slots if slots <= experts else experts - 1 + -(-(slots - experts + 1) // 16)
    return [sum(tiles[:e]) for e in range(experts + 1)], entries + [-1] * (length - len(entries))


@pytest.mark.parametrize(("sm_first", "given"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("experts", "k"), [(128, 32), (1500, 8)])
@pytest.mark.parametrize(("tokens", "live"), [(1, 1), (371, 371), (1152, 911)])
def test_triton_kernels_routing(page, device, tokens, live, experts, k, sm_first, given):
    logits = torch.randn(tokens, experts, device=device)
    ids = random_ids(tokens, experts, k, device) if given else reference.choose(logits, k)
    ids = ids.sort().values
    logits[live:], ids[live:] = torch.inf, -99999
    n_rows = torch.tensor([live], dtype=torch.int32, device=device)
    gate_scal, plan, offsets, tiles = page.routing(
        logits.requires_grad_(), k, sm_first, ids if given else None, n_rows
    )
    for got, want in zip(plan, reference.plan(ids, experts), strict=False):
        assert torch.equal(got, want)
    for i, block in enumerate([16, 32, 64, 128, 256]):
        want = tile_tables(plan.counts, block, tokens * k)
        assert (offsets[i].tolist(), tiles[i].tolist()) == want
        assert torch.equal(plan.tile_map(block)[1], tiles[i])

    weights = reference.route_weights(logits[:live].double(), ids[:live], renormalize=not sm_first)
    want = F.pad(weights.flatten()[plan.row_to_slot[: live * k]], (0, (tokens - live) * k))
    assert (gate_scal - want).abs().max() <= 1e-6
    d_out = torch.randn_like(gate_scal)
    assert_near(*(torch.autograd.grad(t, logits, d_out)[0] for t in (gate_scal, want)), 1e-5)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("tokens", [1, 32])
def test_vllm(page, device, tokens, renormalize):
    logits = torch.randn(tokens, 256, device=device)
    weights, ids = page.topk_softmax(logits, 8, renormalize)
    assert ids.dtype == torch.int32 and torch.equal(ids, reference.choose(logits, 8))
    want = reference.route_weights(logits.double(), ids.long(), renormalize=renormalize)
    assert (weights - want).abs().max() <= 1e-6

    every = torch.arange(256, device=device)
    expert_map = (every // 2).where(every % 2 == 1, -1)
    slots, owners, total = page.moe_align_block_size(ids, 16, 128, expert_map)
    local, want_slots, want_owners = expert_map[ids].flatten().tolist(), [], []
    for expert in range(128):
        own = [slot for slot, e in enumerate(local) if e == expert]
        want_slots += own + [len(local)] * (-len(own) % 16)
        want_owners += [expert] * -(-len(own) // 16)
    assert total.item() == len(want_slots) > 0
    assert slots.tolist() == want_slots + [len(local)] * (len(local) + 128 * 15 - len(want_slots))
    assert owners.tolist() == want_owners + [-1] * (-(-len(slots) // 16) - len(want_owners))


@pytest.mark.parametrize(("T", "H", "width"), [(64, 128, 256), (65600, 64, 64)])
def test_miles(page, device, T, H, width):
    def ours(x, ids, weights, gate_up, down):
        return page.fused_experts(x, gate_up, down, weights, ids.int())

    tensors = reference.make_experts(device, torch.bfloat16, T=T, H=H, width=width, E=4, k=2)
    if T < 65536:
        assert_same_function(ours, reference.experts, tensors, 1e-2)
        return
    # The tokens past 65,536 get what they get alone, and every token adds to a weight's gradient.
    y, tail = ours(**tensors), {n: t[65536:] if len(t) == T else t for n, t in tensors.items()}
    wide = reference.widen(tensors)
    assert_near(y[65536:], reference.experts(**reference.widen(tail)), 1e-2)
    y.backward(d_y := torch.randn_like(y))
    reference.experts(**wide).backward(d_y.double())
    for name in ("gate_up", "down"):
        assert_near(tensors[name].grad, wide[name].grad, 1e-2)


@pytest.mark.parametrize("keep", ["lowest_slot", "first_choices", "largest_weight"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_paddle(page, device, dtype, keep):
    T, E, k, C = 40, 4, 2, 17
    x, ids = normal(T, 32, device=device, dtype=dtype), random_ids(T, E, k, device)
    weights = torch.rand(T, k, device=device).add(0.5).to(dtype)
    rows, kept_weights, index = page.dispatch_with_capacity(x, ids, weights, E, C, keep)

    owner, weight = ids.flatten().tolist(), weights.flatten().tolist()
    rank = {
        "lowest_slot": lambda s: s,
        "first_choices": lambda s: (s % k, s),
        "largest_weight": lambda s: (-weight[s], s),
    }[keep]
    want_index, want_rows = [0] * (T * k), torch.zeros_like(rows)
    for e in range(E):
        for p, s in enumerate(sorted((s for s in range(T * k) if owner[s] == e), key=rank)[:C]):
            want_index[s], want_rows[e * C + p] = e * C + p, x[s // k]
    assert index.flatten().tolist() == want_index and torch.equal(rows, want_rows)
    assert (kept_weights == 0).sum() == T * k - want_rows.any(1).sum() > 0

    rows = normal(E * C, 32, device=device, dtype=dtype)
    tensors = {"x": rows, "combine_weights": kept_weights.requires_grad_(), "scatter_index": index}

    def theirs(x, combine_weights, scatter_index):
        return (x[scatter_index] * combine_weights[..., None]).sum(1)

    assert_same_function(page.moe_combine, theirs, tensors, BOUNDS[dtype])
    assert torch.equal(libmoe.combine_product(rows, index, x), x[:, None] * rows[index])


def test_every_models_keywords_are_accepted_and_differ(page):
    results = set()
    for options in page.MODELS.values():
        is_gated = options.get("activation") not in ("relu", "relu2")
        gate_up = page.gate_up if is_gated else page.gate_up[:, :24]
        y = libmoe.layer(page.x, page.router, gate_up, page.down, 4, **options)
        assert y.isfinite().all()
        results.add(y.sum().item())
    assert len(results) == len(page.MODELS)
