"""Fine-tune distilgpt2, dropout on, with no budget and at half of that run's peak.

The text is the source of Python's own `argparse`. Both runs draw the same random numbers.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks import results
from compile_budget.device import device_at
from compile_budget.tools.bench.models import pretrained
from compile_budget.units import MIB

MODEL = "distilbert/distilgpt2"
STEPS, BATCH_SIZE, LENGTH = 50, 2, 512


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
        peak = device_at(batch.device).peak_bytes(lambda: self.loss_of(batch).backward())
        self.optimizer.zero_grad()
        return peak


def measure(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    device = arguments.device or "cpu"
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(MODEL).encode(Path(argparse.__file__).read_text())
    )
    torch.manual_seed(0)
    starts = torch.randint(len(tokens) - LENGTH, (STEPS, BATCH_SIZE, 1))
    batches = tokens[starts + torch.arange(LENGTH)].to(device)
    model = pretrained(MODEL, None, None)[0].to(device).train()

    plain = Run(copy.deepcopy(model))
    plain.step(batches[0])
    plain_peak = plain.peak(batches[0])
    options = {"peak_memory": plain_peak // 2, "on_miss": "error", "log_dir": None}
    ours = Run(model, backend="budgeted", options=options)
    ours.step(batches[0])
    peak = ours.peak(batches[0])
    for batch in batches[1:]:
        for run in (plain, ours):
            run.step(batch)
    given, wanted = torch.tensor([ours.losses, plain.losses], dtype=torch.float64)
    row = {
        "measured peak, plain": f"{plain_peak / MIB:.1f} MiB",
        "measured peak, budgeted": f"{peak / MIB:.1f} MiB",
        "first and last loss": f"{ours.losses[0]:.3f}, {ours.losses[-1]:.3f}",
        "largest relative difference in the losses": f"{(given / wanted - 1).abs().max():.1e}",
    }
    results.store("tables", "losses", [row], device)
