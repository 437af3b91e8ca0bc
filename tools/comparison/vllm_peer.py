"""vLLM 0.35's expert classes, each from x and the ids to the summed result."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import libmoe

from .peers import installed, module, or_left_out
from .timing import FP8_ARITHMETIC_ERROR, require_close
from .workload import Shape


class Kind(NamedTuple):
    path: str  # of the class, within vLLM's `fused_moe.experts`
    backend: str  # vLLM's name for the layout of its weights
    multiples: tuple[int, int] = (1, 1)  # that H and I are padded to
    quantises: bool = False  # the activations
    activation: str = "swiglu"


MARLIN = "marlin_moe.MarlinExperts"
TRITON = "triton_moe.TritonExperts"
KINDS = {
    "bf16": {"Triton": Kind(TRITON, "TRITON")},
    "FP8": {
        "Triton": Kind(TRITON, "TRITON", (128, 128), quantises=True),
        "Marlin": Kind(MARLIN, "MARLIN", (128, 128)),
        "DeepGEMM": Kind("deep_gemm_moe.DeepGemmExperts", "DEEPGEMM", (128, 128), quantises=True),
    },
    "MXFP4": {
        "Marlin": Kind(MARLIN, "MARLIN", (256, 128)),
        # It fuses no activation but gpt-oss's.
        "triton_kernels": Kind(
            "gpt_oss_triton_kernels_moe.OAITritonExperts", "TRITON", (1, 64), activation="gpt_oss"
        ),
    },
}
ACTIVATIONS = {"swiglu": "SILU", "gpt_oss": "SWIGLUOAI"}


def fused_moe(name: str) -> Any:
    return module(f"vllm.model_executor.layers.fused_moe.{name}")


@cache
def start() -> None:
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or it rounds the weights again
    device = torch.device("cuda", torch.cuda.current_device())
    module("vllm.v1.worker.workspace").init_workspace_manager(device)


def converted(kind: Kind, experts: type, shape: Shape, weights: Sequence[Any]) -> Sequence[Any]:
    """Both projections as the class keeps them, and vLLM's account of their format."""
    if isinstance(weights[0], Tensor):
        return *weights, fused_moe("config").FUSED_MOE_UNQUANTIZED_CONFIG
    layer = SimpleNamespace(
        num_experts=shape.experts,
        hidden_size=shape.hidden,
        intermediate_size_per_partition=shape.intermediate,
        weight_block_size=[128, 128],
        orig_dtype=torch.bfloat16,
        params_dtype=torch.bfloat16,
    )
    scales = [weight.scales.clone() for weight in weights]  # as a conversion may work in place
    if isinstance(weights[0], libmoe.Fp8):
        oracle, codes = fused_moe("oracle.fp8"), [w.weight.clone() for w in weights]
        backend = oracle.Fp8MoeBackend[kind.backend]
        kept = oracle.convert_to_fp8_moe_kernel_format(experts, layer, *codes, *scales, None, None)
        return *kept[:2], oracle.make_fp8_moe_quant_config(
            backend, *kept[2:4], None, None, block_shape=layer.weight_block_size
        )
    oracle, codes = fused_moe("oracle.mxfp4"), [w.blocks.flatten(2).clone() for w in weights]
    backend = oracle.Mxfp4MoeBackend[kind.backend]
    kept = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(backend, layer, *codes, *scales)
    return *kept[:2], oracle.make_mxfp4_moe_quant_config(backend, *kept[2:4])


def build(kind: Kind, shape: Shape, weights: Sequence[Any]) -> Callable[..., Tensor]:
    start()
    path, name = kind.path.split(".")
    experts, configs = getattr(fused_moe(f"experts.{path}"), name), fused_moe("config")
    activation = fused_moe("activation").MoEActivation[ACTIVATIONS[kind.activation]]
    config = configs.FusedMoEConfig(
        num_experts=shape.experts,
        num_local_experts=shape.experts,
        num_logical_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.intermediate,
        activation=activation,
        device="cuda",
        routing_method=configs.RoutingMethodType.Renormalize,
        moe_parallel_config=configs.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )
    gate_up, down, quantisation = converted(kind, experts, shape, weights)
    kernel = fused_moe("oracle.base").make_moe_kernel(quantisation, config, experts)
    return partial(
        kernel.apply,
        w1=gate_up,
        w2=down,
        activation=activation,
        global_num_experts=shape.experts,
        expert_map=None,
        apply_router_weight_on_input=False,
    )


class Contender:
    """One class with its weights. If it needs wider ones, it is given those, and a padded x."""

    def __init__(
        self, kind: Kind, shape: Shape, weights: Sequence[Any], draw: Callable[[Shape], Any]
    ) -> None:
        hidden, width = (n + -n % step for n, step in zip(shape[1:3], kind.multiples, strict=True))
        self.kind, self.shape = kind, shape._replace(hidden=hidden, intermediate=width)
        self.weights = weights if self.shape == shape else draw(self.shape)[0]
        self.apply = build(kind, self.shape, self.weights)

    def checked(
        self, x: Tensor, routings: Sequence[tuple[Tensor, Tensor]]
    ) -> Callable[[int], Tensor]:
        x = torch.nn.functional.pad(x, (0, self.shape.hidden - x.shape[1]))
        narrow = [ids.int() for ids, _ in routings]  # as vLLM's router gives them

        def run(routing: int) -> Tensor:
            return self.apply(x, topk_ids=narrow[routing], topk_weights=routings[routing][1])

        gate_up, down = self.weights
        expected = libmoe.experts(x, *routings[0], gate_up, down, activation=self.kind.activation)
        limit = FP8_ARITHMETIC_ERROR if self.kind.quantises else None
        require_close("beside libmoe", [run(0)], [expected], limit)
        return run


def contenders(
    label: str, shape: Shape, weights: Sequence[Any], draw: Callable[[Shape], Any]
) -> dict[str, Contender]:
    """The classes that load weights of that format, or none if vLLM is not installed."""
    found = {}
    for name, kind in KINDS[label].items() if installed("vllm") else ():
        with or_left_out(f"vLLM's {name} for {label} at {shape}"):
            found[f"vLLM's {name}"] = Contender(kind, shape, weights, draw)
    return found
