"""How a weight may be stored: a class for each format.

A quantised format claims its tensors by their names and types, checks them against each other,
and dequantises them. If the kernels have it, it also gives planes: integer tensors with a row for
each output, which can be stacked and joined as the weight itself would be.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._weights import Fp8, Mxfp4

Block = tuple[int, int]
Tensors = Mapping[str, Tensor]

_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
_MX = 32
WHOLE = 1 << 30  # the side of a block that spans a matrix


def refuse(name: str, why: str) -> ValueError:
    return ValueError(f"{name}: {why}")


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def is_wide(tensor: Tensor) -> bool:
    """Whether it holds values, where one byte would be a code."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def multipliers(scales: Tensor) -> Tensor:
    """In fp32. A byte is E8M0, and stands for 2^(byte - 127)."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _scale_names(name: str) -> list[str]:
    stem = name.removesuffix("weight")
    others = [f"{stem}scale", f"{stem}qscale_weight"] if stem.endswith(".") else []
    return [f"{name}_scale_inv", f"{name}_scale", *others]


def _find_scales(name: str, tensors: Tensors) -> str | None:
    found = next((key for key in _scale_names(name) if key in tensors), None)
    if found and not is_wide(tensors[found]) and tensors[found].dtype not in _BYTE_SCALES:
        raise refuse(
            found, f"expected floating-point or E8M0 scales, got {describe(tensors[found])}"
        )
    return found


@dataclass(frozen=True, eq=False)
class Stored:
    """An unquantised weight, or any other tensor."""

    name: str
    """What an unquantised checkpoint would call it."""
    keys: tuple[str, ...]
    """Its tensors' names in this one."""
    codes: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        return self.codes.to(device, dtype)


@dataclass(frozen=True, eq=False)
class StoredQuantised(Stored):
    scales: Tensor
    block: Block

    PLANES: ClassVar[tuple[str, ...]]
    """What a module adds to a projection's name, for the parameter that holds each plane."""

    @classmethod
    def claim(cls, name: str, tensors: Tensors) -> "StoredQuantised | None":
        """The weight whose codes are `tensors[name]`, if they are of this format."""
        raise NotImplementedError

    @classmethod
    def settle(
        cls, weights: Sequence[Any], config: Mapping[str, Any]
    ) -> Sequence["StoredQuantised"]:
        """Checks weights that should be alike against each other, and against the config."""
        return weights

    @staticmethod
    def weight(planes: Sequence[Tensor], block: Block) -> Mxfp4 | Fp8:
        """What the kernels take, from the planes that a module holds."""
        raise NotImplementedError

    def for_kernels(self, is_flipped: bool) -> "StoredQuantised | None":
        """As [..., out, in], if the kernels take that. `is_flipped`: it is [..., in, out] now."""
        raise NotImplementedError

    def planes(self) -> tuple[Tensor, ...]:
        """The last has the scales, repeated for every row of their block."""
        raise NotImplementedError

    def _elements(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _scale_rows(self) -> Tensor:
        rows = torch.arange(self.codes.shape[-2], device=self.scales.device) // self.block[0]
        return multipliers(self.scales)[..., rows, :]

    def values(self, device: Any, dtype: torch.dtype) -> Tensor:
        """A matrix at a time, as a stack in fp32 may be too large to hold."""
        result = torch.empty(self.shape, device=device, dtype=dtype)
        columns = torch.arange(self.shape[-1], device=device) // self.block[1]
        stacks = (t.reshape(-1, *t.shape[-2:]) for t in (result, self.codes, self._scale_rows()))
        for matrix, codes, scales in zip(*stacks, strict=True):
            matrix.copy_(self._elements(codes.to(device)) * scales.to(device)[:, columns])
        return result


class Fp8Blocks(StoredQuantised):
    """A byte for each value, and a multiplier for each block, channel or matrix."""

    PLANES = ("_codes", "_scale_bits")

    @classmethod
    def claim(cls, name: str, tensors: Tensors) -> StoredQuantised | None:
        codes = tensors[name]
        if is_wide(codes) and f"{name}_scale_inv" in tensors:  # perhaps codes that were widened
            codes = codes.to(torch.float8_e4m3fn)
            if not torch.equal(codes.to(tensors[name].dtype), tensors[name]):
                why = f"has {name}_scale_inv, but its {describe(tensors[name])} are not FP8 codes"
                raise refuse(name, why)
        if not str(codes.dtype).startswith(("torch.float8_e4", "torch.float8_e5")):
            return None
        if (scales := _find_scales(name, tensors)) is None:
            return None
        if codes.ndim < 2:
            raise refuse(name, f"expected a matrix beside {scales}, got {describe(codes)}")
        return cls(name, (name, scales), codes, tensors[scales], (WHOLE, WHOLE))

    def in_blocks(self, block: Block) -> "Fp8Blocks | None":
        """With this block, if its scales fit it."""
        *stack, rows, columns = self.shape
        grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
        scales = self.scales
        if scales.ndim == 0 or (self.keys[1].endswith("_scale") and scales.shape == (1,)):
            whole = scales.reshape(()).expand(*stack, 1, 1)
            return replace(self, scales=whole, block=(WHOLE, WHOLE))
        if block[1] == WHOLE and [n for n in scales.shape if n > 1] == [n for n in grid if n > 1]:
            scales = scales.reshape(grid)
        if scales.shape == grid:
            return replace(self, scales=scales, block=block)
        # Gate and up may have been joined after each got its own blocks, the last a partial one.
        half = rows // 2
        blocks = -(-half // block[0])
        is_joined = self.name.removesuffix(".weight").endswith("gate_up_proj") and rows % 2 == 0
        if not is_joined or scales.shape != (*stack, 2 * blocks, grid[-1]):
            return None
        height = half if block[0] == WHOLE else math.gcd(half, block[0])
        starts = torch.arange(0, rows, height, device=scales.device)
        index = starts // half * blocks + starts % half // block[0]
        return replace(self, scales=multipliers(scales)[..., index, :], block=(height, block[1]))

    def _own_block(self) -> Block:
        grid = (1, 1, *self.scales.shape)[-2:]
        rows, columns = (max(1, n // max(1, m)) for n, m in zip(self.shape[-2:], grid, strict=True))
        return rows, columns

    @classmethod
    def settle(cls, weights: Sequence[Any], config: Mapping[str, Any]) -> Sequence[StoredQuantised]:
        """One block must fit them all: the config's, unless that fits none of them.

        A grid that has lost a row would by itself imply a larger block, and so wrong values.
        """
        declared = tuple(config.get("weight_block_size") or ())
        blocks: list[Any] = [declared] if declared else []
        if not declared or not any(weight.in_blocks(blocks[0]) for weight in weights):
            blocks += [(WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, _MX)]
            blocks.append(max(weights, key=lambda weight: weight.scales.numel())._own_block())
            blocks = blocks[:1] if declared and len(weights) == 1 else blocks
        tries = []
        for block in blocks:
            tries.append([weight.in_blocks(block) for weight in weights])
            if all(tries[-1]):
                _check_byte_scales(weights, config)
                return tries[-1]
        best = min(range(len(tries)), key=lambda i: tries[i].count(None))
        weight = weights[tries[best].index(None)]
        sides = " x ".join("all" if n == WHOLE else str(n) for n in blocks[best])
        why = f"its {describe(weight.scales)} do not fit {weight.name}, {describe(weight.codes)}"
        raise refuse(weight.keys[1], f"{why}, in blocks of {sides}")

    @staticmethod
    def weight(planes: Sequence[Tensor], block: Block) -> Fp8:
        return Fp8(planes[0].view(torch.float8_e4m3fn), planes[1].view(torch.float32), block)

    def for_kernels(self, is_flipped: bool) -> StoredQuantised | None:
        turned = self
        if is_flipped:
            block = self.block[1], self.block[0]
            turned = replace(self, codes=self.codes.mT, scales=self.scales.mT, block=block)
        (*_, rows, columns), (height, width) = turned.shape, turned.block
        if width >= columns:
            width = -(-columns // 128) * 128 if width == WHOLE or width % _MX else width
        if self.codes.dtype != torch.float8_e4m3fn or width % _MX:
            return None
        return replace(turned, block=(rows if height == WHOLE else height, width))

    def planes(self) -> tuple[Tensor, ...]:
        return self.codes.view(torch.uint8), self._scale_rows().view(torch.int32)

    def _elements(self, codes: Tensor) -> Tensor:
        return codes.float()


def _check_byte_scales(weights: Iterable[StoredQuantised], config: Mapping[str, Any]) -> None:
    """Among floating-point scales, bytes are exponents only if the config says so."""
    if config.get("scale_fmt") != "ue8m0" and any(is_wide(w.scales) for w in weights):
        for weight in weights:
            if weight.scales.dtype == torch.uint8:
                raise refuse(weight.keys[1], "is uint8, where other scales are floating-point")


class Mxfp4Blocks(StoredQuantised):
    """Two E2M1 codes in a byte, and an E8M0 scale for each 32 inputs.

    gpt-oss names them `_blocks` and `_scales`. DeepSeek-V4 has an int8 `weight` and its `scale`.
    """

    PLANES = ("_blocks", "_scales")

    @classmethod
    def claim(cls, name: str, tensors: Tensors) -> StoredQuantised | None:
        codes, stem = tensors[name], name.removesuffix("_blocks")
        if codes.dtype not in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
            return None
        key = _find_scales(name, tensors) if stem == name else f"{stem}_scales"
        if key is None:
            return None
        if key not in tensors:
            raise refuse(key, f"the checkpoint has {name} and needs this too, which it lacks")
        scales, groups = tensors[key], codes.shape[-1] if codes.ndim else 0
        grid = codes.shape[:-1] if stem != name else (*codes.shape[:-1], groups // 16)
        if groups % 16 or (stem != name and groups != 16) or len(grid) < 2 or scales.shape != grid:
            why = f"its {describe(scales)} do not fit {name}, {describe(codes)}, as MXFP4"
            raise refuse(key, why)
        if scales.dtype not in _BYTE_SCALES:
            exponents = scales.float().to(torch.float8_e8m0fnu)
            if stem != name or not torch.equal(exponents.float(), scales.float()):
                raise refuse(key, f"expected E8M0 scales, got {describe(scales)}")
            scales = exponents
        codes = codes.view(torch.uint8).reshape(*grid[:-1], -1)
        return cls(stem, (name, key), codes, scales.view(torch.uint8), (1, _MX))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    @staticmethod
    def weight(planes: Sequence[Tensor], block: Block) -> Mxfp4:
        return Mxfp4(planes[0], planes[1])

    def for_kernels(self, is_flipped: bool) -> StoredQuantised | None:
        return None if is_flipped else self

    def planes(self) -> tuple[Tensor, ...]:
        return self.codes.unflatten(-1, (-1, 16)), self.scales

    def _elements(self, codes: Tensor) -> Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return torch.cat([sizes, -sizes])[nibbles.int()]


FORMATS: tuple[type[StoredQuantised], ...] = (Fp8Blocks, Mxfp4Blocks)
# The values of `quant_method` whose checkpoints hold nothing else.
METHODS = ("fp8", "mxfp8", "mxfp4")


def weights_in(tensors: Tensors, config: Mapping[str, Any]) -> list[Stored]:
    """Every tensor, as part of one weight."""
    kinds: dict[tuple[type[StoredQuantised], bool], list[StoredQuantised]] = {}
    for name in tensors:
        if found := next(filter(None, (kind.claim(name, tensors) for kind in FORMATS)), None):
            is_routed = "experts" in name.split(".") or found.codes.ndim > 2
            kinds.setdefault((type(found), is_routed), []).append(found)
    quantised = [w for (kind, _), alike in kinds.items() for w in kind.settle(alike, config)]
    claimed = {key for weight in quantised for key in weight.keys}
    plain = [Stored(name, (name,), t) for name, t in tensors.items() if name not in claimed]
    return [*quantised, *plain]
