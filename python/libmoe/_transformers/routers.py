"""The forward of transformers' routers, by family. Each returns what the original returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._routing import Score, route
from .._rows import grouped_linear
from .invariance import invariant_linears, linear

Routed = tuple[Tensor, Tensor, Tensor]


def choose(logits: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`route`, in a form that recording and replay can intercept, as they do PyTorch's top-k."""
    if has_torch_function_unary(logits):
        return handle_torch_function(choose, (logits,), logits, *args, **options)
    return route(logits, *args, **options)


def _logits(router: Any, x: Tensor) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]), router.weight, getattr(router, "bias", None))


def _fp32_logits(router: Any, x: Tensor) -> Tensor:
    """Products of 16-bit numbers are exact in fp32, so the operands need no widening."""
    x = x.reshape(-1, x.shape[-1])
    if x.dtype == router.weight.dtype and x.dtype in (torch.float16, torch.bfloat16):
        return grouped_linear(x, router.weight, None, dtype=torch.float32)
    return linear(x.float(), router.weight.float())


def _softmax(router: Any, hidden_states: Tensor) -> Routed:
    logits = _logits(router, hidden_states)
    return logits, *choose(logits, router.top_k, dtype=logits.dtype)


def _qwen(router: Any, hidden_states: Tensor) -> Routed:
    logits = _logits(router, hidden_states)
    return logits, *choose(
        logits, router.top_k, "softmax", router.norm_topk_prob, dtype=logits.dtype
    )


def _mixtral(router: Any, hidden_states: Tensor) -> Routed:
    logits = _logits(router, hidden_states)
    return logits, *choose(logits, router.top_k)


def _granite(router: Any, hidden_states: Tensor) -> Routed:
    logits = _logits(router, hidden_states).float()
    weights, ids = choose(logits, router.top_k)
    return logits, weights.type_as(hidden_states), ids


def _granite_ids_first(router: Any, hidden_states: Tensor) -> Routed:
    logits, weights, ids = _granite(router, hidden_states)
    return ids, weights, logits


def _deepseek_v2(router: Any, hidden_states: Tensor) -> Routed:
    logits = _fp32_logits(router, hidden_states)
    is_grouped = router.topk_method == "group_limited_greedy"
    groups, kept = (router.num_group, router.topk_group) if is_grouped else (1, 1)
    scale = router.routed_scaling_factor
    return logits, *choose(logits, router.top_k, "softmax", False, scale, None, groups, kept, "max")


def _deepseek_v3(router: Any, hidden_states: Tensor) -> Routed:
    logits = _fp32_logits(router, hidden_states)
    return logits, *choose(
        logits,
        router.top_k,
        "sigmoid",
        router.norm_topk_prob,
        router.routed_scaling_factor,
        router.e_score_correction_bias,
        router.num_group,
        router.topk_group,
    )


_V4_SCORES: dict[str, Score] = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}


def _deepseek_v4(router: Any, hidden_states: Tensor, input_ids: Tensor | None = None) -> Routed:
    """Its first layers look their experts up by token."""
    logits = _logits(router, hidden_states)
    bias = router.e_score_correction_bias if input_ids is None else None
    ids = None if input_ids is None else router.tid2eid[input_ids.reshape(-1)]
    score, scale = _V4_SCORES[type(router.score_fn).__name__], router.routed_scaling_factor
    return logits, *choose(
        logits, router.top_k, score, True, scale, bias, ids=ids, dtype=logits.dtype
    )


def _minimax_m2(router: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = _logits(router, hidden_states.to(router.weight.dtype))
    return logits, *choose(logits, router.top_k, "sigmoid", bias=e_score_correction_bias)


def _minimax_m3(router: Any, hidden_states: Tensor) -> Routed:
    return _minimax_m2(router, hidden_states, router.e_score_correction_bias)


def _gemma4(router: Any, hidden_states: Tensor) -> Routed:
    with invariant_linears():
        logits = router.proj(router.norm(hidden_states) * router.scale * router.scalar_root_size)
    weights, ids = choose(logits, router.config.top_k_experts)
    return logits.softmax(-1, torch.float32), weights * router.per_expert_scale[ids], ids


_GRANITES = "GraniteMoeTopKRouter GraniteMoeHybridTopKRouter GraniteMoeSharedTopKRouter"
# The classes whose forward each function may replace, if a probe finds that they agree.
_FAMILIES: dict[Callable[..., Routed], str] = {
    _softmax: """AriaTextTopKRouter GptOssTopKRouter Qwen3_5MoeTopKRouter
        Qwen3OmniMoeTextTopKRouter Qwen3VLMoeTextTopKRouter""",
    _qwen: """FlexOlmoTopKRouter MellumTopKRouter OlmoeTopKRouter Qwen2MoeTopKRouter
        Qwen3MoeTopKRouter Qwen3NextTopKRouter Qwen3OmniMoeThinkerTextTopKRouter
        Qwen3OmniMoeTalkerTextTopKRouter Qwen4ExpTextTopKRouter Qwen4MoeTextTopKRouter""",
    _mixtral: "MiniMaxTopKRouter MixtralTopKRouter",
    _granite: f"{_GRANITES} GraniteMoeSWATopKRouter",
    _granite_ids_first: _GRANITES,
    _deepseek_v2: "DeepseekOcr2TextTopkRouter DeepseekV2TopkRouter UnlimitedOcrTextTopkRouter",
    _deepseek_v3: """AXK1TopkRouter DeepseekV3TopkRouter DeepseekV32TopkRouter Dots1TopkRouter
        ExaoneMoeTopkRouter Glm4MoeTopkRouter Glm4MoeLiteTopkRouter Glm4vMoeTextTopkRouter
        Glm5NextTextTopkRouter GlmMoeDsaTopkRouter HYV4TopkRouter KimiLinearTopkRouter
        MiMoV2FlashTopkRouter NemotronHTopkRouter SolarOpenTopkRouter BailingHybridTopkRouter
        Dots3NoteTextTopkRouter HYV4VLTopkRouter""",
    _deepseek_v4: "DeepseekV4TopKRouter DeepseekV4HashRouter",
    _minimax_m2: "MiniMaxM2TopKRouter",
    _minimax_m3: "MiniMaxM3VLTopKRouter Step3p7TopKRouter",
    _gemma4: "DiffusionGemmaTextRouter Gemma4TextRouter",
}
ROUTERS = {
    name: [forward for forward, names in _FAMILIES.items() if name in names.split()]
    for name in " ".join(_FAMILIES.values()).split()
}
