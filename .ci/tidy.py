"""Runs clang-tidy once on each source file of a configured build, on every core."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(build: Path) -> int:
    # A file that several targets compile would otherwise be checked once for each. Generated ones
    # do not exist yet.
    database = build / "compile_commands.json"
    entries = json.loads(database.read_text())
    commands = {entry["file"]: entry for entry in entries if Path(entry["file"]).exists()}
    database.write_text(json.dumps(list(commands.values())))

    def passes(file: str) -> bool:
        command = ["clang-tidy-14", "--quiet", "-p", str(build), file]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, commands)).count(False)
    print(f"clang-tidy: {len(commands)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
