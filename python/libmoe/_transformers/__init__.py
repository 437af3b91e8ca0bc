"""The transformers integration. Importing it does not import transformers, which is optional."""

from .loading import from_pretrained
from .patching import Changes, patch
from .registration import register_when_imported

__all__ = ["Changes", "from_pretrained", "patch", "register_when_imported"]
