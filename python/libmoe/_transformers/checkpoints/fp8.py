"""FP8 weights in checkpoints."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._formats.fp8 import Fp8, multipliers
from ..._formats.quantised import Block
from .stored import (
    MX_BLOCK,
    WHOLE,
    Config,
    Spans,
    StoredQuantised,
    Tensors,
    declared,
    describe,
    exponents,
    find_scales,
    is_wide,
    refuse,
)


class Fp8Blocks(StoredQuantised):
    """A byte for each value, and a multiplier for each block, channel or matrix."""

    @classmethod
    def claim(cls, name: str, tensors: Tensors, config: Config) -> StoredQuantised | None:
        codes = tensors[name]
        if is_wide(codes) and f"{name}_scale_inv" in tensors:  # perhaps codes that were widened
            codes = codes.to(torch.float8_e4m3fn)
            if not torch.equal(codes.to(tensors[name].dtype), tensors[name]):
                why = f"has {name}_scale_inv, but its {describe(tensors[name])} are not FP8 codes"
                raise refuse(name, why)
        if not str(codes.dtype).startswith(("torch.float8_e4", "torch.float8_e5")):
            return None
        if (scales := find_scales(name, tensors)) is None:
            return None
        if codes.ndim not in (2, 3):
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
        if scales.shape in (grid, (grid[0], 1, grid[-1], 1)):  # the second is ModelOpt's
            return replace(self, scales=scales.reshape(grid), block=block)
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
    def settle(cls, weights: Sequence[Any], config: Config) -> Sequence[StoredQuantised]:
        """One block must fit them all: the config's, unless that fits none of them.

        A grid that has lost a row would by itself imply a larger block, and so wrong values.
        """
        given = tuple(
            config.get("weight_block_size") or [*declared(config, "block_structure"), ()][0]
        )
        if given and (len(given) != 2 or not all(type(n) is int and n > 0 for n in given)):
            raise refuse("weight_block_size", f"expected two positive integers, got {given}")
        blocks: list[Any] = [given] if given else []
        if not given or not any(weight.in_blocks(blocks[0]) for weight in weights):
            blocks += [(WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, MX_BLOCK)]
            blocks.append(max(weights, key=lambda weight: weight.scales.numel())._own_block())
            blocks = blocks[:1] if given and len(weights) == 1 else blocks
        tries = []
        for block in blocks:
            tries.append([weight.in_blocks(block) for weight in weights])
            if all(tries[-1]):
                _check_types(weights, config)
                return tries[-1]
        best = min(range(len(tries)), key=lambda i: tries[i].count(None))
        weight = weights[tries[best].index(None)]
        sides = " x ".join("all" if n == WHOLE else str(n) for n in blocks[best])
        why = f"its {describe(weight.scales)} do not fit {weight.name}, {describe(weight.codes)}"
        raise refuse(weight.keys[1], f"{why}, in blocks of {sides}")

    def for_kernels(self, is_flipped: bool) -> StoredQuantised | None:
        turned = self
        if is_flipped:
            block = self.block[1], self.block[0]
            turned = replace(self, codes=self.codes.mT, scales=self.scales.mT, block=block)
        (*_, rows, columns), (height, width) = turned.shape, turned.block
        if width >= columns:
            width = -(-columns // 128) * 128 if width == WHOLE or width % MX_BLOCK else width
        if self.codes.dtype != torch.float8_e4m3fn or width % MX_BLOCK:
            return None
        return replace(turned, block=(rows if height == WHOLE else height, width))

    def _spans(self) -> Spans:
        return {"codes": (1, 1), "scales": self.block}

    def read(self, device: Any) -> Fp8:
        return Fp8(self.codes.to(device), multipliers(self.scales.to(device)), self.block)


def _unlike(weights: Sequence[Any], kind: Callable[[Any], Any]) -> tuple[Any, Any] | None:
    """A weight of the rarest kind and one of the commonest, if they are not all of one."""
    counts = Counter(map(kind, weights))
    ranked = sorted(weights, key=lambda weight: counts[kind(weight)])
    if len(counts) == 1:
        return None
    return ranked[0], next(w for w in reversed(ranked) if kind(w) != kind(ranked[0]))


def _could_be_exponents(scales: Tensor) -> bool:
    return bool(scales.any()) if scales.dtype == torch.uint8 else exponents(scales) is not None


def _check_types(weights: Sequence[StoredQuantised], config: Config) -> None:
    """Any bytes would pass for codes or exponents, so one tensor's type may not stand out."""
    if pair := _unlike(weights, lambda weight: weight.codes.dtype):
        odd, usual = pair
        raise refuse(odd.name, f"is {odd.codes.dtype}, but {usual.name} is {usual.codes.dtype}")
    if pair := _unlike(weights, lambda weight: weight.scales.dtype == torch.uint8):
        (odd, usual), is_declared = pair, config.get("scale_fmt") == "ue8m0"
        if not is_declared or not all(_could_be_exponents(weight.scales) for weight in weights):
            why = f"is {odd.scales.dtype}, but {usual.keys[1]} is {usual.scales.dtype}"
            raise refuse(odd.keys[1], why)
