"""A window of a stored matrix, which is what a tensor-parallel rank reads."""

import math

import pytest
import torch

import foreign
from libmoe._transformers.checkpoints.formats import weights_in
from published import KINDS
from stored import FP8, fp8, mxfp4

OURS = {
    "fp8": lambda: (fp8((48, 96)), {**FP8, "weight_block_size": [48, 96]}),
    "fp4": lambda: (mxfp4, {}),
}


def check_windows(matrix, width):
    want = matrix.values("cpu", torch.float32)
    for rows, columns in [
        (slice(0, 256), slice(0, 768)),
        (slice(192, 256), slice(width, 2 * width)),
        (slice(5, 6), slice(700, 701)),
        (slice(61, 131), slice(33, 390)),
    ]:
        part, window = matrix.around((rows, columns))
        assert torch.equal(part.values("cpu", torch.float32)[window], want[rows, columns])
        assert part.codes.untyped_storage().data_ptr() == matrix.codes.untyped_storage().data_ptr()
    assert math.prod(matrix.around((slice(192, 256), slice(0, width)))[0].shape) == 64 * width


@pytest.mark.parametrize("kind", KINDS | OURS)
def test_it_has_the_values_of_the_whole(kind):
    encode, config = (KINDS | OURS)[kind]()
    weights = weights_in(encode("up.weight", torch.randn(256, 768))[0], config)
    check_windows(next(each for each in weights if each.name == "up.weight"), 384)


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q8_0", "MXFP4"])
def test_gguf(type):
    stored = pytest.importorskip("libmoe._transformers.checkpoints.gguf")
    data = foreign.gguf_blocks(type, torch.randn(256, 768), "cpu")[0].blocks
    check_windows(stored.GgufBlocks("up", ("up",), data, data[:, :0], (1, 1), type, 768), 256)
