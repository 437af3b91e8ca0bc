"""The plan, which sorts slots by expert, and the tables that other stacks derive from it."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ._arguments import MOST_EXPERTS, check_choice, check_count
from ._call import Results
from ._operator import Operator
from ._tensors import indices, matrix, per_token

Keep = Literal["lowest_slot", "first_choices", "largest_weight"]
KEEPS = get_args(Keep)


class Capacity(NamedTuple):
    rows: int
    keep: str


def make_capacity(rows: int | None, keep: str) -> Capacity | None:
    check_choice("keep", keep, KEEPS)
    if rows is None:
        return None
    check_count("capacity", rows)
    return Capacity(rows, keep)


class PlanArrays(NamedTuple):
    offsets: Tensor | None
    row_to_slot: Tensor | None
    slot_to_row: Tensor | None
    padded: bool


class Plan(NamedTuple):
    """The stable sort of the T*k slots by expert, as int32 tensors."""

    counts: Tensor
    """[E]: each expert's rows, after any dropping."""
    offsets: Tensor
    """[E + 1]: the exclusive running sum of `counts`."""
    row_to_slot: Tensor
    """`[T*k]`, or `[E*capacity]` if padded; -1 where there is no row."""
    slot_to_row: Tensor
    """[T, k]; -1 for an absent or dropped slot."""
    dropped: Tensor | None = None
    """[1]: how many slots a capacity dropped."""
    padded: bool = False

    def tile_maps(self, block: int = 16, sizes: int = 5) -> tuple[Tensor, Tensor]:
        """`tile_map` for `block`, twice that and so on, in one launch: a row for each size."""
        check_count("sizes", sizes)
        offsets, tiles = _tiles(_TableArgs(self.offsets, arrays_of(self), block, sizes))
        return offsets, tiles

    def tile_map(self, block: int) -> tuple[Tensor, Tensor]:
        """triton_kernels' `token_offs_pad` and `block_pid_map` for one block size."""
        offsets, tiles = self.tile_maps(block, 1)
        return offsets[0], tiles[0]

    def align_blocks(self, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """vLLM's `sorted_token_ids`, `expert_ids` and `num_tokens_post_padded`."""
        check_count("block", block, 2**31 - 1)
        slots, owners, total = _blocks(_TableArgs(self.offsets, arrays_of(self), block, 1))
        return slots, owners, total


def arrays_of(plan: Plan) -> PlanArrays:
    return PlanArrays(plan.offsets, plan.row_to_slot, plan.slot_to_row, plan.padded)


class _TableArgs(NamedTuple):
    py_offsets: Tensor
    plan: PlanArrays
    block: int
    py_sizes: int


def _table_lengths(args: _TableArgs) -> tuple[int, int]:
    assert args.plan.row_to_slot is not None
    return args.plan.row_to_slot.shape[0], args.py_offsets.shape[0] - 1


def _tiles_results(args: _TableArgs) -> Results:
    slots, experts = _table_lengths(args)
    length = torch.sym_min(slots, experts - 1) + (torch.sym_max(slots - experts + 1, 0) + 15) // 16
    return {
        "token_offs_pad": ((args.py_sizes, experts + 1), torch.int32),
        "block_pid_map": ((args.py_sizes, length), torch.int32),
    }


def _blocks_results(args: _TableArgs) -> Results:
    slots, experts = _table_lengths(args)
    length = slots + experts * (args.block - 1)
    return {
        "sorted_token_ids": ((length,), torch.int32),
        "expert_ids": (((length + args.block - 1) // args.block,), torch.int32),
        "num_tokens_post_padded": ((1,), torch.int32),
    }


_tiles = Operator("moe_tiles_build", _TableArgs, _tiles_results)
_blocks = Operator("moe_blocks_build", _TableArgs, _blocks_results)


class _PlanArgs(NamedTuple):
    ids: Tensor
    weights: Tensor | None
    expert_map: Tensor | None
    live_tokens: Tensor | None
    capacity: Capacity | None
    plan: PlanArrays
    py_experts: int


def _plan_results(args: _PlanArgs) -> Results:
    tokens, k = args.ids.shape
    experts, capacity = args.py_experts, args.capacity
    rows = experts * capacity.rows if capacity and args.plan.padded else tokens * k
    results: Results = {
        "plan.counts": ((experts,), torch.int32),
        "plan.offsets": ((experts + 1,), torch.int32),
        "plan.row_to_slot": ((rows,), torch.int32),
        "plan.slot_to_row": ((tokens, k), torch.int32),
    }
    if capacity:
        results["capacity.dropped"] = ((1,), torch.int32)
    return results


_plan = Operator("moe_plan_build", _PlanArgs, _plan_results)


def plan(
    ids: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    keep: Keep = "lowest_slot",
    padded: bool = False,
    weights: Tensor | None = None,
    expert_map: Tensor | None = None,
    live_tokens: Tensor | None = None,
) -> Plan:
    """Sorts the slots of `ids` [..., k] by expert. An id outside [0, num_experts) is absent.

    With a `capacity`, each expert keeps that many slots, chosen by `keep` ("largest_weight" reads
    `weights`), and `padded` starts expert e at row e*capacity. `expert_map` turns each id into a
    local expert, or into -1.
    """
    check_count("num_experts", num_experts, MOST_EXPERTS)
    arrays = _plan(
        _PlanArgs(
            matrix("ids", ids),
            None if weights is None else per_token("weights", weights, ids),
            indices("expert_map", expert_map),
            indices("live_tokens", live_tokens),
            make_capacity(capacity, keep),
            PlanArrays(None, None, None, padded),
            num_experts,
        )
    )
    dropped = None if capacity is None else arrays[4]
    return Plan(arrays[0], arrays[1], arrays[2], arrays[3], dropped, padded)


def within_capacity(
    ids: Tensor, weights: Tensor, num_experts: int, capacity: Tensor, keep: Keep
) -> Tensor:
    """Makes absent the slots that a capacity on the device drops. A token's ids must differ."""
    room = max(1, len(ids))
    padded = plan(ids, num_experts, capacity=room, keep=keep, padded=True, weights=weights.detach())
    return ids.where(padded.slot_to_row % room < capacity, -1)
