"""The formats that are read, and the sorting of a checkpoint's tensors among them."""

from typing import Any

from .fp8 import Fp8Blocks
from .gptq import AwqWords, GptqWords
from .integers import PackedWords, SignedBytes
from .mxfp4 import Mxfp4Blocks
from .nvfp4 import Nvfp4Blocks
from .stored import Config, Stored, StoredQuantised, Tensors, declared, method_of

# The first that claims a tensor has it.
FORMATS: tuple[type[StoredQuantised], ...] = (
    Fp8Blocks,
    Nvfp4Blocks,
    PackedWords,
    SignedBytes,
    Mxfp4Blocks,
    GptqWords,
    AwqWords,
)
# The values of `quant_method` whose checkpoints hold nothing else.
METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt", "gptq", "awq")
# ModelOpt's others also scale the inputs, add a low-rank term, or pack along the outputs.
_ALGORITHMS = {"FP8", "MXFP8", "NVFP4", "MXFP4", "MIXED_PRECISION", "W8A16"}
_ALGORITHMS |= {"FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W4A16_NVFP4", "W4A16_MXFP4"}
_ALGORITHMS |= {"W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"}


def check_config(name: Any, config: Config) -> None:
    """Refuses what would give the stored tensors a meaning that their names do not show."""
    if config and method_of(config) not in METHODS:
        raise NotImplementedError(
            f"{name}: libmoe cannot take quant_method {method_of(config)!r}; "
            f"it takes {', '.join(METHODS)}"
        )
    unknown = [f"quant_algo {a}" for a in declared(config, "quant_algo") if a not in _ALGORITHMS]
    unknown += ["transform_config"] * bool(config.get("transform_config"))
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        unknown.append(f"sparsity_config, {sparsity}")
    if "codebook" in declared(config, "type"):
        unknown.append("codebooks")
    if 6 in declared(config, "num_bits"):
        unknown.append("6-bit weights")
    if unknown:
        raise NotImplementedError(f"{name}: libmoe cannot take its {unknown[0]}")


def weights_in(tensors: Tensors, config: Config) -> list[Stored]:
    """Every tensor, as part of one weight."""
    kinds: dict[tuple[type[StoredQuantised], bool], list[StoredQuantised]] = {}
    for name in tensors:
        claims = (kind.claim(name, tensors, config) for kind in FORMATS)
        if found := next(filter(None, claims), None):
            is_routed = "experts" in name.split(".") or found.codes.ndim > 2
            kinds.setdefault((type(found), is_routed), []).append(found)
    quantised = [w for (kind, _), alike in kinds.items() for w in kind.settle(alike, config)]
    claimed = {key for weight in quantised for key in weight.keys}
    plain = [Stored(name, (name,), t) for name, t in tensors.items() if name not in claimed]
    return [*quantised, *plain]
