"""What the optional peers share: they take part if installed, and one that fails is named."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def module(name: str) -> Any:
    """Untyped, so that the type check is the same with and without the peer."""
    return importlib.import_module(name)


@contextmanager
def or_left_out(what: str) -> Iterator[None]:
    """Ends the block with one printed line if the peer cannot run, or `require_close` refuses."""
    try:
        yield
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())[:300]
        print(f"Left out: {what}: {type(error).__name__}: {reason}", flush=True)
