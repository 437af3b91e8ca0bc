"""What the formats share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import check_count, check_tensor

Block = tuple[int, int]  # outputs, inputs

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def block_in(name: str, length: int, inputs: int) -> int:
    """The library takes multiples of 32, and a block that spans a whole line may as well be one."""
    check_count(name, length)
    if length % 32 and length < inputs:
        raise ValueError(f"{name}: expected a multiple of 32 inputs, or all {inputs}, got {length}")
    return (length + 31) // 32 * 32


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    py_sum: Tensor | None = None  # what the weight's gradient is added to
    scales: Tensor | None = None
    block_out: int | None = None
    block_in: int | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    format: str | None = None  # a name in backends/common/formats/list.h
    zero_points: Tensor | None = None
    tensor_scale: Tensor | None = None


class Quantised(ABC):
    """A frozen weight in one of the quantised formats."""

    @abstractmethod
    def _projection(self, name: str) -> Projection:
        """Checks what the library cannot, and calls this weight `name` if it is refused."""

    def _block(self) -> Block:
        """The values that share a scale. Only a format that checkpoints hold needs this."""
        raise NotImplementedError

    def _values(self) -> Tensor:
        """Of a single matrix, in fp32. Likewise."""
        raise NotImplementedError

    def _tensors(self) -> dict[str, Tensor]:
        """By their fields' names. The codes come first."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _field(self, name: str, field: str, *dtypes: torch.dtype) -> Tensor:
        """One of this weight's tensors, which must be frozen and have one of these types."""
        tensor: Tensor = getattr(self, field)
        check_tensor(f"{name}.{field}", tensor)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"{name}.{field}: expected {expected}, got {tensor.dtype}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name}: a quantised weight has no gradient; freeze it and its scales, "
                "and train a LoRA beside it"
            )
        return tensor
