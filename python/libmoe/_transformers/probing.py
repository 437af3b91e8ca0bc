"""What the probes share. A probe runs transformers' code beside ours, on a few made-up numbers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

SCALARS = (bool, int, float, str, type(None))


def origin(function: Any) -> str:
    """The qualified name of a function of transformers; for any other, nothing.

    Code is known by where it was defined, not by its owner's class: wrappers such as FSDP make
    subclasses, while a subclass that redefines a method must not be taken for the original.
    """
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return getattr(function, "__qualname__", "") if package == "transformers" else ""


def probe(function: Callable[[], Result]) -> Result | None:
    """The function's result, or None if it raises.

    It runs on a new thread, which has none of the caller's modes: no default device, autocast,
    tracing, inference mode or checkpointing. The caller's random numbers are left as they were.
    """

    def attempt() -> Result | None:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return function()
        except Exception:
            return None

    # These two are the whole process's. oneDNN may be allowed to round fp32 products to bf16.
    dtype, uses_onednn = torch.get_default_dtype(), torch.backends.mkldnn.enabled
    try:
        torch.set_default_dtype(torch.float32)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.mkldnn.enabled = uses_onednn
