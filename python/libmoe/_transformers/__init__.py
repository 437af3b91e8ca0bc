"""The transformers integration. Importing it does not import transformers, which is optional."""

from .loading import from_pretrained
from .merging import merge_adapters
from .patching import Changes, patch
from .registration import register_when_imported
from .replay import record_routing, replay_routing

__all__ = [
    "Changes",
    "from_pretrained",
    "merge_adapters",
    "patch",
    "record_routing",
    "register_when_imported",
    "replay_routing",
]
