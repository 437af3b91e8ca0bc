#!/usr/bin/env python3
"""Another name for `tools/compare cpu`."""

import sys

from comparison.cpu import main

main(sys.argv[1:])
