"""What stands between an expert's two projections."""

from typing import NamedTuple

from torch import Tensor

from ._call import Results
from ._operator import Operator
from ._tensors import restore, vectors


class Activation(NamedTuple):
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `f(z)` with no gate."""

    function: str = "silu"
    """f: "silu", "gelu", "gelu_tanh", "relu" or "relu2"."""
    gating: str = "halves"
    """Where gate and up lie in z, the gate first: "halves", "interleaved" or "none"."""
    alpha: float | None = None
    """Makes "silu" g * sigmoid(alpha * g)."""
    limit: float | None = None
    up_offset: float = 0.0


_NAMED = {
    "swiglu": Activation(),
    "gpt_oss": Activation("silu", "interleaved", 1.702, 7.0, 1.0),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "reglu": Activation("relu"),
    "silu": Activation("silu", "none"),
    "gelu": Activation("gelu", "none"),
    "gelu_tanh": Activation("gelu_tanh", "none"),
    "relu": Activation("relu", "none"),
    "relu2": Activation("relu2", "none"),
}


def resolve(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in _NAMED:
        raise ValueError(
            f"activation: expected an Activation or one of {', '.join(_NAMED)}; got {activation!r}"
        )
    return _NAMED[activation]


class _ActivationArgs(NamedTuple):
    z: Tensor
    activation: Activation


def _activation_results(args: _ActivationArgs) -> Results:
    rows, width = args.z.shape
    return {"a": ((rows, width if args.activation.gating == "none" else width // 2), args.z.dtype)}


_activate = Operator(
    "moe_activation_forward", _ActivationArgs, _activation_results, differentiable=("z", "a")
)


def activate(z: Tensor, activation: str | Activation = "swiglu") -> Tensor:
    """Applies an activation to z [..., 2I], or [..., I] if it has no gate. Returns [..., I]."""
    return restore(_activate(_ActivationArgs(vectors("z", z), resolve(activation)))[0], z)
