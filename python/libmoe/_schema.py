"""Nested named tuples as the flat argument lists that PyTorch's operators and autograd take."""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_SCHEMA_TYPES: dict[type, str] = {
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}


class Schema:
    """The leaves of one tuple type, in order. An absent inner tuple has None for each leaf."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.inner: list[Schema | None] = []
        self.paths: list[str] = []
        self.types: list[str] = []
        for name, hint in typing.get_type_hints(kind).items():
            leaf = (typing.get_args(hint) or (hint,))[0]
            if leaf in _SCHEMA_TYPES:
                self.inner.append(None)
                self.paths.append(name)
                self.types.append(_SCHEMA_TYPES[leaf])
            else:
                inner = Schema(leaf)
                self.inner.append(inner)
                self.paths += [f"{name}.{path}" for path in inner.paths]
                self.types += inner.types
        self.nested = [(i, inner) for i, inner in enumerate(self.inner) if inner][::-1]
        self.absent = [None] * len(self.paths)
        self.tensors = [i for i, kind in enumerate(self.types) if kind == "Tensor"]
        self.options = [i for i, kind in enumerate(self.types) if kind != "Tensor"]

    def declaration(self) -> str:
        """An operator may have only 64 arguments, so the tensors go in one list."""
        options = [f"{self.types[i]}? {self.paths[i].replace('.', '_')}" for i in self.options]
        return ", ".join(["Tensor?[] tensors", *options])

    def to_arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return [[leaves[i] for i in self.tensors], *[leaves[i] for i in self.options]]

    def from_arguments(self, arguments: Sequence[Any]) -> list[Any]:
        """The leaves, and then whatever arguments follow the declared ones."""
        leaves = [*self.absent, *arguments[1 + len(self.options) :]]
        for i, tensor in zip(self.tensors, arguments[0], strict=True):
            leaves[i] = tensor
        for i, option in zip(self.options, arguments[1:], strict=False):
            leaves[i] = option
        return leaves

    def flatten(self, args: Any) -> list[Any]:
        leaves = [*args]
        for i, inner in self.nested:  # from the last, so that the others stay in place
            leaves[i : i + 1] = inner.absent if args[i] is None else inner.flatten(args[i])
        return leaves

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        fields = [
            next(leaves) if inner is None else inner.unflatten(leaves) for inner in self.inner
        ]
        for field in fields:
            if field is not None:
                return self.kind._make(fields)
        return None
