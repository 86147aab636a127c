"""Train a small Llama under a memory limit, on the bytes of this file.

python examples/train_llama.py
compile-budget compare examples/train_llama.py:workload
"""

from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def workload(batch_size: int = 8, length: int = 128) -> tuple[torch.nn.Module, dict[str, Any]]:
    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=128,
        intermediate_size=384,
        num_attention_heads=4,
        vocab_size=256,
        use_cache=False,
    )
    text = torch.tensor(list(Path(__file__).read_bytes()))
    tokens = text[torch.arange(batch_size * length) % len(text)].view(batch_size, length)
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def main() -> None:
    torch.manual_seed(0)
    model, batch = workload()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    compiled = torch.compile(model, backend="budgeted", options={"peak_memory": "20MiB"})
    for step in range(31):
        loss = compiled(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
