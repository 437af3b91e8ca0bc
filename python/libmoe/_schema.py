"""Nested named tuples as the flat argument lists that PyTorch's operators and autograd take."""

import typing
from collections.abc import Iterator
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
        self.absent = [None] * len(self.paths)

    def declaration(self) -> str:
        names = (path.replace(".", "_") for path in self.paths)
        return ", ".join(f"{kind}? {name}" for kind, name in zip(self.types, names, strict=True))

    def flatten(self, args: Any) -> list[Any]:
        leaves = []
        for i, inner in enumerate(self.inner):
            if inner is None:
                leaves.append(args[i])
            else:
                leaves.extend(inner.absent if args[i] is None else inner.flatten(args[i]))
        return leaves

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        fields = [
            next(leaves) if inner is None else inner.unflatten(leaves) for inner in self.inner
        ]
        for field in fields:
            if field is not None:
                return self.kind._make(fields)
        return None
