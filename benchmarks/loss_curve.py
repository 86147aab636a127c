"""Fine-tune distilgpt2, dropout on, with no budget and at half of that run's peak.

    python benchmarks/loss_curve.py [--steps 50] [--batch-size 2] [--length 512] [--device cuda]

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


class Run:
    def __init__(self, model: Any, **compile_arguments: Any) -> None:
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        self.loss_of = torch.compile(lambda x: model(x, labels=x).loss, **compile_arguments)
        self.losses: list[float] = []

    def step(self, batch: torch.Tensor) -> None:
        torch.manual_seed(len(self.losses))
        loss = self.loss_of(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def peak(self, batch: torch.Tensor) -> int:
        peak = peak_bytes(lambda: self.loss_of(batch).backward(), batch.device)
        self.optimizer.zero_grad()
        return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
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

    plain = Run(copy.deepcopy(model))
    plain.step(batches[0])
    plain_peak = plain.peak(batches[0])
    options = {"peak_memory": plain_peak // 2, "on_miss": "error", "log_dir": None}
    ours = Run(model, backend="budgeted", options=options)
    ours.step(batches[0])
    peak = ours.peak(batches[0])
    print(f"peak: {peak / MIB:.1f} MiB against {plain_peak / MIB:.1f}", flush=True)
    for batch in batches[1:]:
        for run in (plain, ours):
            run.step(batch)
        print(f"loss: {ours.losses[-1]:.6f} against {plain.losses[-1]:.6f}", flush=True)
    given, wanted = torch.tensor([ours.losses, plain.losses], dtype=torch.float64)
    print(f"largest relative difference: {(given / wanted - 1).abs().max():.1e}")
    torch.testing.assert_close(given, wanted, rtol=1e-4, atol=0)
    assert peak <= plain_peak // 2


if __name__ == "__main__":
    main()
