"""A device made in Python, for machines with no GPU. Its tensors keep their values on the CPU.

As on a GPU, only a copy may mix them with CPU tensors. A process cannot be rid of it again, and it
would take the place of a real accelerator, so `run` starts a process for it.
"""

import contextlib
import os
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "far"
_COPIES = aten._to_copy.default, aten.copy_.default
_INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default
_BELOW_SUBCLASSES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.copy_.default,  # which torch.tensor calls so
)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            far = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        far.values_ = values
        return far

    def __repr__(self):
        return f"Far({self.values_})"

    def tolist(self):
        return self.values_.tolist()

    def untyped_storage(self):
        return self.values_.untyped_storage()

    def data_ptr(self):
        return self.values_.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.overloadpacket is aten.to:  # which inference mode leaves whole
            return op.decompose(*args, **(kwargs or {}))
        if op is aten._conj.default:  # a wrapper would lose the lazy one's flag
            op = aten._conj_physical.default
        operands = args[:1] if op in _INDEXING else (args, kwargs)
        near = [t for t in tree_leaves(operands) if type(t) is not Far and torch.is_tensor(t)]
        if op not in _COPIES and any(tensor.ndim for tensor in near):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device")
        return _compute(op, *args, **(kwargs or {}))


def _compute(op, *args, **kwargs):
    owners = {id(t.values_): t for t in tree_leaves((args, kwargs)) if type(t) is Far}
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    args, kwargs = tree_map_only(Far, lambda far: far.values_, (args, kwargs))
    kwargs |= {"device": torch.device("cpu")} if stays and "device" in kwargs else {}
    results = op(*args, **kwargs)
    if not stays or (op is aten.copy_.default and id(results) not in owners):
        return results
    return tree_map_only(
        torch.Tensor, lambda t: owners[id(t)] if id(t) in owners else Far(t), results
    )


def _start(_, function):
    _setup_privateuseone_for_python_backend(NAME)
    torch.far.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.far.device = lambda _: contextlib.nullcontext()
    torch.far.get_rng_state = lambda *_: torch.get_rng_state()
    torch.far.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.accelerator.empty_cache = lambda: None
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library = torch.library.Library("aten", "IMPL")
    for op in _BELOW_SUBCLASSES:
        library.impl(op, partial(_compute, op), "PrivateUse1")
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers' kernels know only real devices
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    torch.set_num_threads(1)
    function(torch.device(NAME, 0))


def run(function):
    """Calls `function(device)`."""
    torch.multiprocessing.start_processes(_start, (function,), 1, start_method="forkserver")
