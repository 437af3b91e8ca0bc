"""The `moe` program, which a wheel carries beside the library."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).with_name("moe"), ["moe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
