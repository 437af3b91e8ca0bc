#!/usr/bin/env python3
"""Compares the library's binary interface, on a 64-bit machine, with the list in abi.txt.

A line may be added to that list, and a struct that starts with its size may grow. Any other change
breaks programs that are already built. --update rewrites the list.
"""

import argparse
import difflib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

LIST = Path(__file__).with_name("abi.txt")
INCLUDE = Path(__file__).resolve().parents[2] / "include"
HEADERS = "".join(f"#include <moe/{name}.h>\n" for name in ("moe", "compat", "driver", "parallel"))
COMPILER = [os.environ.get("CC", "cc"), f"-I{INCLUDE}", "-std=c99", "-xc"]


def output_of(*command: object, given: str = "") -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def declarations() -> str:
    """Our headers, preprocessed, on one line."""
    parts = re.split(
        r'^# \d+ "(.*)".*$', output_of(*COMPILER, "-E", "-", given=HEADERS), flags=re.M
    )
    own = (
        text for file, text in zip(parts[1::2], parts[2::2], strict=True) if str(INCLUDE) in file
    )
    return " ".join("".join(own).split())


def printers(code: str) -> Iterator[str]:
    """The arguments of a printf for each constant, struct and field."""
    macros = output_of(*COMPILER, "-E", "-dM", "-", given=HEADERS)
    constants = sorted(re.findall(r"#define (MOE_(?!VERSION)\w+) \d", macros))
    for body in re.findall(r"enum \{(.*?)\}", code):
        constants += re.findall(r"(?:^|,) ?(MOE_\w+)", body)
    for name in constants:
        yield f'"{name} = %d", {name}'
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        yield f'"{struct}: %zu bytes", sizeof({struct})'
        for field in (field.strip() for field in body.split(";")[:-1]):
            name = re.findall(r"\(\*(\w+)\)|(\w+)(?:\[.*\])?$", field)[0]
            yield f'"{struct} at %zu: {field}", offsetof({struct}, {"".join(name)})'


def layouts(code: str) -> list[str]:
    """Padding is an error, as a field that is added in it could not be told from its absence."""
    body = "".join(f'printf({arguments}); puts("");\n' for arguments in printers(code))
    source = f"#include <stdio.h>\n{HEADERS}int main(void) {{ {body} }}\n"
    with tempfile.TemporaryDirectory() as folder:
        strict = ["-Wall", "-Wextra", "-Wpadded", "-Wpedantic", "-Werror"]
        output_of(*COMPILER, *strict, "-", "-o", f"{folder}/layouts", given=source)
        return output_of(f"{folder}/layouts").splitlines()


def symbols(*arguments: object) -> set[str]:
    lines = output_of("nm", "--defined-only", "--extern-only", *arguments).splitlines()
    names = (line.split()[2] for line in lines if len(line.split()) == 3)
    return {name for name in names if not name.startswith(("_", "."))}  # the toolchain's own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", help="libmoe.so")
    parser.add_argument("static", help="libmoe.a")
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()

    code = declarations()
    functions = re.findall(r'visibility\("default"\)\)\) ([^;]*?(\w+)\([^;]*);', code)
    if unmatched := symbols("-D", options.shared) ^ {name for _, name in functions}:
        raise SystemExit(f"exported or declared, but not both: {sorted(unmatched)}")
    if strays := {name for name in symbols(options.static) if not name.startswith("moe_")}:
        raise SystemExit(f"the static library would take these names: {sorted(strays)}")

    lines = sorted(prototype for prototype, _ in functions)
    lines += [*re.findall(r"typedef \w+ \w+(?=;)", code), *layouts(code)]
    if options.update:
        LIST.write_text("\n".join(lines) + "\n")
    listed = LIST.read_text().splitlines()
    if changes := [*difflib.unified_diff(listed, lines, LIST.name, "built", n=0, lineterm="")]:
        raise SystemExit("\n".join([*changes, "", __doc__]))
    print(f"{len(functions)} functions and {len(lines) - len(functions)} other lines are as listed")


if __name__ == "__main__":
    main()
