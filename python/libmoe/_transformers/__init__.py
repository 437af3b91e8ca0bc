"""The transformers integration. Nothing here imports transformers, which is optional."""

from .patching import Changes, patch
from .registration import register_when_imported

__all__ = ["Changes", "patch", "register_when_imported"]
