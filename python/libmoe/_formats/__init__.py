"""A class for each quantised format: its tensors, its values, and its `moe_projection`."""

from .fp8 import Fp8
from .gguf import Gguf
from .integers import Int4, Int8
from .mxfp4 import Mxfp4
from .nvfp4 import Nvfp4
from .quantise import quantize
from .quantised import Projection, Quantised

__all__ = ["Fp8", "Gguf", "Int4", "Int8", "Mxfp4", "Nvfp4", "Projection", "Quantised", "quantize"]
