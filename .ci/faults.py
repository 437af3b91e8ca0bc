"""Shows that the suite can fail: plants each fault in a copy of the tree, and looks for a failure.

usage: .ci/faults.py BUILD_FOLDER [PART_OF_A_NAME...]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TARGETS = {"cpu": "moe_program", "opencl": "moe_opencl", "emucorex": "moe_emucorex"}


class Fault(NamedTuple):
    name: str
    file: str  # under backends/
    right: str
    wrong: str
    cases: str  # a filter that spares the time of other operations' cases

    @property
    def backend(self) -> str:
        return {"cpu": "cpu", "gpu": "emucorex"}.get(self.file.split("/")[0], "opencl")


# fmt: off
FAULTS = [
    Fault("a dropped tail row", "opencl/kernels/row_gemm.cl",
          "sum_line(i) < count;", "sum_line(i) < count - (count == TILE - 1);", "gemm/"),
    Fault("a clamp that hides NaN", "common/maths.h",
          "gate > limit ? limit : gate", "gate < limit ? gate : limit", "activation/,hard/"),
    Fault("no gradient at the limit", "common/maths.h",
          "*by_gate = gate > limit", "*by_gate = gate >= limit", "activation/,hard/"),
    Fault("truncation for rounding", "opencl/kernels/tensor.h",
          "(bits + 0x7fff + (bits >> 16 & 1)) >> 16", "bits >> 16", "combine/,hard/"),
    Fault("an unstable sort", "opencl/kernels/sort.cl",
          "expert && i < item_index()", "expert && i > item_index()", "plan/"),
    Fault("a write past the end", "opencl/kernels/move.cl",
          "(; column < end; column += ITEMS)\n        store_integer(rows",
          "(; column <= end; column += ITEMS)\n        store_integer(rows", "plan/"),
    Fault("a wrong tie", "gpu/routing/top_k.cu",
          "at = keys[i] > best ?", "at = keys[i] >= best ?", "route/"),
    Fault("a lost last bit", "gpu/routing/top_k.cu",
          "closest <= p.id_mask", "closest == 0", "route/"),
    Fault("a NaN that does not rank first", "gpu/routing/top_k.cu",
          "z[i] < least ? 0 : 1 << i", "z[i] >= least ? 1 << i : 0", "route/"),
    Fault("a missing zero", "gpu/gemm/add_parts.cu",
          "p.d_scale.store_slot(int(i), R(0));", "(void)0;", "experts/"),
    Fault("an overwritten gradient", "gpu/gemm/add_parts.cu",
          "if (p.accumulate)", "if (false)", "gemm/long"),
    Fault("a 32-bit offset", "gpu/rows/combine.cu",
          "const int64_t start =", "const int64_t start = (uint32_t(1) << 31) - 1 &", "huge/far"),
    Fault("a missing barrier", "gpu/rows/sums.cu",
          "= sum.total[i];\n    __syncthreads();", "= sum.total[i];", "gemm/"),
    Fault("a zero weight that multiplies", "cpu/kernels/combine.h",
          "if (weight != 0)\n            span_add(sum, weight, &desc->rows",
          "span_add(sum, weight, &desc->rows", "combine/,hard/"),
]
# fmt: on


def make(build: Path, target: str) -> None:
    command = ["cmake", "--build", str(build), "--target", target]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def first_failure(build: Path, fault: Fault) -> str | None:
    make(build, TARGETS[fault.backend])
    size = "large" if fault.cases.startswith("huge") else "normal"
    command = [str(build / "bin/moe"), "check", "--backend", fault.backend, "--size", size]
    with subprocess.Popen(
        [*command, "--filter", fault.cases],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "MOE_DRIVER_PATH": str(build / "tests/emulator")},
    ) as check:
        failure = next((line for line in check.stdout or [] if line.startswith("FAIL")), None)
        check.kill()
    # A program that no longer builds shows nothing about the cases.
    return None if failure is None or "gave status" in failure else failure.strip()


def main(folder: Path, names: list[str]) -> int:
    source, build = folder / "source", folder / "build"
    # The copies get new times, or the last run's last fault would stay built in.
    ignored = shutil.ignore_patterns(".*", "build*")
    shutil.copytree(ROOT, source, ignore=ignored, copy_function=shutil.copy, dirs_exist_ok=True)
    drivers = ["-DMOE_CUDA=OFF", "-DMOE_HIP=OFF", "-DMOE_COREX=OFF", "-DMOE_OPENCL=ON"]
    command = ["cmake", "-G", "Ninja", "-S", str(source), "-B", str(build), *drivers]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    make(build, "moe_program")
    missed = 0
    for fault in FAULTS:
        if names and not any(name in fault.name for name in names):
            continue
        file = source / "backends" / fault.file
        text = file.read_text()
        if text.count(fault.right) != 1:
            raise SystemExit(f"{fault.name}: {fault.file} has changed, so it cannot be planted")
        file.write_text(text.replace(fault.right, fault.wrong))
        failure = first_failure(build, fault)
        file.write_text(text)
        missed += failure is None
        print(f"{fault.name}: {failure or 'NOT FOUND'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
