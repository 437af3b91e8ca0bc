"""Turns a call of the C API into a differentiable PyTorch operator.

An eager call goes straight to the extension, as PyTorch's dispatcher would cost more than a small
kernel does. Whenever something needs to see the call (compilation, a dispatch mode, autocast) it
goes through `torch.ops.libmoe` instead, whose kernels are the same methods.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _accumulation, _torch_private
from ._arguments import check_storage
from ._call import Args, Call, Results
from ._torch_private import has_tangent, needs_dispatcher

_library = torch.library.Library("libmoe", "DEF")


def refuse_second_derivatives() -> None:
    """For a backward pass. `once_differentiable` would let most of them come out as zero."""
    if torch.is_grad_enabled():
        raise NotImplementedError("create_graph: libmoe's operations have no second derivatives")


class Operator(Call[Args]):
    def __init__(
        self,
        function: str,
        kind: type[Args],
        results: Callable[[Args], Results],
        **roles: Sequence[str],
    ) -> None:
        super().__init__(function, kind, results, **roles)
        self.op = self._define(self.name, "bool save", self._forward_kernel, self._forward_fake)
        _library.impl(self.name, self._on_leaves(self._autograd_kernel), "Autograd")
        for key in ("AutocastCPU", "AutocastCUDA") if self.casts else ():
            _library.impl(self.name, self._on_leaves(self._autocast_kernel), key)
        if self.trainable:
            extras = "Tensor[] kept, Tensor?[] d_outputs, int[] wanted"
            self.backward_op = self._define(
                f"{self.name}_backward", extras, self._backward_kernel, self._backward_fake
            )

    def _on_leaves(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: kernel(*self.schema.from_arguments(arguments))

    def _define(self, name: str, extras: str, kernel: Any, fake: Any) -> Any:
        schema = f"{name}({self.schema.declaration()}, {extras}) -> Tensor[]"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, self._on_leaves(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"libmoe::{name}", self._on_leaves(fake), lib=_library)
        return getattr(torch.ops.libmoe, name).default

    def __call__(self, args: Args) -> Sequence[Tensor]:
        if needs_dispatcher(args[0]):
            leaves = self.schema.flatten(args)
            for i in self.tensors:
                if hasattr(leaves[i], "device_mesh"):
                    raise TypeError(f"{self.arguments[i]}: got a DTensor; pass its to_local()")
                if has_tangent(leaves[i]):
                    raise NotImplementedError(f"{self.arguments[i]}: there is no forward-mode AD")
            return self._dispatch(leaves, False)
        # Calls with one such input are spared the cost of flattening.
        if (len(self.trainable) > 1 or args[0].requires_grad) and torch.is_grad_enabled():
            leaves = self.schema.flatten(args)
            if self.wants_gradient(leaves):
                return self._record(args, leaves, dispatched=False, save=False)
        return self.forward(args, False)

    def _dispatch(self, leaves: Sequence[Any], save: bool) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = self.op(*self.schema.to_arguments(leaves), save)
        return outputs

    def wants_gradient(self, leaves: Sequence[Any]) -> bool:
        for i in self.trainable:  # any() of a generator takes twice as long
            if leaves[i] is not None and getattr(leaves[i], "requires_grad", False):
                return True
        return False

    def _record(
        self, args: Args, leaves: Sequence[Any], dispatched: bool, save: bool
    ) -> Sequence[Tensor]:
        trainable = [leaves[i] for i in self.trainable]
        outputs: Sequence[Tensor] = _record((self, args, leaves, dispatched), *trainable)
        return outputs[:-1] if self.saves and not save else outputs

    def gradients(
        self,
        ctx: Any,
        leaves: Sequence[Any],
        kept: list[Tensor],
        d_outputs: Sequence[Tensor | None],
        wanted: Sequence[int],
        sums: Mapping[int, Tensor],
    ) -> dict[int, Tensor]:
        """`backward`, for the autograd node `ctx`. The caller has no further use for `kept`."""
        if not sums and needs_dispatcher(d_outputs[0]):
            grads = self.backward_op(*self.schema.to_arguments(leaves), kept, d_outputs, wanted)
        else:
            grads = self.backward(leaves, kept, d_outputs, wanted, sums)
        return dict(zip(wanted, grads, strict=True))

    def _forward_kernel(self, *leaves: Any) -> list[Tensor]:
        return self.forward(self.schema.unflatten(iter(leaves)), leaves[-1])

    def _backward_kernel(self, *leaves: Any) -> list[Tensor]:
        kept, d_outputs, wanted = leaves[-3:]
        return self.backward(leaves[:-3], kept, d_outputs, wanted, {})

    def _forward_fake(self, *leaves: Any) -> list[Tensor]:
        device = leaves[0].device
        # PyTorch also comes here if a single operand is a meta tensor.
        for i in self.tensors:
            if leaves[i] is not None and leaves[i].device != device:
                raise ValueError(
                    f"{self.arguments[i]}: expected a tensor on {device}, "
                    f"got one on {leaves[i].device}"
                )
        if any(leaves[i] is not None for i in self.sum_of.values()):
            raise NotImplementedError("accumulate_into: cannot be traced or compiled")
        results = self.results(self.schema.unflatten(iter(leaves))).values()
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in results]
        if self.saves and leaves[-1]:
            outputs.append(torch.empty(self.saved_bytes(leaves), dtype=torch.uint8, device=device))
        return outputs

    def _backward_fake(self, *leaves: Any) -> list[Tensor]:
        return [torch.empty_like(leaves[i]) for i in leaves[-1]]

    def _autograd_kernel(self, *leaves: Any) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and self.wants_gradient(leaves):
            args = self.schema.unflatten(iter(leaves))
            return list(self._record(args, leaves[:-1], dispatched=True, save=leaves[-1]))
        return self.below_autograd(*leaves)

    def below_autograd(self, *leaves: Any) -> Sequence[Tensor]:
        return _torch_private.below_autograd(self.op, *self.schema.to_arguments(leaves), leaves[-1])

    def _autocast_kernel(self, *leaves: Any) -> Sequence[Tensor]:
        """PyTorch's own rule would also round the routing weights and the selection bias."""
        dtype = torch.get_autocast_dtype(leaves[0].device.type)
        cast = list(leaves)
        for i in self.casts:
            if cast[i] is not None and cast[i].element_size() in (2, 4):  # not fp64, and not codes
                if cast[i].dtype != dtype:
                    check_storage(self.arguments[i], cast[i])
                cast[i] = cast[i].to(dtype)
        with _torch_private.without_autocast(leaves[0].device.type):
            return self._dispatch(cast, cast[-1])


def _sums_wanted(ctx: Any, inputs: Sequence[int], needed: Sequence[int]) -> dict[int, Tensor]:
    """Autograd drops the gradients that a partial backward pass did not ask for, but a sum that
    has been added to stays so."""
    return {
        i: total
        for i, total in ctx.sums.items()
        if i in needed and _torch_private.will_execute(ctx.next_functions[inputs.index(i)][0])
    }


def _sums_in_grads(
    ctx: Any, leaves: Sequence[Any], inputs: Sequence[int], needed: Sequence[int]
) -> dict[int, Tensor]:
    """Not beside an adapter, as C would then add to the adapter's gradients too."""
    return _accumulation.fused_sums(
        {
            i: (ctx.next_functions[inputs.index(i)][0], leaves[i])
            for i, adapter in ctx.op.adapter_of.items()
            if i in needed and i not in ctx.sums and leaves[adapter] is None
        }
    )


class LibmoeFunction(torch.autograd.Function):
    """Keeps tensors through `save_for_backward`, where checkpointing and offloading see them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *trainable: Tensor | None) -> tuple[Tensor, ...]:
        op, args, leaves, dispatched = call
        outputs = op.below_autograd(*leaves, op.saves) if dispatched else op.forward(args, op.saves)
        named = dict(zip([*op.results(args), "saved"], outputs, strict=False))
        ctx.mark_non_differentiable(*[t for n, t in named.items() if n not in op.differentiable])
        ctx.set_materialize_grads(False)

        ctx.op, ctx.leaves, ctx.sums = op, list(leaves), {}
        for weight, i in op.sum_of.items():
            if leaves[i] is not None:  # not saved: backward must write this very memory
                ctx.sums[weight], ctx.leaves[i] = leaves[i], None
        for i in op.forgets:
            shape_alone = i in op.trainable
            ctx.leaves[i] = leaves[i].new_empty(()).expand(leaves[i].shape) if shape_alone else None
        ctx.save_for_backward(*[ctx.leaves[i] for i in op.tensors], *[named[n] for n in op.keeps])
        for i in op.tensors:
            ctx.leaves[i] = None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        op, leaves, kept = ctx.op, list(ctx.leaves), list(ctx.saved_tensors)
        for i, tensor in zip(op.tensors, kept, strict=False):
            leaves[i] = tensor
        del kept[: len(op.tensors)]
        d_first = d_outputs[0]
        if d_first is None:  # only a later output was used
            shape, dtype = next(iter(op.results(op.schema.unflatten(iter(leaves))).values()))
            d_first = leaves[0].new_zeros(shape, dtype=dtype)
        given = [d_first, *d_outputs[1:]]
        needed = [i for i, need in zip(op.trainable, ctx.needs_input_grad[1:], strict=True) if need]
        inputs = [i for i in op.trainable if leaves[i] is not None]
        sums = _sums_wanted(ctx, inputs, needed)
        if _accumulation.is_fused and not needs_dispatcher(d_first):
            sums |= _sums_in_grads(ctx, leaves, inputs, needed)
        wanted = [i for i in needed if i not in ctx.sums and i not in sums]
        found = op.gradients(ctx, leaves, kept, given, wanted, sums) if wanted or sums else {}
        return None, *[found.get(i) for i in op.trainable]


_record: Callable[..., Any] = LibmoeFunction.apply
