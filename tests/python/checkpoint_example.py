"""Holds docs/examples/checkpoint.c to what transformers computes from the same file.

usage: checkpoint_example.py PROGRAM [FOLDER]    by default, with a small Granite that it writes
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import tiny


def check(program, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        x = model.model.embed_tokens.weight[None, :4]
        want = model.model.layers[0].block_sparse_moe(x)[0]
    command = [program, Path(folder, "model.safetensors"), str(model.config.num_experts_per_tok)]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    got = torch.tensor([[*map(float, line.partition(":")[2].split())] for line in lines])
    in_bf16, in_int8 = ((y - want[:, :6]).norm() / want[:, :6].norm() for y in got.view(2, 4, 6))
    print(f"off by {in_bf16:.4f} in bf16, and by {in_int8:.4f} in int8")
    assert in_bf16 < 0.01 and in_int8 < 0.03 and in_int8 != in_bf16


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as own:
        if len(sys.argv) < 3:
            tiny.causal_model("granitemoe", intermediate_size=64).bfloat16().save_pretrained(own)
        check(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else own)
