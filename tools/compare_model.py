#!/usr/bin/env python3
"""Another name for `tools/compare model`."""

import sys

from comparison.model import main

main(sys.argv[1:])
