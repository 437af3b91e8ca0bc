"""Checks of the arguments that Python must use before the library has seen them."""

from numbers import Integral

import torch
from torch import Tensor

MOST_EXPERTS = 65535
MOST_CHOICES = 1024


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value)}")


def check_storage(name: str, tensor: Tensor) -> None:
    """For a tensor that PyTorch reads on our behalf, as it does not check this itself."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.numel() == 0:
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in steps)
    if (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name}: its storage has been freed or shrunk, as FSDP does between uses")


def check_count(name: str, value: int, most: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name}: expected an int, got {value!r}")
    if value < 1:
        raise ValueError(f"{name}: expected 1 or more, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name}: expected at most {most}, got {value}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, choices))}, got {value!r}")
