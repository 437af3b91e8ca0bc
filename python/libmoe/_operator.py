"""Turns a call of the C API into a differentiable PyTorch operator.

An eager call goes straight to the extension, as PyTorch's dispatcher would cost more than a small
kernel does. Whenever something needs to see the call (compilation, a dispatch mode, autocast) it
goes through `torch.ops.libmoe` instead, whose kernels are the same methods.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _C, _device
from ._pages import prefer_huge_pages
from ._schema import Schema

Args = TypeVar("Args", bound=tuple[Any, ...])
Results = dict[str, tuple[Sequence[int], torch.dtype]]

library = torch.library.Library("libmoe", "DEF")

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_autocast = torch._C._is_any_autocast_enabled
_is_jit_tracing = torch._C._is_tracing


def _is_watched() -> bool:
    return _is_compiling() or _dispatch_modes() > 0 or _is_autocast() or _is_jit_tracing()


def _gradient_name(path: str) -> str:
    outer, dot, leaf = path.rpartition(".")
    return f"{outer}{dot}d_{leaf}"


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Operator(Generic[Args]):
    """`kind` mirrors the C struct's inputs, and starts with the tensor that names the device.

    `results` describes the outputs by their C names. The other arguments list C names, in which
    "*.weight" stands for every projection's weight and bias:

    differentiable: the inputs and outputs that have a gradient, which C calls d_NAME.
    keeps:          the outputs that backward reads; "saved" is the library's own buffer.
    forgets:        the inputs whose values backward does not read.
    casts:          the inputs that autocast converts, which also marks a call with GEMMs.
    per_token:      the inputs with one row a token, where there is a `saved`.
    """

    def __init__(
        self,
        call: str,
        kind: type[Args],
        results: Callable[[Args], Results],
        *,
        differentiable: Sequence[str] = (),
        keeps: Sequence[str] = (),
        forgets: Sequence[str] = (),
        casts: Sequence[str] = (),
        per_token: Sequence[str] = (),
    ) -> None:
        self.name = call.split("_")[1]
        self.entry = _C.entries[call]
        self.schema = Schema(kind)
        self.results = results
        self.differentiable = differentiable
        self.keeps = keeps
        self.saves = "saved" in keeps
        self.learners = self._positions(differentiable)
        self.forgets = self._positions(forgets)
        self.casts = self._positions(casts)
        self.per_token = self._positions(per_token)
        self.tensors = [i for i, kind in enumerate(self.schema.types) if kind == "Tensor"]
        self.gradient_names = [_gradient_name(path) for path in self.schema.paths]
        self.op = self._define(self.name, "bool save", self._forward_kernel, self._forward_fake)
        library.impl(self.name, self._autograd_kernel, "Autograd")
        for key in ("AutocastCPU", "AutocastCUDA") if casts else ():
            library.impl(self.name, self._autocast_kernel, key)
        if differentiable:
            self.backward_entry = _C.entries[call.replace("forward", "backward")]
            extras = "Tensor[] kept, Tensor?[] d_outputs, int[] wanted"
            self.backward_op = self._define(
                f"{self.name}_backward", extras, self._backward_kernel, self._backward_fake
            )

    def _positions(self, names: Sequence[str]) -> list[int]:
        def is_parameter(path: str) -> bool:
            return path.endswith((".weight", ".bias")) and path != "routing.bias"

        return [
            i
            for i, path in enumerate(self.schema.paths)
            if path in names or ("*.weight" in names and is_parameter(path))
        ]

    def _define(self, name: str, extras: str, kernel: Any, fake: Any) -> Any:
        schema = f"{name}({self.schema.declaration()}, {extras}) -> Tensor[]"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"libmoe::{name}", fake, lib=library)
        return getattr(torch.ops.libmoe, name).default

    def __call__(self, args: Args) -> Sequence[Tensor]:
        if _is_watched() or type(args[0]) not in (Tensor, torch.nn.Parameter):
            leaves = self.schema.flatten(args)
            self._refuse_distributed(leaves)
            outputs: Sequence[Tensor] = self.op(*leaves, False)
            return outputs
        if torch.is_grad_enabled() and self._may_learn(args):
            leaves = self.schema.flatten(args)
            if self._learns(leaves):
                return self._record(args, leaves, False, False)
        return self.forward(args, False)

    def _may_learn(self, args: Args) -> bool:
        """Spares routing and the other calls of one input the cost of flattening."""
        return bool(self.learners) and (self.learners != [0] or args[0].requires_grad)

    def _learns(self, leaves: Sequence[Any]) -> bool:
        return any(getattr(leaves[i], "requires_grad", False) for i in self.learners)

    def _refuse_distributed(self, leaves: Sequence[Any]) -> None:
        for i in self.tensors:
            if hasattr(leaves[i], "device_mesh"):
                raise TypeError(f"{self.schema.paths[i]}: got a DTensor; pass its to_local()")

    def _record(
        self, args: Args, leaves: Sequence[Any], dispatched: bool, save: bool
    ) -> Sequence[Tensor]:
        learners = [leaves[i] for i in self.learners]
        outputs: Sequence[Tensor] = _Recorded.apply((self, args, leaves, dispatched), *learners)
        return outputs[:-1] if self.saves and not save else outputs

    def _allocate(self, args: Args) -> dict[str, Tensor]:
        new, outputs = args[0].new_empty, {}
        for name, (shape, dtype) in self.results(args).items():
            outputs[name] = new(shape, dtype=dtype)
        return outputs

    def forward(self, args: Args, save: bool) -> list[Tensor]:
        device = _device.find(args[0].device, self.schema.paths[0])
        outputs = self._allocate(args)
        if not device.is_gpu:
            prefer_huge_pages(*outputs.values())
        flags = device.gemm_flags(args[0].dtype) if self.casts else 0
        saved = device.run(self.entry, args, outputs, None, flags, save)
        return [*outputs.values()] if saved is None else [*outputs.values(), saved]

    def backward(
        self,
        leaves: Sequence[Any],
        kept: Sequence[Tensor],
        d_outputs: Sequence[Tensor | None],
        wanted: Sequence[int],
    ) -> list[Tensor]:
        """The gradients of the leaves at the positions `wanted`, each laid out as its leaf is."""
        args = self.schema.unflatten(iter(leaves))
        device = _device.find(args[0].device, self.schema.paths[0])
        outputs = dict(zip(self.keeps, kept, strict=True))
        if self.saves:
            outputs["saved"] = device.realign(outputs["saved"])
        grads = {self.gradient_names[i]: torch.empty_like(leaves[i]) for i in wanted}
        if not device.is_gpu:
            prefer_huge_pages(*grads.values())
        given = {
            f"d_{name}": grad.resolve_neg().contiguous()
            for name, grad in zip(self.results(args), d_outputs, strict=False)
            if grad is not None and name in self.differentiable
        }
        if "d_out" in given:  # a GEMM's fp32 result takes its gradient in the operands' type
            given["d_out"] = given["d_out"].to(args[0].dtype)
        flags = device.gemm_flags(args[0].dtype) if self.casts else 0
        device.run(self.backward_entry, args, outputs, {**grads, **given}, flags)
        return [*grads.values()]

    def _forward_kernel(self, *leaves: Any) -> list[Tensor]:
        return self.forward(self.schema.unflatten(iter(leaves)), leaves[-1])

    def _backward_kernel(self, *leaves: Any) -> list[Tensor]:
        return self.backward(leaves[:-3], *leaves[-3:])

    def _backward_fake(self, *leaves: Any) -> list[Tensor]:
        return [torch.empty_like(leaves[i]) for i in leaves[-1]]

    def _forward_fake(self, *leaves: Any) -> list[Tensor]:
        lead = leaves[0]
        # PyTorch also comes here if a single operand is a meta tensor.
        for i in self.tensors:
            if leaves[i] is not None and leaves[i].device != lead.device:
                raise ValueError(
                    f"{self.schema.paths[i]}: expected a tensor on {lead.device}, "
                    f"got one on {leaves[i].device}"
                )
        outputs = [*self._allocate(self.schema.unflatten(iter(leaves))).values()]
        if self.saves and leaves[-1]:
            one, two = self._saved_bytes(leaves, 1), self._saved_bytes(leaves, 2)
            size = one + (two - one) * (lead.shape[0] - 1)
            outputs.append(lead.new_empty(size, dtype=torch.uint8))
        return outputs

    def _saved_bytes(self, leaves: Sequence[Any], tokens: int) -> int:
        """`saved` is a + b*T on every device, so two answers give it for a symbolic T."""
        shapes = list(leaves)
        for i in self.tensors:
            if leaves[i] is not None:
                shape = leaves[i].shape
                shape = (tokens, *shape[1:]) if i in self.per_token else shape
                shapes[i] = _Shape(tuple(map(int, shape)), leaves[i].dtype)
        args = self.schema.unflatten(iter(shapes))
        if args.capacity is not None:  # it may follow T, and does not change what is saved
            args = args._replace(capacity=args.capacity._replace(rows=1))
        outputs = {
            name: _Shape(tuple(map(int, shape)), dtype)
            for name, (shape, dtype) in self.results(args).items()
        }
        host = _device.find(torch.device("cpu"), "device")
        return _C.measure(self.entry, host.handle, args, outputs, None)[1]

    def _autograd_kernel(self, *leaves: Any) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and self._learns(leaves):
            args = self.schema.unflatten(iter(leaves))
            return list(self._record(args, leaves[:-1], True, leaves[-1]))
        return self.below_autograd(*leaves)

    def below_autograd(self, *leaves: Any) -> Sequence[Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            outputs: Sequence[Tensor] = self.op(*leaves)
        return outputs

    def _autocast_kernel(self, *leaves: Any) -> Sequence[Tensor]:
        kind = leaves[0].device.type
        dtype = torch.get_autocast_dtype(kind)
        cast = list(leaves)
        for i in self.casts if torch.is_autocast_enabled(kind) else ():
            if cast[i] is not None and cast[i].dtype != torch.float64:
                cast[i] = cast[i].to(dtype)
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
        with torch._C._ExcludeDispatchKeyGuard(keys.add(torch._C.DispatchKey.AutocastCUDA)):
            outputs: Sequence[Tensor] = self.op(*cast)
        return outputs


class _Recorded(torch.autograd.Function):
    """Keeps tensors through `save_for_backward`, where checkpointing and offloading see them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *learners: Tensor | None) -> tuple[Tensor, ...]:
        op, args, leaves, dispatched = call
        outputs = op.below_autograd(*leaves, op.saves) if dispatched else op.forward(args, op.saves)
        named = dict(zip([*op.results(args), "saved"], outputs, strict=False))
        ctx.mark_non_differentiable(*[t for n, t in named.items() if n not in op.differentiable])
        ctx.set_materialize_grads(False)

        ctx.op, ctx.dispatched, ctx.leaves = op, dispatched, list(leaves)
        for i in op.forgets:
            shape_alone = i in op.learners
            ctx.leaves[i] = leaves[i].new_empty(()).expand(leaves[i].shape) if shape_alone else None
        ctx.save_for_backward(*[ctx.leaves[i] for i in op.tensors], *[named[n] for n in op.keeps])
        for i in op.tensors:
            ctx.leaves[i] = None
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        op, leaves, saved = ctx.op, list(ctx.leaves), ctx.saved_tensors
        for i, tensor in zip(op.tensors, saved, strict=False):
            leaves[i] = tensor
        kept = list(saved[len(op.tensors) :])
        given = list(d_outputs)
        if given[0] is None:  # only a later output was used
            shape, dtype = next(iter(op.results(op.schema.unflatten(iter(leaves))).values()))
            given[0] = leaves[0].new_zeros(shape, dtype=dtype)
        wanted = [i for i, need in zip(op.learners, ctx.needs_input_grad[1:], strict=True) if need]
        if ctx.dispatched or _is_watched() or type(given[0]) is not Tensor:
            grads = op.backward_op(*leaves, kept, given, wanted)
        else:
            grads = op.backward(leaves, kept, given, wanted)
        found = dict(zip(wanted, grads, strict=True))
        return None, *[found.get(i) for i in op.learners]
