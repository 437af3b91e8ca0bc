"""Runs clang-tidy on each source file of a configured build, on every core."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# A third of the analyser's usual steps for each function.
SHORTER_SEARCH = ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=75000")


def passes(entry: dict[str, str], analyse: bool) -> bool:
    # Given the build's own database, clang-tidy would read the file once for each of its targets.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps([entry]))
        command = ["clang-tidy-14", "--quiet", "-p", folder, entry["file"]]
        command += [] if analyse else ["--checks=-clang-analyzer-*"]
        if not entry["file"].endswith(".c"):  # no budget would get it through a kernel's paths
            command += [f"--extra-arg={word}" for word in SHORTER_SEARCH]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(entry["command"], result.stdout or result.stderr, sep="\n", flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    # A file is read once, or once for each device that the emulator makes of it. Generated ones do
    # not exist yet.
    readings = {
        (entry["file"], *re.findall(r"-DMOE_EMULATOR_\S+", entry["command"])): entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).exists()
    }
    entries = list(readings.values())
    # The analyser takes nearly all of the time, so of the shared kernels it gets one reading each,
    # and of Hopper's none.
    last = {entry["file"]: entry for entry in entries}
    analyse = [
        (entry is last[entry["file"]] or entry["file"].endswith(".cpp"))
        and "/sm90/" not in entry["file"]
        for entry in entries
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, entries, analyse)).count(False)
    print(f"clang-tidy: {len(readings)} readings, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
