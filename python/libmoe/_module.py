"""An MoE block for people who build their own model."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn
from typing_extensions import Self

from . import _data_parallel
from ._activation import Activation, resolve
from ._arguments import MOST_CHOICES, MOST_EXPERTS, check_count
from ._layer import LayerOptions, LayerRouting, SharedExpert, layer
from ._parallel import Group, as_parallel
from ._parallel_layer import parallel_layer
from ._plan import Keep
from ._routing import GroupScore, Score, balance_loss, update_bias, z_loss
from ._shards import EXPERT_PARAMETERS, Share


class MoEStatistics(NamedTuple):
    """The auxiliary losses of one call of an `MoE`, and what its router chose."""

    balance_loss: Tensor
    z_loss: Tensor
    counts: Tensor
    """[E]: each expert's slots, before any dropping."""
    logits: Tensor
    ids: Tensor


class MoE(nn.Module):
    """A router, `num_experts` experts of which each token takes `k`, and an optional shared one.

    The options are those of `libmoe.layer`, and:

    - `bias`, `router_bias`: whether the experts' and the router's linear maps have a bias.
    - `shared_intermediate`: the intermediate size of the shared expert, if there is to be one.
      `shared_gate` gives it a sigmoid gate.
    - `selection_bias`: whether to keep a bias on the choice of experts, which `update_bias` moves.
    - `capacity_factor`: each expert keeps at most this many times an even share of the slots.
    - `group`: a process group or an `ExpertParallel`. This rank then holds only its own experts,
      and a copy of everything else.
    - `average_gradients`: with a group, gives the gradients of the mean of its ranks' losses. The
      copies' are averaged during backward, and the experts' are divided by the number of ranks.
    """

    selection_bias: Tensor | None
    average_gradients = False
    _is_under_ddp = False

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        k: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        router_bias: bool = False,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        score: Score = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        selection_bias: bool = False,
        groups: int = 1,
        keep_groups: int = 1,
        group_score: GroupScore = "top2",
        weight_on_input: bool = False,
        capacity_factor: float | None = None,
        keep: Keep = "lowest_slot",
        group: Group | None = None,
        average_gradients: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden", hidden)
        check_count("intermediate", intermediate)
        check_count("num_experts", num_experts, MOST_EXPERTS)
        check_count("k", k, min(num_experts, MOST_CHOICES))
        if capacity_factor is not None and not 0 < capacity_factor < math.inf:
            raise ValueError(f"capacity_factor: expected a positive number, got {capacity_factor}")
        if shared_intermediate:
            check_count("shared_intermediate", shared_intermediate)
        elif shared_gate:
            raise ValueError("shared_gate: there is no shared expert")
        self.num_experts, self.k, self.activation = num_experts, k, resolve(activation)
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.groups, self.keep_groups, self.group_score = groups, keep_groups, group_score
        self.weight_on_input = weight_on_input
        self.capacity_factor, self.keep = capacity_factor, keep
        self.group = None if group is None else as_parallel(group)
        held = num_experts if self.group is None else len(self.group.own_experts(num_experts))
        self.average_gradients = average_gradients

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        gates, shared = 1 if self.activation.gating == "none" else 2, shared_intermediate
        self.router = parameter(num_experts, hidden)
        self.router_bias = parameter(num_experts) if router_bias else None
        self.gate_up = parameter(held, gates * intermediate, hidden)
        self.gate_up_bias = parameter(held, gates * intermediate) if bias else None
        self.down = parameter(held, hidden, intermediate)
        self.down_bias = parameter(held, hidden) if bias else None
        self.shared_gate_up = parameter(gates * shared, hidden) if shared else None
        self.shared_gate_up_bias = parameter(gates * shared) if shared and bias else None
        self.shared_down = parameter(hidden, shared) if shared else None
        self.shared_down_bias = parameter(hidden) if shared and bias else None
        self.shared_gate = parameter(1, hidden) if shared_gate else None
        sway = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("selection_bias", sway if selection_bias else None)
        self.reset_parameters()
        _data_parallel.watch(self)

    def reset_parameters(self) -> None:
        """Weights as in nn.Linear, uniform within 1/sqrt(fan-in); biases zero."""
        own = self._own_experts()
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            bound = 0.0 if name.endswith("bias") else tensor.shape[-1] ** -0.5
            if name in own:
                self._share().draw(tensor, bound)
            else:
                nn.init.uniform_(tensor, -bound, bound)

    def _own_experts(self) -> dict[str, Tensor]:
        """The parameters of which each rank holds a different part."""
        names = () if self.group is None else EXPERT_PARAMETERS
        return {
            name: tensor for name in names if (tensor := self._parameters.get(name)) is not None
        }

    def _share(self) -> Share:
        assert self.group is not None
        return Share(self.group.group, self.group.own_experts(self.num_experts), self.num_experts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _data_parallel.watch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(value, "device_mesh") and name in self._own_experts():
            _data_parallel.check_mesh(self, value.device_mesh)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._own_experts():
            destination[prefix + name] = self._share().export(destination[prefix + name])

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, parameter in self._own_experts().items():
            if (key := prefix + name) in state_dict:  # which is load_state_dict's own copy
                state_dict[key] = self._share().select(state_dict[key], parameter)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the selection bias in fp32, as its steps are below a 16-bit type's resolution."""
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self.selection_bias
        if before is not None and after is not None and after.dtype != before.dtype:
            self.selection_bias = before.to(after.device)
        return self

    def extra_repr(self) -> str:
        _, hidden, intermediate = self.down.shape
        return f"{hidden=}, {intermediate=}, num_experts={self.num_experts}, k={self.k}"

    @overload
    def forward(self, x: Tensor, statistics: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, statistics: Literal[True]) -> tuple[Tensor, MoEStatistics]: ...
    def forward(self, x: Tensor, statistics: bool = False) -> Tensor | tuple[Tensor, MoEStatistics]:
        """Maps x [..., H] to the same shape. `statistics` adds the losses and the experts' load."""
        y, routing = (
            self._layer(x, statistics)
            if self.group is None
            else parallel_layer(self, x, statistics)
        )
        if routing is None:
            return y
        logits, counts = routing.logits, routing.counts
        balance = balance_loss(logits, counts, self.k, self.score)
        return y, MoEStatistics(balance, z_loss(logits), counts, logits, routing.ids)

    def update_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Moves the selection bias towards even load. Sum `counts` over a step and its ranks."""
        if self.selection_bias is None:
            raise ValueError("this MoE was built without selection_bias")
        update_bias(self.selection_bias, counts, rate)

    def _shared(self) -> SharedExpert | None:
        if self.shared_gate_up is None or self.shared_down is None:
            return None
        biases = (self.shared_gate_up_bias, self.shared_down_bias)
        return SharedExpert(self.shared_gate_up, self.shared_down, *biases, self.shared_gate)

    def _capacity(self, x: Tensor) -> int | None:
        if self.capacity_factor is None:
            return None
        slots = math.prod(x.shape[:-1]) * self.k
        return max(1, math.ceil(self.capacity_factor * slots / self.num_experts))

    def _layer(self, x: Tensor, reports: bool) -> tuple[Tensor, LayerRouting | None]:
        operands = (x, self.router, self.gate_up, self.down, self.k)
        options: LayerOptions = {
            "router_bias": self.router_bias,
            "gate_up_bias": self.gate_up_bias,
            "down_bias": self.down_bias,
            "activation": self.activation,
            "shared": self._shared(),
            "score": self.score,
            "renormalize": self.renormalize,
            "scale": self.scale,
            "selection_bias": self.selection_bias,
            "groups": self.groups,
            "keep_groups": self.keep_groups,
            "group_score": self.group_score,
            "weight_on_input": self.weight_on_input,
            "capacity": self._capacity(x),
            "keep": self.keep,
        }
        if reports:
            return layer(*operands, return_routing=True, **options)
        return layer(*operands, **options), None
