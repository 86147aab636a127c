"""What a real vocabulary costs: distilgpt2's peak, by what becomes of its logits."""

import argparse
from typing import Any

import torch

from benchmarks import results
from benchmarks.frontier import DISTILGPT2, load
from compile_budget.backend import Backend
from compile_budget.codegen.compilers import stock_backend
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import resolve
from compile_budget.device import device_at
from compile_budget.tools.bench.compiling import checkpointed, compiled
from compile_budget.tools.bench.gradients import GradientCheck, worst_difference
from compile_budget.tools.bench.measure import step_peak
from compile_budget.units import MIB


def measure(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    workload = load(DISTILGPT2, arguments.device)
    model, check, plain = workload.model, GradientCheck(workload), stock_backend(1.0, "inductor")
    setups = {
        "plain": (model, plain),
        "checkpoint": (checkpointed(model), plain),
        "ours, lowest": (model, Backend(resolve({"activation_memory_budget": 0, "log_dir": None}))),
    }
    outcomes = []  # plain compile's, and the latest

    def row(name: str, model: Any, backend: Any) -> dict[str, str]:
        whole = compiled(model, backend)
        loss_only = torch.compile(lambda **x: model(**x).loss, backend=backend, dynamic=False)
        outcomes[1:] = [check.run(loss_only)]
        errors = [
            worst_difference(each, outcomes[0])[0] for each in (outcomes[-1], check.run(whole))
        ]
        dropped = device_at(workload.device).peak_bytes(
            lambda: whole(**workload.kwargs).loss.backward()
        )
        return {
            "set-up": name,
            "logits held": f"{step_peak(workload, whole) / MIB:.1f}",
            "logits dropped": f"{dropped / MIB:.1f}",
            "only the loss returned": f"{step_peak(workload, loss_only) / MIB:.1f}",
            "gradient error": f"{max(errors):.0e}" if max(errors) else "0",
        }

    with many_variants():
        rows = [row(name, *setup) for name, setup in setups.items()]
    results.store("tables", "logits", rows, arguments.device)
