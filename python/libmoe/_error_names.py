"""The library names a bad operand by its C field. These turn that into the Python argument."""

import re

_OF_ONE_CALL = {
    "route": {"weights": "dtype", "ids": "id_dtype"},
    "plan": {"plan.offsets": "num_experts"},
    "tiles": {"token_offs_pad": "sizes"},
    "gemm": {"in": "x", "in_at": "x_at", "out": "dtype", "projection.bias": "bias"},
    "layer": {"routing.bias": "selection_bias"},
}

# Each applies to the result of those before it.
_RULES = [
    (r"^(routing\.)?top_k$", "k"),
    (r"^routing\.given_ids$", "ids"),
    (r"^capacity\.rows$", "capacity"),
    (r"^y$", "out"),
    (r"^shared_gate", "shared.gate"),
    (r"^(routing|capacity|experts)\.", ""),
    (r"^.*\.(d_weight|py_sum)$", "accumulate_into"),
    (r"\.weight$", ""),
    (r"\.bias$", "_bias"),
    (r"\.lora_", "."),
    (r"\.block_(in|out)$", ".block"),
    (r"^projection", "weight"),
    (r"\bup(_bias)?\b", r"gate_up\1[1]"),
]


def argument(call: str, field: str) -> str:
    """`call` is the middle of a C function's name, and `field` a path such as routing.top_k."""
    name = _OF_ONE_CALL.get(call, {}).get(field, field)
    for pattern, replacement in _RULES:
        name = re.sub(pattern, replacement, name)
    return name


def rename(call: str, error: Exception) -> None:
    """Rewrites a message that starts with a field."""
    field, colon, rest = str(error).partition(": ")
    if colon and " " not in field:
        error.args = (f"{argument(call, field)}: {rest}",)
