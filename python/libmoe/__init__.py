"""Mixture-of-Experts kernels for PyTorch, forward and backward, on CPUs and GPUs."""

import torch as _torch  # noqa: F401  (first, so that the library shares PyTorch's OpenMP runtime)

from . import _C, _transformers
from ._accumulation import set_fused_accumulation
from ._activation import Activation, activate
from ._cpu_pool import empty_cache
from ._device import (
    DeviceInfo,
    describe,
    set_batch_invariant,
    set_fp8_arithmetic,
    set_int8_arithmetic,
)
from ._experts import experts
from ._formats import Fp8, Gguf, Int4, Int8, Mxfp4, Nvfp4, quantize
from ._layer import LayerRouting, SharedExpert, layer
from ._module import MoE, MoEStatistics
from ._own_buffers import workspace_size
from ._parallel import ExpertParallel
from ._plan import Plan, plan
from ._routing import balance_loss, route, update_bias, z_loss
from ._rows import combine, combine_product, dispatch, grouped_linear
from ._torchtitan import patch_torchtitan
from ._transformers import (
    Changes,
    from_pretrained,
    merge_adapters,
    patch,
    record_routing,
    replay_routing,
)
from ._weights import LoRA

_transformers.register_when_imported()

__version__ = _C.version

__all__ = [
    "Activation",
    "Changes",
    "DeviceInfo",
    "ExpertParallel",
    "Fp8",
    "Gguf",
    "Int4",
    "Int8",
    "LayerRouting",
    "LoRA",
    "MoE",
    "MoEStatistics",
    "Mxfp4",
    "Nvfp4",
    "Plan",
    "SharedExpert",
    "activate",
    "balance_loss",
    "combine",
    "combine_product",
    "describe",
    "dispatch",
    "empty_cache",
    "experts",
    "from_pretrained",
    "grouped_linear",
    "layer",
    "merge_adapters",
    "patch",
    "patch_torchtitan",
    "plan",
    "quantize",
    "record_routing",
    "replay_routing",
    "route",
    "set_batch_invariant",
    "set_fp8_arithmetic",
    "set_fused_accumulation",
    "set_int8_arithmetic",
    "update_bias",
    "workspace_size",
    "z_loss",
]
