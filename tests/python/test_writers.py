"""Whole checkpoints from AutoRound and ModelOpt. `.ci/run writers` installs those and runs this."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import libmoe
import tiny
from stored import is_packed


@pytest.mark.parametrize(
    "format", ["auto_gptq", "auto_awq", "NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"]
)
def test_a_checkpoint_gives_its_writers_values(tmp_path, format):
    if not importlib.util.find_spec(package := "auto_round" if "auto" in format else "modelopt"):
        pytest.skip(f"needs {package}")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4}
    (plain := tiny.causal_model(**sizes).bfloat16()).save_pretrained(tmp_path / "plain")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path / "plain")
    program = Path(__file__).with_name("writers.py")
    subprocess.run([sys.executable, program, "plain", "out", format], cwd=tmp_path, check=True)
    (values,) = tmp_path.rglob("values.pt")

    model, tokens = libmoe.from_pretrained(values.parent, dtype=torch.float32), tiny.tokens()
    assert is_packed(model) == [True] * 4
    options = {"config": plain.config, "dtype": torch.float32, "experts_implementation": "eager"}
    eager = type(plain).from_pretrained(None, state_dict=torch.load(values), **options)
    tiny.assert_same_tensors(*({"logits": each(tokens).logits} for each in (model, eager)))
    torch.testing.assert_close(model.dequantize().state_dict(), eager.state_dict(), rtol=0, atol=0)
    tiny.assert_same_tensors(eager.state_dict(), plain.float().state_dict(), 0.13)
