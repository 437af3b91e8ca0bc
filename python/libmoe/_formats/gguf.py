"""The block formats of GGUF files."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._arguments import check_choice
from .quantised import Block, Projection, Quantised

TYPES = (
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
)


@dataclass(frozen=True, eq=False)
class Gguf(Quantised):
    """uint8 `blocks` [E, out, bytes] as a GGUF file holds them, and the name of their `type`: Q4_0,
    Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS or MXFP4."""

    blocks: Tensor
    type: str

    def _projection(self, name: str) -> Projection:
        check_choice(name + ".type", self.type, TYPES)
        kind = "gguf_mxfp4" if self.type == "MXFP4" else self.type.lower()
        return Projection(self._field(name, "blocks", torch.uint8), format=kind)

    def _block(self) -> Block:
        return 1, 256 if self.type.endswith(("_K", "_XS")) else 32

    def _values(self) -> Tensor:
        import gguf

        values = gguf.dequantize(self.blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.type])
        return torch.from_numpy(values).to(self.blocks.device)
