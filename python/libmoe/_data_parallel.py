"""Keeps a rank's experts apart under wrappers that take every parameter for a copy.

DDP and an optimiser never tell a module that they have its parameters. So once an `MoE` with a
group exists, a global hook looks out for DDP. Optimisers have none but at `step`, which is too
late, so their methods are wrapped.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ._shards import EXPERT_PARAMETERS
from ._torch_private import LAST_STEP_OF_ZERO_INIT, fsdp1_parameters

if TYPE_CHECKING:
    from ._module import MoE

_modules: weakref.WeakSet[MoE] = weakref.WeakSet()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(moe: MoE) -> None:
    if moe.group is not None:
        _modules.add(moe)
        _register_hooks()


@functools.cache
def _register_hooks() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    for name in "state_dict", "load_state_dict":
        _wrap(Optimizer, name, before=_add_state_hooks)
    _wrap(Optimizer, "__init__", before=_notice_zero)


def _notice_zero(_: Optimizer) -> None:
    """Its module is slow to import, and warns. So this may run within its first constructor."""
    if module := sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer"):
        _wrap_zero(module.ZeroRedundancyOptimizer)


@functools.cache
def _wrap_zero(zero: type) -> None:
    for name in LAST_STEP_OF_ZERO_INIT, "add_param_group":
        _wrap(zero, name, after=_check_zero)
    _wrap(zero, "state_dict", after=_export_state)  # which it fills in after the hooks have run


def _wrap(
    owner: type,
    name: str,
    before: Callable[[Any], None] = lambda _: None,
    after: Callable[[Any, Any], None] = lambda *_: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self)
        result = method(self, *args, **kwargs)
        after(self, result)
        return result

    setattr(owner, name, wrapped)


def _owners() -> dict[int, MoE]:
    return {id(tensor): moe for moe in _modules for tensor in moe._own_experts().values()}


def _ranks(moe: MoE) -> set[int]:
    return set(dist.get_process_group_ranks(moe._share().group))


def _refuse_mixing(moe: MoE, wrapper: str, ranks: list[int]) -> None:
    if len(common := _ranks(moe).intersection(ranks)) > 1:
        raise ValueError(
            f"group: {wrapper} would take the different experts of ranks {sorted(common)} for "
            "copies of one parameter. Use it only across ranks that hold the same experts"
        )


def check_mesh(moe: MoE, mesh: Any) -> None:
    _refuse_mixing(moe, "this device mesh", mesh.mesh.flatten().tolist())


def _on_wrapping(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        _leave_out_of_ddp(parent, child)
    for module, flattened in fsdp1_parameters(parent, name):
        if module in _modules and flattened in EXPERT_PARAMETERS:
            _refuse_mixing(module, "FSDP", dist.get_process_group_ranks(parent.process_group))


def _leave_out_of_ddp(ddp: Any, model: nn.Module) -> None:
    """DDP has read its list of parameters to ignore, and has not yet broadcast the others."""
    owners, ranks = _owners(), dist.get_process_group_ranks(ddp.process_group)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        moe = owners.get(id(parameter))
        if moe is None:
            continue
        if name not in ddp.parameters_to_ignore:  # else its gradient is the user's business
            if _ranks(moe) != set(ranks):
                _refuse_mixing(moe, "DDP", ranks)
                continue
            moe._is_under_ddp = True
        ddp.parameters_to_ignore |= {name, "." + name}  # its reducer spells the root's own so


def _check_zero(zero: Any, _: object) -> None:
    if not hasattr(zero, "process_group"):  # early in its constructor
        return
    owners, ranks = _owners(), dist.get_process_group_ranks(zero.process_group)
    for group in zero.param_groups:
        for parameter in group["params"]:
            if id(parameter) in owners:
                _refuse_mixing(owners[id(parameter)], "ZeroRedundancyOptimizer", ranks)


def _add_state_hooks(optimizer: Optimizer) -> None:
    if optimizer not in _optimizers:
        _optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_export_state, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_select_state)


def _experts_state(optimizer: Optimizer, saved: Any) -> Iterator[tuple[Any, Tensor, MoE]]:
    """The key, parameter and module of each entry of saved["state"] that belongs to experts."""
    owners = _owners()
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if id(parameter) in owners and saved["state"].get(key):
                yield key, parameter, owners[id(parameter)]


def _export_state(optimizer: Optimizer, saved: Any) -> None:
    for key, parameter, moe in _experts_state(optimizer, saved):
        saved["state"][key] = {
            name: moe._share().export(value)
            if torch.is_tensor(value) and value.shape[:1] == parameter.shape[:1]
            else value
            for name, value in saved["state"][key].items()
        }


def _select_state(optimizer: Optimizer, saved: Any) -> None:
    saved["state"] = dict(saved["state"])
    for key, parameter, moe in _experts_state(optimizer, saved):
        state = saved["state"][key].items()
        saved["state"][key] = {name: moe._share().select(value, parameter) for name, value in state}
