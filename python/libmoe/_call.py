"""A call of the C API and its backward, on plain tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import _C, _cpu_pool, _device, _error_names
from ._schema import Schema

Args = TypeVar("Args", bound=tuple[Any, ...])
Results = dict[str, tuple[Sequence[int], torch.dtype]]
REFUSALS = (ValueError, TypeError, NotImplementedError)
_MANY_ELEMENTS = 1 << 27


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def _sibling(path: str, name: str) -> str:
    """A path with its last part replaced; {} in `name` stands for that part."""
    outer, dot, leaf = path.rpartition(".")
    return outer + dot + name.format(leaf)


class Call(Generic[Args]):
    """`kind` mirrors the C struct's inputs, and starts with the tensor that names the device.

    `results` describes the outputs by their C names. The other arguments list C names, in which
    "parameters" stands for every projection's weight, bias and adapter:

    differentiable: the inputs and outputs that have a gradient, which C calls d_NAME.
    keeps:          the outputs that backward reads; "saved" is the library's own buffer.
    forgets:        the inputs whose values backward does not read.
    casts:          the inputs that autocast converts, which also marks a call with GEMMs.
    per_token:      the inputs with one row a token, where there is a `saved`.
    """

    def __init__(
        self,
        function: str,
        kind: type[Args],
        results: Callable[[Args], Results],
        *,
        differentiable: Sequence[str] = (),
        keeps: Sequence[str] = (),
        forgets: Sequence[str] = (),
        casts: Sequence[str] = (),
        per_token: Sequence[str] = (),
    ) -> None:
        self.name = function.split("_")[1]
        self.entry = _C.entries[function]
        self.backward_entry = _C.entries[function.replace("forward", "backward")]
        self.schema = Schema(kind)
        self.results = results
        self.differentiable = differentiable
        self.keeps = keeps
        self.saves = "saved" in keeps

        # Positions among the leaves.
        paths = self.schema.paths
        self.trainable = self._positions(differentiable)
        self.forgets = self._positions(forgets)
        self.casts = self._positions(casts)
        self.per_token = self._positions(per_token)
        self.tensors = self.schema.tensors
        self.sum_of = {
            paths.index(_sibling(path, "weight")): i
            for i, path in enumerate(paths)
            if path.endswith(".py_sum")
        }
        self.adapter_of = {i: paths.index(_sibling(paths[i], "lora_a")) for i in self.sum_of}
        self.arguments = [_error_names.argument(self.name, path) for path in paths]
        self.gradient_names = [_sibling(path, "d_{}") for path in paths]

    def _positions(self, names: Sequence[str]) -> list[int]:
        def is_parameter(path: str) -> bool:
            return (
                path.endswith((".weight", ".bias", ".lora_a", ".lora_b")) and path != "routing.bias"
            )

        return [
            i
            for i, path in enumerate(self.schema.paths)
            if path in names or ("parameters" in names and is_parameter(path))
        ]

    def allocate(self, args: Args, device: _device.Device, given: str = "") -> dict[str, Tensor]:
        empty: Callable[..., Tensor] = torch.empty if device.is_gpu else _cpu_pool.empty
        outputs = {}
        for name, (shape, dtype) in self.results(args).items():
            if name == given:
                continue
            if math.prod(shape) > _MANY_ELEMENTS:  # perhaps only because an argument is wrong
                self._measure(args, device)
            outputs[name] = empty(*shape, dtype=dtype, device=device.device)
        return outputs

    def forward(self, args: Args, save: bool) -> list[Tensor]:
        device = _device.find(args[0].device, self.schema.paths[0])
        outputs = self.allocate(args, device)
        flags = device.gemm_flags(args[0].dtype) if self.casts else 0
        try:
            saved = device.run(self.entry, args, outputs, None, flags, save)
        except REFUSALS as error:
            _error_names.rename(self.name, error)
            raise
        return [*outputs.values()] if saved is None else [*outputs.values(), saved]

    def backward(
        self,
        leaves: Sequence[Any],
        kept: Sequence[Tensor],
        d_outputs: Sequence[Tensor | None],
        wanted: Sequence[int],
        sums: Mapping[int, Tensor],
        d_z: Tensor | None = None,
    ) -> list[Tensor]:
        """The gradients of the leaves at the positions `wanted`, each laid out as its leaf is.

        Those of the weights at the positions in `sums` are added to the tensors there. `d_z` is
        written, or read if there are no `d_outputs`.
        """
        args = self.schema.unflatten(iter(leaves))
        device = _device.find(args[0].device, self.schema.paths[0])
        outputs = dict(zip(self.keeps, kept, strict=True))
        if self.saves:
            outputs["saved"] = device.realign(outputs["saved"])
        empty_like = torch.empty_like if device.is_gpu else _cpu_pool.empty_like
        grads = {self.gradient_names[i]: empty_like(leaves[i]) for i in wanted}
        fields: dict[str, object] = dict(grads) if d_z is None else {**grads, "d_z": d_z}
        for name, grad in zip(self.results(args), d_outputs, strict=False):
            if grad is not None and name in self.differentiable:
                # A GEMM's fp32 result takes its gradient in the operands' type.
                dtype = args[0].dtype if name == "out" else grad.dtype
                fields[f"d_{name}"] = grad.to(dtype).resolve_neg().contiguous()
        for i, total in sums.items():
            path = self.gradient_names[i]
            fields[path], fields[_sibling(path, "accumulate")] = total, True
            if (d_bias := grads.get(_sibling(path, "d_bias"))) is not None:
                d_bias.zero_()  # C has one switch for the two
        flags = device.gemm_flags(args[0].dtype) if self.casts else 0
        try:
            device.run(self.backward_entry, args, outputs, fields, flags)
        except REFUSALS as error:
            _error_names.rename(self.name, error)
            raise
        return [*grads.values()]

    def saved_bytes(self, leaves: Sequence[Any]) -> int:
        """`saved` is a + b*T on every device, so two answers give it for a symbolic T."""
        one, two = self._saved_for(leaves, 1), self._saved_for(leaves, 2)
        tokens: int = leaves[0].shape[0]
        return one + (two - one) * (tokens - 1)

    def _saved_for(self, leaves: Sequence[Any], tokens: int) -> int:
        shapes = list(leaves)
        for i in self.tensors:
            if leaves[i] is not None:
                shape = leaves[i].shape
                shape = (tokens, *shape[1:]) if i in self.per_token else shape
                shapes[i] = _Shape(tuple(map(int, shape)), leaves[i].dtype)
        args = self.schema.unflatten(iter(shapes))
        args = args._replace(capacity=None)  # it may follow T, and changes nothing that is saved
        return self._measure(args, _device.find(torch.device("cpu"), "device"))[1]

    def _measure(self, args: Args, device: _device.Device) -> tuple[int, int]:
        """Checks a call by its shapes and types alone, and gives its workspace and saved bytes."""
        outputs = {
            name: _Shape(tuple(map(int, shape)), dtype)
            for name, (shape, dtype) in self.results(args).items()
        }
        try:
            return _C.measure(self.entry, device.handle, args, outputs, None)
        except REFUSALS as error:
            _error_names.rename(self.name, error)
            raise
