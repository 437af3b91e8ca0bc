"""What may stand for a weight: a tensor, a quantised one, or either with an adapter."""

from dataclasses import dataclass

from torch import Tensor

from ._arguments import check_tensor
from ._formats import Fp8, Mxfp4, Projection, Quantised

# Older pickles look for Fp8 and Mxfp4 here.
__all__ = ["Fp8", "LoRA", "Mxfp4", "Projection", "Weight", "make_projection"]


@dataclass(frozen=True, eq=False)
class LoRA:
    """base + scale * b @ a, which is never formed: `a` is [E, r, in] and `b` is [E, out, r]."""

    base: Tensor | Quantised
    a: Tensor
    b: Tensor
    scale: float = 1.0


Weight = Tensor | Quantised | LoRA


def _laid_out_as(base: Tensor | Quantised, factor: Tensor) -> Tensor:
    """A GPU adds an adapter's terms inside the main GEMM only if both run the same way."""
    is_transposed = (
        isinstance(base, Tensor) and min(base.ndim, factor.ndim) > 1 and base.stride(-1) != 1
    )
    return factor.mT.contiguous().mT if is_transposed else factor.contiguous()


def make_projection(
    name: str, weight: Weight, bias: Tensor | None, total: Tensor | None, x: Tensor
) -> Projection:
    """`total` is what the weight's gradient is added to. Adapters are cast to x's type."""
    if isinstance(weight, Tensor):
        return Projection(weight, bias, total)
    if not isinstance(weight, (Quantised, LoRA)):
        raise TypeError(
            f"{name}: expected a tensor, a quantised weight or a LoRA, got {type(weight)}"
        )
    if total is not None:
        raise ValueError(f"accumulate_into: needs {name} to be a plain tensor")
    if isinstance(weight, Quantised):
        codes = weight._projection(name)
        return codes if bias is None else codes._replace(bias=bias)
    if isinstance(weight.base, LoRA):
        raise TypeError(f"{name}.base: is a LoRA itself; join the two adapters along their rank")
    base = make_projection(name + ".base", weight.base, bias, None, x)
    check_tensor(name + ".a", weight.a)
    check_tensor(name + ".b", weight.b)
    is_one = not isinstance(weight.scale, Tensor) and weight.scale == 1  # a tensor may be learning
    b = weight.b if is_one else weight.b * weight.scale
    a, b = (_laid_out_as(weight.base, factor.to(x.dtype)) for factor in (weight.a, b))
    return base._replace(lora_a=a, lora_b=b)
