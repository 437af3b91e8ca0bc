"""The transformers integration. Importing it does not import transformers, which is optional."""

from .loading import from_pretrained
from .patching import Changes, patch
from .registration import register_when_imported
from .replay import record_routing, replay_routing

__all__ = [
    "Changes",
    "from_pretrained",
    "patch",
    "record_routing",
    "register_when_imported",
    "replay_routing",
]
