"""The experts' backward in up to three calls, so that its largest tensors never exist together.

1. d_z, and every gradient that needs d_y. Then z is freed, unless the graph is retained.
2. d_x, whose rows fill the workspace.
3. Gate-up's gradients, which are allocated only once that workspace has been freed. Those of
   adapters, and those that are added to sums, need no room to speak of, and join the second call.

The kernels are those of a single call, and so are the bits.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import _device
from ._call import Args, Results
from ._operator import Operator
from ._torch_private import needs_dispatcher, release_saved_tensors

# By type of device, the bytes of `saved` from which the memory is worth two more calls' time on the
# host. The CPU has none, as its pool would keep whatever was freed.
STAGED_FROM = {"cuda": 32 << 20}


def _is_large(saved: Tensor) -> bool:
    """A symbolic size is, so that one compiled graph serves every token count."""
    least, size = STAGED_FROM.get(saved.device.type), saved.shape[0]
    return least is not None and (type(size) is not int or size >= least)


class StagedOperator(Operator[Args]):
    """`defers_d_x` says whether a call from d_z gives x's gradient at no further cost."""

    def __init__(
        self,
        function: str,
        kind: type[Args],
        results: Callable[[Args], Results],
        top_k: Callable[[Args], int],
        defers_d_x: Callable[[Args], bool],
        **roles: Sequence[str],
    ) -> None:
        super().__init__(function, kind, results, **roles)
        self.top_k, self.defers_d_x = top_k, defers_d_x
        first = ("experts.gate_up.", "experts.up.")
        self.of_gate_up = {i for i in self.trainable if self.schema.paths[i].startswith(first)}
        self.to_d_z_op = self._define(
            f"{self.name}_to_d_z_backward",
            "Tensor saved, Tensor?[] d_outputs, int[] wanted",
            lambda *leaves: self._to_d_z(leaves[:-3], *leaves[-3:], {}),  # type: ignore[call-arg]
            self._to_d_z_fake,
        )
        self.from_d_z_op = self._define(
            f"{self.name}_from_d_z_backward",
            "Tensor plan, Tensor d_z, int[] wanted",
            lambda *leaves: self._from_d_z(leaves[:-3], *leaves[-3:], {}),  # type: ignore[call-arg]
            self._backward_fake,
        )

    def _carried(self, leaves: Sequence[Any], saved: Tensor) -> tuple[Tensor, int]:
        """An empty d_z, and how many of the bytes of `saved` come before z."""
        args: Any = self.schema.unflatten(iter(leaves))
        x, mlp = args.x, args.experts
        width = mlp.gate_up.weight.shape[1] * (1 if mlp.up is None else 2)
        d_z = x.new_empty(x.shape[0] * self.top_k(args), width)
        return d_z, saved.shape[0] - d_z.numel() * x.element_size()

    def _to_d_z(
        self,
        leaves: Sequence[Any],
        saved: Tensor,
        d_outputs: Sequence[Tensor | None],
        wanted: Sequence[int],
        sums: Mapping[int, Tensor],
    ) -> list[Tensor]:
        """The gradients, then a copy of what is saved beside z, and d_z."""
        d_z, size = self._carried(leaves, saved)
        grads = self.backward(leaves, [saved], d_outputs, wanted, sums, d_z)
        plan = _device.find(saved.device, "saved").allocate(size).copy_(saved[:size])
        return [*grads, plan, d_z]

    def _to_d_z_fake(self, *leaves: Any) -> list[Tensor]:
        d_z, size = self._carried(leaves[:-3], saved := leaves[-3])
        return [*self._backward_fake(*leaves), saved.new_empty(size), d_z]

    def _from_d_z(
        self,
        leaves: Sequence[Any],
        plan: Tensor,
        d_z: Tensor,
        wanted: Sequence[int],
        sums: Mapping[int, Tensor],
    ) -> list[Tensor]:
        return self.backward(leaves, [plan], (), wanted, sums, d_z)

    def _stages(
        self, leaves: Sequence[Any], wanted: Sequence[int], sums: Mapping[int, Tensor]
    ) -> dict[int, int]:
        """By each leaf's position, the call that gives its gradient, counted from 0."""
        last = 2 if self.of_gate_up.intersection(wanted, self.sum_of) else 1
        stages = {i: last if i in self.of_gate_up else 0 for i in (*wanted, *sums)}
        if 0 in stages and self.defers_d_x(self.schema.unflatten(iter(leaves))):
            stages[0] = 1
        return stages

    def gradients(
        self,
        ctx: Any,
        leaves: Sequence[Any],
        kept: list[Tensor],
        d_outputs: Sequence[Tensor | None],
        wanted: Sequence[int],
        sums: Mapping[int, Tensor],
    ) -> dict[int, Tensor]:
        stages = self._stages(leaves, wanted, sums) if _is_large(kept[0]) else {}
        if not any(stages.values()):
            return super().gradients(ctx, leaves, kept, d_outputs, wanted, sums)
        is_seen = not sums and needs_dispatcher(d_outputs[0])

        def run(stage: int, op: Any, method: Any, *operands: Any) -> list[Tensor]:
            own = [i for i in wanted if stages[i] == stage]
            if is_seen:
                results = op(*self.schema.to_arguments(leaves), *operands, own)
            else:
                totals = {i: total for i, total in sums.items() if stages[i] == stage}
                results = method(leaves, *operands, own, totals)
            found.update(zip(own, results, strict=False))
            return [*results[len(own) :]]

        found: dict[int, Tensor] = {}
        carried = run(0, self.to_d_z_op, self._to_d_z, kept.pop(), d_outputs)
        release_saved_tensors(ctx)
        for stage in sorted({*stages.values()} - {0}):
            run(stage, self.from_d_z_op, self._from_d_z, *carried)
        return found
