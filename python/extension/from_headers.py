"""Writes the part of layouts.c that the public headers imply: every struct's fields, and the calls.

usage: from_headers.py OUTPUT HEADER...
"""

import re
import sys
from pathlib import Path

KINDS = {
    "moe_tensor": "TENSOR",
    "moe_buffer": "BUFFER",
    "int32_t": "INT32",
    "int64_t": "INT64",
    "double": "REAL",
    "moe_weighting": "INT32",  # a bool in Python
}
KINDS_BY_FIELD = {
    ("moe_routing", "scale"): "NONZERO",
    ("moe_activation", "alpha"): "NONZERO",
    ("moe_activation", "limit"): "NONZERO",
    ("moe_projection", "weight"): "BYTES",
    ("moe_projection", "zero_points"): "BYTES",
    ("moe_projection", "scales"): "SCALES",
}
PYTHON_NAMES = {"in": "x", "d_in": "d_x"}  # `in` is a keyword


def describe(struct: str, ctype: str, name: str, is_pointer: bool) -> str:
    """A `field` of layouts.h. A type that is nothing else is an enumerated one."""
    kind = "STRUCT" if is_pointer else KINDS_BY_FIELD.get((struct, name), KINDS.get(ctype, "ENUM"))
    choices = f"{ctype}_names" if kind == "ENUM" else "NULL"
    target = f"&{ctype}_layout" if is_pointer else "NULL"
    python = PYTHON_NAMES.get(name, name)
    return f'{{"{python}", FIELD_{kind}, offsetof({struct}, {name}), {choices}, {target}}}'


def translate(code: str) -> str:
    code = " ".join(re.sub(r"/\*.*?\*/", "", code, flags=re.S).split())
    bodies = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", code))
    layouts: dict[str, str] = {}  # each after those that it points to

    def add(struct: str) -> None:
        fields = []
        for ctype, star, name in re.findall(r"(\w+) (\*?)(\w+);", bodies[struct]):
            if star:
                add(ctype)
            if name not in ("size", "reserved"):
                fields.append(describe(struct, ctype, name, bool(star)))
        layouts[struct] = f"{{sizeof({struct}), (const field[]){{{', '.join(fields)}, {{0}}}}}}"

    calls, exchanges = [], []
    for function, is_exchange, args, grads in re.findall(
        r"moe_status (\w+)\((moe_exchange \*exchange, )?const moe_context \*context, "
        r"const (\w+) \*args(?:, const (\w+) \*grads)?\)",
        code,
    ):
        add(args)
        if grads:
            add(grads)
            calls.append(f"BACKWARD({function}, {args}, {grads})")
        elif is_exchange:
            exchanges.append(f"X({function}, {args})")
        else:
            calls.append(f"FORWARD({function}, {args})")
    lines = [f"static const layout {name}_layout = {value};" for name, value in layouts.items()]
    lines.append("#define CALLS(FORWARD, BACKWARD) " + " ".join(calls))
    lines.append("#define EXCHANGES(X) " + " ".join(exchanges))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    output, *headers = map(Path, sys.argv[1:])
    output.write_text(translate("".join(header.read_text() for header in headers)))
