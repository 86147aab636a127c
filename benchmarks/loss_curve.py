"""Fine-tune distilgpt2, dropout on, with no budget and at half of that run's peak.

    python benchmarks/loss_curve.py [--steps 50] [--batch-size 8] [--length 256] [--device cuda]

The text is the source of Python's own `argparse`. Both runs draw the same random numbers.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from compile_budget.aot.allocator import peak_bytes
from compile_budget.bench.models import pretrained
from compile_budget.units import MIB

MODEL = "distilbert/distilgpt2"


def train(model: Any, batches: torch.Tensor, **compile_arguments: Any) -> tuple[list[float], int]:
    """The losses, and the measured peak of the last step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    loss_of = torch.compile(lambda x: model(x, labels=x).loss, **compile_arguments)
    losses: list[float] = []

    def step() -> None:
        loss = loss_of(batches[len(losses)])
        loss.backward()
        losses.append(loss.item())

    torch.manual_seed(0)
    for index in range(len(batches)):
        peak = peak_bytes(step, batches.device) if index == len(batches) - 1 else step()
        optimizer.step()
        optimizer.zero_grad()
    assert peak is not None
    return losses, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(MODEL).encode(Path(argparse.__file__).read_text())
    )
    torch.manual_seed(0)
    starts = torch.randint(
        len(tokens) - arguments.length, (arguments.steps, arguments.batch_size, 1)
    )
    batches = tokens[starts + torch.arange(arguments.length)].to(arguments.device)
    model = pretrained(MODEL, None, None)[0].to(arguments.device).train()

    plain, plain_peak = train(copy.deepcopy(model), batches)
    options = {"peak_memory": plain_peak // 2, "on_miss": "error", "log_dir": None}
    ours, peak = train(model, batches, backend="budgeted", options=options)
    print(f"peak: {peak / MIB:.1f} MiB against {plain_peak / MIB:.1f} ({peak / plain_peak:.3f})")
    print(f"loss: {ours[0]:.4f} to {ours[-1]:.4f} against {plain[0]:.4f} to {plain[-1]:.4f}")
    print(f"worst ratio - 1: {max(abs(a / b - 1) for a, b in zip(ours, plain, strict=True)):.1e}")
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(plain), rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
