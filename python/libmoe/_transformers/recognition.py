"""Which function a transformers module computes.

Code is known by where it was defined, not by its owner's class: wrappers such as FSDP make
subclasses, while a subclass or a remote model that redefines a method must not be taken for the
original.
"""

from typing import Any

import torch
import torch.nn.functional as F

from .._activation import Activation


def origin(function: Any) -> str:
    """The qualified name of a function of transformers or PyTorch; for any other, nothing."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return getattr(function, "__qualname__", "") if package in ("transformers", "torch") else ""


# To torch.compile a function's qualified name is opaque, and unequal to every string. This is
# torch.compiler.assume_constant_result, which would import the compiler.
origin._dynamo_marked_constant = True  # type: ignore[attr-defined]

_FUNCTIONS = {
    "SiLU": Activation("silu"),
    "SiLUActivation": Activation("silu"),
    "QuickGELUActivation": Activation("silu", alpha=1.702),
    "GELUActivation": Activation("gelu"),
    "GELUTanh": Activation("gelu_tanh"),
    "NewGELUActivation": Activation("gelu_tanh"),
    "AccurateGELUActivation": Activation("gelu_tanh"),
    "ReLU": Activation("relu"),
    "ReLUSquaredActivation": Activation("relu2"),
}


def function_of(act_fn: Any) -> Activation | None:
    if act_fn is F.silu:
        return Activation("silu")
    return _FUNCTIONS.get(origin(type(act_fn))) if isinstance(act_fn, torch.nn.Module) else None


def _with(function: Activation | None, gating: str, limit: float | None) -> Activation | None:
    if function is None:
        return None
    return Activation(function.function, gating, function.alpha, limit)


def activation_of(module: Any) -> Activation | None:
    """The activation of a module that uses the experts interface, if the library has it."""
    if not module.has_gate:
        return _with(function_of(module.act_fn), "none", None)
    gate = "" if "_apply_gate" in module.__dict__ else origin(type(module)._apply_gate)
    if gate == "_default_apply_gate":
        return _with(function_of(module.act_fn), "halves", None)
    if gate == "FP8Experts._apply_gate" and module.swiglu_alpha is None:
        return _with(function_of(module.act_fn), "halves", module.limit)
    if gate == "DeepseekV4Experts._apply_gate":
        return _with(function_of(module.act_fn), "halves", module.limit)
    if gate in ("Glm5NextTextExperts._apply_gate", "HYV4Experts._apply_gate"):
        return Activation("silu", "halves", None, module.swiglu_limit)
    if gate == "GptOssExperts._apply_gate":
        return Activation("silu", "interleaved", module.alpha, module.limit, 1.0)
    if gate == "OpenAIPrivacyFilterExperts._apply_gate":
        return Activation("silu", "halves", module.alpha, module.limit, 1.0)
    if gate == "MiniMaxM3VLExperts._apply_gate":
        return Activation("silu", "halves", module.swiglu_alpha, module.swiglu_limit, 1.0)
    return None
