"""Integer weights in checkpoints: what they share, and compressed-tensors' two forms."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from ..._formats import Int4, Int8
from ..._formats.quantised import FLOATS
from ..._formats.scaled import nibbles
from .stored import (
    MX_BLOCK,
    Config,
    Spans,
    StoredQuantised,
    Tensors,
    declared,
    describe,
    method_of,
    needed,
    refuse,
)


def check_bits(name: str, bits: float) -> int:
    if bits not in (4, 8):
        raise NotImplementedError(f"{name}: libmoe takes integers of 4 or 8 bits, got {bits:g}")
    return int(bits)


def group_of(key: str, scales: Tensor, groups: int, inputs: int, config: Config) -> int:
    """The config must have it: the last group may be partial, so the scales alone cannot tell."""
    if scales.dtype not in FLOATS:
        raise refuse(key, f"expected fp32 or 16-bit scales, got {describe(scales)}")
    given = [size for size in declared(config, "group_size") if type(size) is int]
    sizes = {min(size, inputs) if size > 0 else inputs for size in given}
    if not given or {"channel", "tensor"} & {*declared(config, "strategy")}:
        sizes.add(inputs)
    fitting = [size for size in sizes if -(-inputs // size) == groups]
    if not fitting:
        why = f"its {describe(scales)} do not fit {inputs} inputs in groups of {sorted(sizes)}"
        raise refuse(key, why)
    return min(fitting, key=lambda size: -inputs % size)


def ordered(key: str, tensors: Tensors, inputs: int, group: int) -> tuple[str, ...]:
    """The key of the list of each input's group, if there is one. It must say nothing new."""
    if key not in tensors:
        return ()
    if tensors[key].shape != (inputs,):
        raise refuse(key, f"expected shape [{inputs}], got {describe(tensors[key])}")
    if (tensors[key] != torch.arange(inputs, device="cpu") // group).any():
        raise NotImplementedError(
            f"{key}: libmoe cannot take reordered groups (desc_act, actorder)"
        )
    return (key,)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The numbers in int32 words, as uint8, from the lowest bits up along the last dimension."""
    parts = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return nibbles(parts) if bits == 4 else parts


@dataclass(frozen=True, eq=False)
class IntegerGroups(StoredQuantised):
    zeros: Tensor | None
    bits: int
    size: tuple[int, int]
    """Outputs and inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], *self.size)

    def for_kernels(self, is_flipped: bool) -> StoredQuantised | None:
        is_whole = self.block[1] % MX_BLOCK == 0 or self.block[1] == self.size[1]
        return self if is_whole and not is_flipped and self.size[1] % 16 == 0 else None

    def layout(self) -> tuple[Any, ...]:
        return (*super().layout(), self.bits, self.scales.dtype, self.zeros is None)

    def _in_an_element(self, tensor: Tensor) -> int:
        return 32 // self.bits if tensor.dtype == torch.int32 else 1

    def _spans(self) -> Spans:
        """Words have codes along the inputs, and zero points along the outputs."""
        spans: Spans = {"codes": (1, self._in_an_element(self.codes)), "scales": self.block}
        if self.zeros is not None:
            spans["zeros"] = self._in_an_element(self.zeros), self.block[1]
        return spans

    def _with_shape(self, rows: int, columns: int) -> Self:
        return replace(self, size=(rows, columns))

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Any) -> tuple[Tensor, Tensor, Any]:
        """The same three, as `Int4` or `Int8` has them."""
        return codes, scales, zeros

    def read(self, device: Any) -> Int4 | Int8:
        zeros = None if self.zeros is None else self.zeros.to(device)
        codes, scales, zeros = self._unpack(self.codes.to(device), self.scales.to(device), zeros)
        return (Int4 if self.bits == 4 else Int8)(codes, scales, self.block[1], zeros)


def _claim_groups(
    kind: type[IntegerGroups],
    keys: tuple[str, ...],
    size: tuple[int, int],
    bits: int,
    tensors: Tensors,
    config: Config,
) -> IntegerGroups:
    """What compressed-tensors' forms share. The first of `keys` is that of the codes."""
    stem, codes = keys[0].removesuffix("_packed"), tensors[keys[0]]
    scale_key, zero_key = f"{stem}_scale", f"{stem}_zero_point"
    scales, zeros = needed(scale_key, keys[0], tensors), tensors.get(zero_key)
    rows = (*codes.shape[:-2], size[0])
    if scales.shape == rows:
        scales = scales[..., None]
    elif scales.numel() == 1 and "tensor" in declared(config, "strategy"):
        scales = scales.reshape(()).expand(*rows, 1)
        zeros = (
            zeros.reshape(()).expand(*rows, 1)
            if zeros is not None and zeros.numel() == 1
            else zeros
        )
    if scales.shape[:-1] != rows:
        raise refuse(scale_key, f"its {describe(scales)} do not fit {keys[0]}, {describe(codes)}")
    group = group_of(scale_key, scales, scales.shape[-1], size[1], config)
    if {*declared(config, "symmetric")} == {False}:
        needed(zero_key, keys[0], tensors)
    if group < size[1] and {*declared(config, "actorder")} in ({"group"}, {"dynamic"}, {True}):
        needed(f"{stem}_g_idx", keys[0], tensors)
    if zeros is not None:
        in_words = (*rows[:-1], -(-size[0] * bits // 32), scales.shape[-1])
        forms = [(torch.int8, scales.shape), (torch.int32, in_words)]
        if (zeros.dtype, zeros.shape) not in forms[: 1 + (codes.dtype == torch.int32)]:
            raise refuse(zero_key, f"its {describe(zeros)} do not fit {describe(scales)} scales")
        keys += (zero_key,)
    keys += (scale_key, *ordered(f"{stem}_g_idx", tensors, size[1], group))
    return kind(stem, keys, codes, scales, (1, group), zeros, bits, size)


class SignedBytes(IntegerGroups):
    """An int8 `weight`, its `weight_scale`, and perhaps its `weight_zero_point`."""

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        codes = tensors[name]
        is_ours = method_of(config) in ("compressed-tensors", "modelopt")  # or it is MXFP4
        if not is_ours or codes.dtype != torch.int8 or f"{name}_scale" not in tensors:
            return None
        if codes.ndim not in (2, 3):
            raise refuse(name, f"expected a matrix, got {describe(codes)}")
        return _claim_groups(cls, (name,), (codes.shape[-2], codes.shape[-1]), 8, tensors, config)


class PackedWords(IntegerGroups):
    """An int32 `weight_packed` of unsigned codes, with its `weight_shape`. Zero points are packed
    along the outputs, or in older checkpoints are signed bytes."""

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        codes, key = tensors[name], name.removesuffix("_packed") + "_shape"
        if not name.endswith("_packed") or codes.dtype != torch.int32:
            return None
        shape = [int(n) for n in needed(key, name, tensors).flatten().tolist()]
        fitting = [
            bits
            for bits in declared(config, "num_bits") or (4, 8)
            if len(shape) in (2, 3) and codes.shape == (*shape[:-1], -(-shape[-1] * bits // 32))
        ]
        if not fitting:
            why = f"its {describe(codes)} do not fit {key}, {shape}, and the config's num_bits"
            raise refuse(name, why)
        bits = check_bits(name, fitting[0])
        if shape[-1] * bits % 8:
            raise NotImplementedError(f"{name}: libmoe cannot take rows of {shape[-1]} half bytes")
        return _claim_groups(cls, (name, key), (shape[-2], shape[-1]), bits, tensors, config)

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Any) -> tuple[Tensor, Tensor, Any]:
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpacked(zeros.mT, self.bits)[..., : self.size[0]].mT
        elif zeros is not None:
            zeros = (zeros.int() + 2 ** (self.bits - 1)).to(torch.uint8)
        return unpacked(codes, 8)[..., : self.size[1] * self.bits // 8], scales, zeros
