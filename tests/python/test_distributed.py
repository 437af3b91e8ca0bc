"""`MoE(group=...)` under PyTorch's own distributed machinery, beside one process's `MoE`."""

import copy
import pickle
import re
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import libmoe
import manual
import ranks
from ranks import own_device

HIDDEN, EXPERTS = 16, 8
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def make(group=None, seed=0, **options):
    torch.manual_seed(seed)
    options |= {"bias": True, "shared_intermediate": 8, "shared_gate": True, "group": group}
    model = nn.Sequential(libmoe.MoE(HIDDEN, 8, EXPERTS, 2, **options), nn.Linear(HIDDEN, HIDDEN))
    return model.to(own_device())


def like_one_process(group, **options):
    model = make(group, 1, **options)
    model.load_state_dict(make().state_dict())
    return model


def batch(step):
    return torch.randn(24, HIDDEN, generator=torch.Generator().manual_seed(step)).to(own_device())


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)  # so large that scale matters


def train(model, optimizer, steps, is_alone=False):
    for step in steps:
        x = batch(step) if is_alone else batch(step).chunk(dist.get_world_size())[dist.get_rank()]
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_trained(model, steps):
    alone = make()
    train(alone, adam(alone), range(steps), is_alone=True)
    with torch.no_grad():
        assert_close(model(batch(99)), alone(batch(99)))


def placements():
    size = dist.get_world_size()
    yield dist.group.WORLD
    for placement in [min(e * e % 7, size - 1) for e in range(EXPERTS)], [size - 1] * EXPERTS:
        yield libmoe.ExpertParallel(dist.group.WORLD, placement=placement)


def one_seed():
    drawn = []
    for group in placements():
        model = make(group)
        parts = [None] * dist.get_world_size()
        own = zip(model[0].group.own_experts(EXPERTS), model[0].down.tolist(), strict=True)
        dist.all_gather_object(parts, (dict(own), model[0].router.tolist(), model[1].bias.tolist()))
        assert parts[0][1:] == parts[1][1:]
        drawn.append(parts[0][0] | parts[1][0])
    assert len({str(expert) for expert in drawn[0].values()}) == EXPERTS
    assert drawn[0] == drawn[1] == drawn[2]


def ddp():
    for group in placements():
        model = DistributedDataParallel(copy.deepcopy(like_one_process(group)))
        train(model, adam(model), range(3))
        assert_trained(model, 3)

    # As the root, whose parameters DDP names in another way.
    moe, alone = like_one_process(dist.group.WORLD)[0], make()[0]
    wrapped = DistributedDataParallel(moe)
    wrapped(batch(0).chunk(2)[dist.get_rank()]).square().mean().backward()
    alone(batch(0)).square().mean().backward()
    assert_close(moe.router.grad, alone.router.grad)
    assert_close(moe.down.grad, alone.down.grad.chunk(2)[dist.get_rank()])


def refused_wrappers():
    mesh = init_device_mesh(own_device().type, (dist.get_world_size(),))
    fsdp1 = partial(FullyShardedDataParallel, device_id=own_device())
    for wrap in partial(fully_shard, mesh=mesh), fsdp1, partial(fsdp1, use_orig_params=True):
        with pytest.raises(ValueError, match="different experts of ranks"):
            wrap(make(dist.group.WORLD))


def ways_to_save(folder):
    staging = StagingOptions(False, False, False, False)
    yield lambda state: dcp.save(
        {name: tensor.double() for name, tensor in copy.deepcopy(state).items()},
        checkpoint_id=folder,
    )
    yield partial(dcp.save, checkpoint_id=folder)
    if dist.get_backend() == "gloo":  # which an asynchronous save needs
        yield lambda state: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(folder)
        ).result()
        yield lambda state: dcp.save(DefaultStager(staging).stage(state), checkpoint_id=folder)


def checkpoints(folder):
    for group in placements():
        for save in ways_to_save(folder):
            save(like_one_process(group).state_dict())
            for other in make(group, 2), make(dist.group.WORLD, 2), make(None, 2):
                state = other.state_dict()
                dcp.load(state, checkpoint_id=folder)
                other.load_state_dict(state)
                assert_trained(other, 0)
    with pytest.raises(ValueError, match="expected experts"):
        make(dist.group.WORLD).load_state_dict(make(group).state_dict())
    dcp_to_torch_save(folder, file := folder / f"{dist.get_rank()}.pt")
    assert_close(torch.load(file), make().cpu().state_dict())


def as_0_1_0_gave(state):
    return {name: tensor.as_subclass(torch.Tensor) for name, tensor in state.items()}


def own_layouts(folder):
    """A folder or keys for each rank, with plain tensors on either side or on neither."""
    rank, own = dist.get_rank(), {"checkpoint_id": folder / f"own{dist.get_rank()}"}
    alone = {"process_group": dist.new_subgroups(1)[0]}
    joint, no_dist = {"checkpoint_id": folder / "keys"}, {"no_dist": True}
    ways = [
        ("model", own | no_dist, own | no_dist),
        ("model", own | alone, own | alone),
        ("model", own | no_dist, own),
        (f"rank{rank}", joint, joint),
        (f"rank{rank}", joint, joint | no_dist),
    ]
    for group in placements():
        for key, saving, loading in ways:
            for to_save, to_load in (dict, dict), (as_0_1_0_gave, dict), (dict, as_0_1_0_gave):
                saved, loaded = make(group, rank), make(group, 2)
                dist.barrier()
                dcp.save({key: to_save(saved.state_dict())}, **saving)
                dcp.load({key: (state := to_load(loaded.state_dict()))}, **loading)
                loaded.load_state_dict(state)
                assert_close(list(loaded.parameters()), list(saved.parameters()), rtol=0, atol=0)


def lost_experts(folder):
    model = make(dist.group.WORLD)
    dcp.save(as_0_1_0_gave(model.state_dict()), checkpoint_id=folder / "lost")
    for no_dist in False, True:
        with pytest.raises(dcp.CheckpointException, match="lacks experts"):
            dcp.load(model.state_dict(), checkpoint_id=folder / "lost", no_dist=no_dist)


def gathered_by_hand(folder):
    shard = make(dist.group.WORLD).state_dict()["0.down"]
    dist.all_gather_into_tensor(whole := shard.new_empty(EXPERTS, *shard.shape[1:]), shard)
    dcp.save({"down": whole}, checkpoint_id=folder / "gathered")
    dcp.load(state := {"down": torch.zeros_like(whole)}, checkpoint_id=folder / "gathered")
    assert torch.equal(state["down"], whole)


def optimizer_that_never_stepped(folder):
    model = DistributedDataParallel(like_one_process(dist.group.WORLD))
    train(model, optimizer := adam(model), range(2))
    plain = pickle.loads(pickle.dumps(optimizer.state_dict()))
    (fresh := adam(model)).load_state_dict(plain)
    dcp.save(fresh.state_dict(), checkpoint_id=folder / "fresh")
    train(alone := make(), want := adam(alone), range(2), is_alone=True)
    train(other := make(), got := adam(other), [9], is_alone=True)
    dcp.load(state := got.state_dict(), checkpoint_id=folder / "fresh")
    assert_close(state["state"], want.state_dict()["state"], atol=1e-8)

    (fresh := adam(model)).load_state_dict(want.state_dict())  # every expert's
    train(model, fresh, [2])
    assert_trained(model, 3)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # after the first MoE, as may be

    model = DistributedDataParallel(like_one_process(dist.group.WORLD))
    make_zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.01)
    refused = partial(pytest.raises, ValueError, match="ZeroRedundancyOptimizer would take")
    for overlap in False, True:
        with refused():
            make_zero(model.parameters(), overlap_with_ddp=overlap)
    with refused():
        make_zero(model.module[1].parameters()).add_param_group({"params": model.module[0].down})

    own = dist.new_subgroups(1)[0]  # the ranks that hold the same experts
    first, second = (make_zero(model.parameters(), process_group=own, eps=1e-3) for _ in range(2))
    train(model, first, range(2))
    first.consolidate_state_dict()
    state = first.state_dict()
    assert state["state"][1]["exp_avg"].__create_chunk_list__()[0].offsets[0] == 4 * dist.get_rank()
    second.load_state_dict(state)
    train(model, second, [2])
    assert_trained(model, 3)


def the_manuals_clipping():
    page = (manual.DOCS / "parallel.md").read_text()
    names = {"libmoe": libmoe, "dist": dist}
    exec(re.search(r"### Clipping.*?```python\n(.*?)```", page, re.S)[1], names)
    model, alone = DistributedDataParallel(like_one_process(dist.group.WORLD)), make()
    model(batch(0).chunk(2)[dist.get_rank()]).square().mean().backward()
    alone(batch(0)).square().mean().backward()
    names["clip"](model, 0.01, dist.group.WORLD)
    assert nn.utils.clip_grad_norm_(alone.parameters(), 0.01) > 0.02
    assert_close(model.module[0].router.grad, alone[0].router.grad, atol=1e-9)
    assert_close(model.module[0].down.grad, alone[0].down.grad.chunk(2)[dist.get_rank()], atol=1e-9)


def another_process_gets_the_place():
    shard = make(dist.group.WORLD).cpu().state_dict()["0.down"]
    arrived = ForkingPickler.loads(ForkingPickler.dumps(shard))
    assert torch.equal(arrived, shard)
    assert arrived.__create_chunk_list__()[0].offsets[0] == 4 * dist.get_rank()


def full_state_dicts():
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model, other = (DistributedDataParallel(like_one_process(dist.group.WORLD)) for _ in range(2))
    train(model, optimizer := adam(model), range(2))
    weights, moments = get_state_dict(model, optimizer, options=options)
    optimizer = adam(other)
    set_model_state_dict(other, weights, options=options)
    set_optimizer_state_dict(other, optimizer, moments, options=options)
    train(other, optimizer, [2])
    assert_trained(other, 3)


def on_two_ranks(folder):
    one_seed()
    ddp()
    refused_wrappers()
    checkpoints(folder)
    own_layouts(folder)
    lost_experts(folder)
    gathered_by_hand(folder)
    optimizer_that_never_stepped(folder)
    zero()
    the_manuals_clipping()
    another_process_gets_the_place()
    full_state_dicts()


def test_gloo(tmp_path):
    ranks.run(partial(on_two_ranks, tmp_path), 2)


def test_nccl(gpu, tmp_path):
    ranks.run(partial(on_two_ranks, tmp_path), 2, "nccl")


def on_a_mesh():
    """Two ranks share out the experts, and FSDP2 cuts each share again."""
    shape = dist.get_world_size() // 2, 2
    mesh = init_device_mesh(own_device().type, shape, mesh_dim_names=("data", "experts"))
    model = like_one_process(mesh.get_group("experts"), average_gradients=True)
    if shape[0] > 1:
        with pytest.raises(ValueError, match="DDP would take"):
            DistributedDataParallel(model)
    fully_shard(model[0], mesh=mesh["data"])
    return fully_shard(model, mesh=init_device_mesh(own_device().type, (mesh.size(),)))


def own_folder_under_fsdp2(model, folder):
    """The ranks with the same experts store them as 0.1.0 did, which is as their DTensor does."""
    down, own = model[0].down.detach(), model[0].state_dict()["down"]
    where = {"checkpoint_id": folder / f"share{dist.get_rank() % 2}"}
    where["process_group"] = down.device_mesh.get_group()
    for saved, loaded in (down, torch.zeros_like(own)), (own, torch.zeros_like(down)):
        dcp.save({"down": saved}, **where)
        dcp.load({"down": loaded}, **where)
        assert torch.equal(loaded.to_local() if saved is own else loaded, down.to_local())


def resume(folder, first):
    """Loads the checkpoint of step `first`, trains two more, and saves."""
    size = dist.get_world_size()
    model = on_a_mesh() if size > 1 else make(dist.group.WORLD)
    optimizer = adam(model)
    if first:
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / str(first))
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, optimizer, [first, first + 1])
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / str(first + 2))
    assert_trained(model, first + 2)
    if size == 4:
        own_folder_under_fsdp2(model, folder)
        options = StateDictOptions(full_state_dict=True)
        (whole := make(seed=3)).load_state_dict(get_model_state_dict(model, options=options))
        assert_trained(whole, first + 2)
        with pytest.raises(NotImplementedError, match="before fully_shard"):
            set_model_state_dict(model, whole.state_dict(), options=options)


def test_training_moves_from_2_ranks_to_4_and_to_1(tmp_path):
    for first, size in (0, 2), (2, 4), (4, 1):
        ranks.run(partial(resume, tmp_path, first), size)


def test_fsdp2_over_nccl(gpu, tmp_path):
    for first in 0, 2:
        ranks.run(partial(resume, tmp_path, first), 2, "nccl")
