"""Trains a small MoE language model twice from one start: in eager PyTorch, and on libmoe.

    python docs/examples/train.py [TEXT_FILE...]

The model reads bytes. With no files, it learns from libmoe's manual.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import libmoe

STEPS, BATCH, LENGTH = 200, 8, 64


def train(text: torch.Tensor, use_libmoe: bool) -> torch.Tensor:
    """Returns the loss at each step."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        moe_intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        output_router_logits=True,  # adds the load-balancing loss
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(text.device)
    if use_libmoe:
        print(libmoe.patch(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    windows, losses = text.unfold(0, LENGTH, 1), []
    for _ in range(STEPS):
        tokens = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main(files: list[Path], device: str) -> tuple[torch.Tensor, torch.Tensor]:
    files = files or sorted(Path(__file__).parents[1].glob("*.md"))
    text = torch.tensor(list(b"".join(file.read_bytes() for file in files)), device=device)
    eager, ours = train(text, use_libmoe=False), train(text, use_libmoe=True)
    print("step   eager  libmoe")
    for step in [*range(0, STEPS, 20), STEPS - 1]:
        print(f"{step + 1:4}  {eager[step]:.4f}  {ours[step]:.4f}")
    print(f"largest difference at any step: {(ours - eager).abs().max():.1e}")
    return eager, ours


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]], "cuda" if torch.cuda.is_available() else "cpu")
