"""Runs the examples in the manual."""

import re
from pathlib import Path
from types import SimpleNamespace

DOCS = Path(__file__).resolve().parents[2] / "docs"


def run_examples(page, **names):
    """Runs a page's Python blocks in order, given `names`, and returns what they define."""
    text = (DOCS / page).read_text()
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that errors name the right line
        exec(compile(padding + block[1], str(DOCS / page), "exec"), names)
    return SimpleNamespace(**names)
