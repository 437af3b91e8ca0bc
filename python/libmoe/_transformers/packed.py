"""Experts modules whose weights are still quantised."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_private import as_plain_tensors, constant
from .._weights import Fp8, Mxfp4
from .checkpoints.fp8 import Fp8Blocks
from .checkpoints.stored import WHOLE, Block, StoredQuantised, multipliers
from .interface import PROJECTIONS

NEEDS_PATCH = (
    "an update cannot be added to quantised experts: call libmoe.patch(model) once it has its "
    "adapters"
)


class Outline(nn.Parameter):
    """Has the name, shape, type and device of a packed weight, for PEFT to target, but no elements.

    Its data has one more dimension, of length zero, so that copying and moving keep the shape.
    """

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.size()[:-1]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def data(self) -> Tensor:
        """An outline too, so that torch.export.save pickles it and does not go by its shape."""
        return Outline(self.detach(), False)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Outline, (self.detach(), False)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.baddbmm, Tensor.add):
            raise RuntimeError(NEEDS_PATCH)
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))


class Packing(NamedTuple):
    """How a module holds one projection. Its planes are integers, which a cast leaves alone."""

    kind: type[StoredQuantised]
    block: Block


def packings(module: nn.Module) -> dict[str, Packing]:
    """By the name of each projection that it holds packed."""
    return module._packing if "_packing" in module.__dict__ else {}  # type: ignore[return-value]


def _planes(module: Any, name: str) -> list[Tensor]:
    return [getattr(module, name + suffix) for suffix in packings(module)[name].kind.PLANES]


def _keep_outlines(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """An outline has nothing to load, and in a state dict it has lost its shape."""
    for name in packings(module).keys() & module._parameters.keys():
        state[prefix + name] = getattr(module, name)


def add_outlines(module: Any) -> None:
    """In place of the meta tensors that have stood for its packed projections while it loaded."""
    for name in packings(module):
        weight, device = vars(module).pop(name), _planes(module, name)[0].device
        if device.type != "meta":  # if offloaded, accelerate knows its parameters as they are
            empty = torch.empty(*weight.shape, 0, dtype=weight.dtype, device=device)
            setattr(module, name, Outline(empty, requires_grad=False))
    # PEFT nests its wrappers, and so names its tensors, in the order of the parameters.
    for name in filter(module._parameters.__contains__, PROJECTIONS):
        module._parameters[name] = module._parameters.pop(name)
    module.register_load_state_dict_pre_hook(_keep_outlines)


def unpack(module: Any, name: str, dtype: torch.dtype | None = None) -> None:
    """Makes a packed projection an ordinary parameter, by default of the model's type."""
    (kind, block), outline = packings(module)[name], getattr(module, name)
    values = kind.from_planes(_planes(module, name), block).values(
        outline.device, dtype or outline.dtype
    )
    values = values.mT.contiguous() if module.is_transposed else values
    setattr(module, name, nn.Parameter(values, requires_grad=False))
    for suffix in kind.PLANES:
        delattr(module, name + suffix)
    del module._packing[name]


def is_quantised(module: Any) -> bool:
    return bool(packings(module)) or hasattr(module, "down_proj_scale_inv")


@constant
def _library_of(kind: type) -> str:
    """The package that a tensor's class is from, if that gives its bytes a meaning of its own."""
    package = kind.__module__.partition(".")[0]
    is_wrapper = hasattr(kind, "__tensor_flatten__") or hasattr(kind, "from_prequantized")
    return package if is_wrapper and package != "torch" else ""


def plain_weight(module: Any, name: str) -> Tensor:
    """As the module keeps it."""
    weight: Tensor = getattr(module, name)
    if library := _library_of(type(weight)):
        raise NotImplementedError(
            f"{name}: libmoe cannot read {library}'s {type(weight).__name__}; leave the experts "
            'unquantised, or use experts_implementation="eager"'
        )
    return weight


def _from_transformers(module: Any, name: str, scales: Tensor) -> Mxfp4 | Fp8 | None:
    """A projection of its FP8Experts, if the kernels take it as it is."""
    codes, scales = getattr(module, name).detach(), scales.detach()
    _, rows, columns = codes.shape
    if codes.dtype == torch.int8 and scales.element_size() == 1:
        return Mxfp4(codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8))
    height, width = module.block_size or (WHOLE, WHOLE)
    if codes.dtype != torch.float8_e4m3fn or width % 32:
        return None
    is_joined = scales.shape[1:] == (-(-rows // height), -(-columns // width))
    is_cut = name == "gate_up_proj" and rows // 2 % height != 0
    if is_joined and not is_cut and width != WHOLE:
        return Fp8(codes, multipliers(scales), (height, width))
    if is_joined and is_cut and scales.shape[1] == 2 * -(-(rows // 2) // height):
        return None  # gate and up may have had blocks of their own, and nothing says whether
    stored = Fp8Blocks(name, (name, f"{name}_scale_inv"), codes, scales, (height, width))
    fitted = stored.in_blocks((height, width))
    ready = fitted and fitted.for_kernels(is_flipped=False)
    return Fp8(codes, multipliers(ready.scales), ready.block) if ready else None


def weight_of(module: Any, name: str) -> Tensor | Mxfp4 | Fp8:
    """One of a module's projections, as [E, out, in]."""
    if packing := packings(module).get(name):
        return packing.kind.weight(_planes(module, name), packing.block)
    if (scales := getattr(module, f"{name}_scale_inv", None)) is None:
        weight = plain_weight(module, name)
        return weight.mT if module.is_transposed else weight
    if nn.utils.parametrize.is_parametrized(module):
        raise RuntimeError(NEEDS_PATCH)
    if (quantised := _from_transformers(module, name, scales)) is None:
        raise NotImplementedError(
            f"{name}: libmoe cannot take these {type(module).__name__} as transformers has loaded "
            "them; use libmoe.from_pretrained"
        )
    return quantised


def is_supported(module: Any) -> bool:
    """False for quantised experts in a format that the library does not have."""
    for name in "gate_up_proj" if module.has_gate else "up_proj", "down_proj":
        if (scales := getattr(module, f"{name}_scale_inv", None)) is not None:
            if _from_transformers(module, name, scales) is None:
                return False
        elif name not in packings(module) and not is_plain(module, name):
            return False
    return True


def is_plain(module: Any, name: str) -> bool:
    weight = getattr(module, name, None)
    return weight is not None and not _library_of(type(weight)) and weight.element_size() > 1
