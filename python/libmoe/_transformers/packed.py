"""Experts modules whose weights are still quantised."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._formats import Fp8, Mxfp4, Nvfp4, Quantised
from .._formats.fp8 import multipliers
from .._torch_private import as_plain_tensors, constant
from .checkpoints.fp8 import Fp8Blocks
from .checkpoints.stored import WHOLE
from .interface import PROJECTIONS
from .shares import is_sharded

NEEDS_PATCH = (
    "an update cannot be added to quantised experts: call libmoe.patch(model) once it has its "
    "adapters"
)

NEEDS_LIBMOE = (
    'packed experts run only with experts_implementation="libmoe": call model.dequantize() to use '
    "another"
)

# The field of a format that has one row for several outputs.
SHARED_BY_ROWS: dict[type, str] = {Fp8: "scales", Nvfp4: "tensor_scale"}

_FP8_SUFFIXES = {"weight": "_codes", "scales": "_scale_bits"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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
        if func is Tensor.transpose or (func is Tensor.__getitem__ and torch.is_tensor(args[1])):
            raise RuntimeError(NEEDS_LIBMOE)  # as transformers' own implementations begin
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))


class Packing(NamedTuple):
    """How a module holds one projection: each of its tensors as a plane.

    A plane is a parameter with a row for each expert. It is of integers, which a cast leaves alone.
    """

    kind: Any
    types: dict[str, torch.dtype]
    """Of the fields that are tensors."""
    settings: dict[str, Any]
    """The other fields."""
    suffixes: tuple[str, ...]
    """What a module adds to the projection's name, for each plane."""

    @staticmethod
    def of(weight: Quantised) -> "Packing":
        types = {field: tensor.dtype for field, tensor in weight._tensors().items()}
        settings = {field: value for field, value in vars(weight).items() if field not in types}
        suffixes = (_FP8_SUFFIXES[f] if isinstance(weight, Fp8) else f"_{f}" for f in types)
        return Packing(type(weight), types, settings, tuple(suffixes))

    def __str__(self) -> str:
        types = {field: str(kind).removeprefix("torch.") for field, kind in self.types.items()}
        fields = ", ".join(f"{field}={value}" for field, value in (types | self.settings).items())
        return f"{self.kind.__name__}({fields})"

    def planes_of(self, weight: Quantised) -> list[Tensor]:
        return [getattr(weight, f).view(_INTEGERS[kind.itemsize]) for f, kind in self.types.items()]

    def weight(self, planes: Sequence[Tensor]) -> Any:
        """Of all the experts or of one, as the planes are."""
        pairs = zip(self.types.items(), planes, strict=True)
        return self.kind(**{f: plane.view(kind) for (f, kind), plane in pairs}, **self.settings)


def packings(module: nn.Module) -> dict[str, Packing]:
    """By the name of each projection that it holds packed."""
    return module._packing if "_packing" in module.__dict__ else {}  # type: ignore[return-value]


def planes_in(module: Any, name: str) -> list[Tensor]:
    return [getattr(module, name + suffix) for suffix in packings(module)[name].suffixes]


def expert_in(module: Any, name: str, index: int) -> Any:
    """One expert's matrix of a packed projection."""
    return packings(module)[name].weight([plane[index] for plane in planes_in(module, name)])


def check_whole(module: Any, action: str) -> None:
    """Refuses an action that needs all of a module's packed experts at hand."""
    if not all(hasattr(module, name) for name in packings(module)):
        raise NotImplementedError(f"{action}: some of the experts are offloaded")
    if any(is_sharded(plane) for name in packings(module) for plane in planes_in(module, name)):
        raise NotImplementedError(
            f"{action}: the experts are sharded across ranks; save the adapters, and load them "
            "in one process"
        )


def _keep_outlines(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """An outline has nothing to load, and in a state dict it has lost its shape."""
    for name in packings(module).keys() & module._parameters.keys():
        state[prefix + name] = getattr(module, name)


def _note_formats(module: nn.Module, _state: Any, _prefix: str, notes: dict[str, Any]) -> None:
    notes["packing"] = {name: str(packing) for name, packing in packings(module).items()}


def _check_formats(module: nn.Module, _state: Any, prefix: str, notes: Any, *_: Any) -> None:
    """Planes of two formats may agree in their names, shapes and types, as Q4_0's and Q4_K's do."""
    for name, packing in packings(module).items():
        if (stored := notes.get("packing", {}).get(name, str(packing))) != str(packing):
            raise ValueError(
                f"{prefix}{name}: the state dict has {stored}, and the model {packing}"
            )


def add_outlines(module: Any) -> None:
    """In place of the meta tensors that have stood for its packed projections while it loaded."""
    for name in packings(module):
        weight, device = vars(module).pop(name), planes_in(module, name)[0].device
        if device.type != "meta":  # if offloaded, accelerate knows its parameters as they are
            empty = torch.empty(*weight.shape, 0, dtype=weight.dtype, device=device)
            setattr(module, name, Outline(empty, requires_grad=False))
    # PEFT nests its wrappers, and so names its tensors, in the order of the parameters.
    for name in filter(module._parameters.__contains__, PROJECTIONS):
        module._parameters[name] = module._parameters.pop(name)
    module.register_state_dict_post_hook(_note_formats)
    module.register_load_state_dict_pre_hook(_check_formats)
    module.register_load_state_dict_pre_hook(_keep_outlines)


def unpack(module: Any, name: str, dtype: torch.dtype | None = None) -> None:
    """Makes a packed projection an ordinary parameter, by default of the model's type."""
    outline = getattr(module, name)
    values = torch.empty(outline.shape, dtype=dtype or outline.dtype, device=outline.device)
    for index, matrix in enumerate(values.mT if module.is_transposed else values):
        matrix.copy_(expert_in(module, name, index)._values())
    setattr(module, name, nn.Parameter(values, requires_grad=False))
    for suffix in packings(module)[name].suffixes:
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


def _by_tensor_scale(weight: Nvfp4) -> Nvfp4 | tuple[Nvfp4, Nvfp4]:
    """A gate and an up that were stored apart each have their own."""
    overall = weight.tensor_scale[..., 0]
    if overall.shape[1] == 1:
        return Nvfp4(weight.codes, weight.scales, overall[:, 0])
    codes, scales = weight.codes.chunk(2, 1), weight.scales.chunk(2, 1)
    overall = overall.T.contiguous()
    return Nvfp4(codes[0], scales[0], overall[0]), Nvfp4(codes[1], scales[1], overall[1])


def weight_of(module: Any, name: str) -> Tensor | Quantised | tuple[Quantised, Quantised]:
    """One of a module's projections, as [E, out, in], or its gate and up as a pair."""
    if packing := packings(module).get(name):
        packed: Quantised = packing.weight(planes_in(module, name))
        return _by_tensor_scale(packed) if isinstance(packed, Nvfp4) else packed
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
