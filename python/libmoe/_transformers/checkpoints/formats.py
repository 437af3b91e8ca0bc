"""The formats that are read, and the sorting of a checkpoint's tensors among them."""

from collections.abc import Mapping
from typing import Any

from .fp8 import Fp8Blocks
from .mxfp4 import Mxfp4Blocks
from .stored import Stored, StoredQuantised, Tensors

FORMATS: tuple[type[StoredQuantised], ...] = (Fp8Blocks, Mxfp4Blocks)
# The values of `quant_method` whose checkpoints hold nothing else.
METHODS = ("fp8", "mxfp8", "mxfp4")


def weights_in(tensors: Tensors, config: Mapping[str, Any]) -> list[Stored]:
    """Every tensor, as part of one weight."""
    kinds: dict[tuple[type[StoredQuantised], bool], list[StoredQuantised]] = {}
    for name in tensors:
        if found := next(filter(None, (kind.claim(name, tensors) for kind in FORMATS)), None):
            is_routed = "experts" in name.split(".") or found.codes.ndim > 2
            kinds.setdefault((type(found), is_routed), []).append(found)
    quantised = [w for (kind, _), alike in kinds.items() for w in kind.settle(alike, config)]
    claimed = {key for weight in quantised for key in weight.keys}
    plain = [Stored(name, (name,), t) for name, t in tensors.items() if name not in claimed]
    return [*quantised, *plain]
