"""torchtitan's routed experts, run by `experts`."""

import functools
import importlib
import importlib.metadata
import warnings
from typing import Any

import torch
from torch import Tensor

from ._activation import Activation
from ._experts import experts

_VERSION = "0.4."  # the layers below are known by name, and torchtitan changes them freely
_LINEARS = (
    "torchtitan.models.common.linear.linear.GroupedLinear",
    "torchtitan.models.gpt_oss.moe.GptOssGroupedLinear",
)
_ACTIVATIONS = "torchtitan.models.common.activation."
_PLAIN_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _activation(function: Any) -> Activation | None:
    if _name(function) == _ACTIVATIONS + "ClampedSwiGLU":
        return Activation(alpha=function.alpha, limit=function.limit, up_offset=1.0)
    return Activation() if _name(function) == _ACTIVATIONS + "SwiGLU" else None


def _obstacle(module: Any) -> object:
    """The part of a RoutedExperts that the fused path would leave out, if there is one."""
    for linear in module.w13, module.w2:
        if _name(linear) not in _LINEARS:
            return linear
        if hasattr(linear.weight, "__tensor_flatten__"):  # such as a weight that is to be quantised
            return linear.weight
    return module.output_postprocess if _activation(module.activation_fn) else module.activation_fn


def _fused(module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """In bf16, as torchtitan computes them whatever the parameters' type."""
    w13, w2, activation = module.w13, module.w2, _activation(module.activation_fn)
    assert activation is not None
    weights = w13.weight.flatten(1, 2).bfloat16(), w2.weight.bfloat16()
    biases = [
        part.bias.flatten(1).bfloat16() if hasattr(part, "bias") else None for part in (w13, w2)
    ]
    return experts(x.bfloat16(), ids, scores, *weights, biases[0], biases[1], activation).type_as(x)


def _forward(
    remat: Any, module: Any, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor
) -> Any:
    # Activation checkpointing saves or recomputes the whole call as it would the last GEMM.
    fused = remat.region(
        functools.partial(_fused, module),
        module.w2.remat_region_name("grouped_mm"),
        recompute=module.w2.remat_should_recompute("grouped_mm"),
    )
    dispatcher = module.token_dispatcher
    is_alone = getattr(dispatcher, "ep_mesh", None) is None
    if is_alone and type(dispatcher).__name__ in _PLAIN_DISPATCHERS:
        y = fused(x, ids, scores)
        remat.recompute_needs_tensor(y)
        return y
    # Each row that the dispatcher brings is a token with one expert. Padding rows get none.
    rows, counts, metadata = dispatcher.dispatch(x, scores, ids, counts)
    numbers = torch.arange(rows.shape[0], device=rows.device)[:, None]
    owners = torch.searchsorted(counts.cumsum(0), numbers, right=True)
    return dispatcher.combine(fused(rows, owners, scores.new_ones(owners.shape)), metadata, x)


def patch_torchtitan() -> None:
    """Makes torchtitan 0.4's `RoutedExperts` run on libmoe. Call it before the model is built.

    With expert parallelism, torchtitan's own dispatcher still moves the tokens. Experts that libmoe
    cannot compute exactly run as before, with a warning.
    """
    version = importlib.metadata.version("torchtitan")
    if not version.startswith(_VERSION):
        raise NotImplementedError(f"torchtitan: expected version {_VERSION}x, got {version}")
    theirs = importlib.import_module("torchtitan.models.common.moe.moe")
    stock = theirs.RoutedExperts.forward
    if hasattr(stock, "is_libmoe"):
        return

    # The parameters keep their names, by which torchtitan finds each one's sharding.
    @functools.wraps(stock)
    def forward(
        self: Any,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        **options: Any,
    ) -> Any:
        operands = x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        obstacle = _obstacle(self)
        if obstacle is None and not theirs.spmd.is_type_checking():
            return _forward(theirs.remat, self, *operands)
        if obstacle is not None and not torch.compiler.is_compiling():
            warnings.warn(
                f"libmoe leaves experts with a {_name(obstacle)} to torchtitan", stacklevel=1
            )
        return stock(self, *operands, **options)

    forward.is_libmoe = True  # type: ignore[attr-defined]
    theirs.RoutedExperts.forward = forward
