"""Every private name of PyTorch's that the package uses, each with a public way to fall back on.

Most are here for speed: the public way costs about as much as a small kernel does.
"""

import ctypes
import pkgutil
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(f"torch:{name}")
    except AttributeError:
        return otherwise


# ---- What must see a call ------------------------------------------------------------------------

_Parameter = torch.nn.Parameter
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)
_is_autocast = _find("_C._is_any_autocast_enabled", lambda: True)
_is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_has_levels = _find("autograd.forward_ad._current_level") is not None
_dual: Any = forward_ad if _has_levels else SimpleNamespace(_current_level=0)


def needs_dispatcher(lead: object) -> bool:
    """Whether a call must go through `torch.ops`. True is always a safe answer."""
    return bool(
        _is_compiling()
        or (type(lead) is not Tensor and type(lead) is not _Parameter)
        or _dispatch_modes() > 0
        or _is_autocast()
        or _is_jit_tracing()
        or _dual._current_level >= 0
    )


def has_tangent(leaf: object) -> bool:
    return (
        _dual._current_level >= 0
        and isinstance(leaf, Tensor)
        and forward_ad.unpack_dual(leaf).tangent is not None
    )


# ---- Dispatch and autograd -----------------------------------------------------------------------

_below_autograd = _find("_C._AutoDispatchBelowAutograd")
_exclude_keys = _find("_C._ExcludeDispatchKeyGuard")
_will_execute = _find("_C._will_engine_execute_node")
_backward_task = _find("_C._current_graph_task_id", lambda: 0)
_disable_dynamo = _find("_disable_dynamo")
# There is no public way round this one: it is how PyTorch's own documentation writes a subclass.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def below_autograd(op: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    if _below_autograd:
        with _below_autograd():
            return op(*arguments)
    with torch.inference_mode():
        outputs = op(*arguments)
    return [output.clone() for output in outputs]


def without_autocast(device_type: str) -> Any:
    if not _exclude_keys:
        return torch.autocast(device_type, enabled=False)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    return _exclude_keys(keys.add(torch._C.DispatchKey.AutocastCUDA))


def _is_run(node: torch.autograd.graph.Node, if_returned: bool) -> bool:
    """PyTorch raises for a leaf among the inputs of autograd.grad, whose gradient is returned."""
    try:
        return bool(_will_execute(node))
    except RuntimeError as error:
        if "leaf node" not in str(error):
            raise
        return if_returned


def will_execute(node: torch.autograd.graph.Node) -> bool:
    """Whether the backward pass that is running wants the gradient that flows into `node`."""
    if not _will_execute:
        raise NotImplementedError(
            "accumulate_into: this PyTorch cannot say which gradients it wants"
        )
    return _is_run(node, if_returned=True)


def will_accumulate(node: torch.autograd.graph.Node) -> bool:
    """Whether the running pass adds to the `.grad` of this accumulator. False is always safe."""
    return bool(_will_execute) and _is_run(node, if_returned=False)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """True is always safe."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(tensor, name, True) for name in names)


def release_saved_tensors(ctx: Any) -> None:
    """From within a backward pass, unless its graph is retained. Doing nothing is always safe."""
    getattr(ctx, "maybe_clear_saved_tensors", lambda: None)()


def is_in_backward() -> bool:
    return bool(_backward_task() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass. There is no public way: DDP and FSDP use this one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def never_compiled(function: Function) -> Function:
    """Unlike the public decorator, the private one does not import the compiler."""
    wrapped: Function = (_disable_dynamo or torch.compiler.disable)(function)
    return wrapped


def constant(function: Function) -> Function:
    """Has torch.compile call the function while it traces, and keep the result.

    This is torch.compiler.assume_constant_result, which would import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks) or bool(module._forward_pre_hooks)


def ends_recomputation(error: Exception) -> bool:
    """Activation checkpointing stops a recomputation early with an exception of its own."""
    return type(error).__module__ == "torch.utils.checkpoint"


# ---- Memory and streams --------------------------------------------------------------------------

# What compiled graphs allocate with, given a shape, strides and a type: half the time of
# torch.empty. The second allocates on the current GPU.
empty_on_cpu: Callable[..., Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
empty_on_gpu: Callable[..., Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_gpu: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_storage_at = _find("_C._construct_storage_from_data_pointer")


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """A view of memory that the caller keeps alive."""
    if _storage_at:
        view = torch.empty(0, dtype=torch.uint8, device=device)
        return view.set_(_storage_at(address, device, size))
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


# ---- torch.distributed, which tells a module nothing about its callers ---------------------------

LAST_STEP_OF_ZERO_INIT = "_build_param_buckets"  # a method of ZeroRedundancyOptimizer


def let_fsdp2_shard_integers() -> None:
    """PyTorch 2.11 makes each shard a parameter that asks for a gradient, and only then says
    whether it does. Integers cannot ask, so they start without one, as they do in 2.13."""
    if torch.__version__ >= "2.13" or not torch.distributed.is_available():
        return

    def parameter(data: Tensor, requires_grad: bool = True) -> Tensor:
        return _Parameter(data, requires_grad and (data.is_floating_point() or data.is_complex()))

    module = pkgutil.resolve_name("torch.distributed.fsdp._fully_shard._fsdp_param")
    module.nn = SimpleNamespace(**{**vars(torch.nn), "Parameter": parameter})


def fsdp1_parameters(parent: Any, child: str) -> list[tuple[Any, str]]:
    """Each flattened parameter's module and name, if `child` is what an FSDP1 wraps."""
    if child != "_fsdp_wrapped_module":
        return []
    return [(info.module, info.param_name) for flat in parent.params for info in flat._param_infos]


def is_asked_by_checkpoint_planner() -> bool:
    """Whether the function that asks was called by the planner that compares sizes at load."""
    return sys._getframe(2).f_globals.get("__name__") == (
        "torch.distributed.checkpoint.default_planner"
    )


def is_within_full_state_dict() -> bool:
    """Whether `get_state_dict` or `set_state_dict` is running with `full_state_dict=True`."""
    frame = sys._getframe().f_back
    while frame:
        is_theirs = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        if is_theirs and getattr(frame.f_locals.get("info"), "full_state_dict", False):
            return True
        frame = frame.f_back
    return False
