"""PEFT's LoRA on expert parameters, without forming the update.

PEFT nests one wrapper for each parameter around the experts module. Here each wrapper hands its
factors on as a keyword argument, which reaches the experts' forward. transformers' parallelism
passes on no such argument, so sharded experts get theirs as an attribute.
"""

from typing import Any

import torch
from torch import Tensor

from .crossing import apply_on_cpu, stays_on_cpu
from .experts import llama4_experts_forward
from .interface import NAME, PROJECTIONS, is_dispatcher, unknown_flag, uses_interface
from .packed import check_whole, packings, unpack
from .shares import is_sharded, shares
from .takeover import is_parallel, is_replaced, original_forward, take_over


def wraps_experts(module: Any) -> bool:
    forward = original_forward(module)
    return (
        getattr(forward, "__module__", None) == "peft.tuners.lora.layer"
        and forward.__qualname__ == "ParamWrapper.forward"
        and getattr(module, "parameter_name", None) in PROJECTIONS
    )


def takes_adapters(experts: Any) -> bool:
    """Whether a call of these experts reaches a forward of ours, and by no other code."""
    if is_replaced(experts) and not (shares(experts) and is_parallel(experts)):
        return False
    if not uses_interface(experts):
        return type(experts).forward is llama4_experts_forward
    is_ours = experts.config._experts_implementation == NAME
    return is_ours and is_dispatcher(type(experts).forward) and not unknown_flag(experts)


def factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Two stacks whose product is the update, laid out as the parameter is."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    if shares(wrapper.get_base_layer()):  # PEFT may follow the plan of an unpacked projection
        a, b = (each.full_tensor() if is_sharded(each) else each for each in (a, b))
    a = a.unflatten(0, (wrapper.num_experts, -1))
    b = b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    b = b * wrapper.scaling[adapter]
    return (b, a) if getattr(wrapper, "_did_swap_in_out_features", False) else (a.mT, b.mT)


def _join_the_experts(wrapper: Any, active: list[str]) -> None:
    """transformers' `load_adapter` puts every adapter where the model's first parameter is."""
    if not all(wrapper.lora_A[name].weight.is_cpu for name in active):
        with torch.inference_mode(False):
            wrapper.cpu()


def wrapper_forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if stays_on_cpu(wrapper.get_base_layer()):
        _join_the_experts(wrapper, active)
    if (
        not active
        or wrapper.disable_adapters
        or wrapper.merged
        or kwargs.get("adapter_names")
        or not takes_adapters(wrapper.get_base_layer())
    ):
        return wrapper._libmoe_base.forward(wrapper, x, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    lefts, rights = zip(*[factors(wrapper, name) for name in active], strict=True)
    both = (torch.cat(lefts, 2), torch.cat(rights, 1)) if active[1:] else (lefts[0], rights[0])
    if share := shares(wrapper.get_base_layer()).get(wrapper.parameter_name):
        return _call_sharded(wrapper, share.of_adapter(*both), x, *args, **kwargs)
    adapters = {**kwargs.pop("adapters", {}), wrapper.parameter_name: both}
    return wrapper.base_layer(x, *args, adapters=adapters, **kwargs)


def _call_sharded(wrapper: Any, both: tuple[Tensor, Tensor], *args: Any, **kwargs: Any) -> Any:
    attributes = vars(wrapper.get_base_layer())
    attributes.setdefault("_adapters", {})[wrapper.parameter_name] = both
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        attributes.pop("_adapters", None)


def wrapper_update(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Ranks that share experts start from the same adapter, whatever their seeds."""
    wrapper._libmoe_base.update_layer(wrapper, adapter_name, *args, **kwargs)
    if share := shares(wrapper.get_base_layer()).get(wrapper.parameter_name):
        for layer in wrapper.lora_A[adapter_name], wrapper.lora_B[adapter_name]:
            share.agree_on(layer.weight.data)


def check_finite(what: str, wrapper: Any, adapter: str) -> None:
    """From a bound on the update, which is not formed."""
    with torch.no_grad():
        left, right = factors(wrapper, adapter)
        bound = (left.float().abs().amax(1) * right.float().abs().amax(2)).sum(1).max()
    if not bound < (dtype := torch.finfo(wrapper.get_param().dtype)).max / 2:
        raise ValueError(f"{what}: has a NaN, or is too large to merge in {dtype.dtype}")


def wrapper_merge(wrapper: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
    """A packed projection is dequantised first, and stays so."""
    experts = wrapper.get_base_layer()
    wanted = wrapper.active_adapters if adapter_names is None else adapter_names
    wanted = [name for name in wanted if name in wrapper.lora_A]
    if wrapper.parameter_name in packings(experts) and wanted:
        check_whole(experts, "merge")
        for name in wanted:
            check_finite(f"adapter {name} on {wrapper.parameter_name}", wrapper, name)
        unpack(experts, wrapper.parameter_name)
    wrapper._libmoe_base.merge(wrapper, safe_merge=safe_merge, adapter_names=adapter_names)


def take_wrapper(wrapper: Any) -> None:
    methods = {"merge": wrapper_merge, "update_layer": wrapper_update, "_apply": apply_on_cpu}
    take_over(wrapper, wrapper_forward, **methods)  # type: ignore[arg-type]
