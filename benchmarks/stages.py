"""What a backward in stages spares on a CPU, and what its stages cost."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import compile_budget
from benchmarks import results
from compile_budget.device import device_at
from compile_budget.tools.bench.measure import interleaved_seconds
from compile_budget.tools.bench.workloads import Sizing, Workload, find
from compile_budget.units import MIB

LAYERS, WIDTH, ROUNDS = 16, 512, 400
VIT = "hf:google/vit-base-patch16-224"


def stack(batch_size: int = 8) -> tuple[nn.Module, torch.Tensor]:
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
    return nn.Sequential(*layers), torch.randn(batch_size, WIDTH)


def budgeted(model: nn.Module, **options: Any) -> Any:
    return torch.compile(model, backend="budgeted", options={"log_dir": None, **options})


def update_in_hooks(model: nn.Module) -> None:
    optimizers = {p: torch.optim.AdamW([p], fused=True) for p in model.parameters()}

    def update(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)


def later_peak(workload: Workload, forward: Callable[..., Any]) -> int:
    """Gradients are not cleared, so without hooks it is a further micro-batch."""
    for _ in range(2):
        workload.step(forward)
    return device_at(workload.device).peak_bytes(lambda: workload.step(forward))


def memory_rows() -> results.Rows:
    layers, vit = (find(each, Sizing(None, None, None, None))() for each in (stack, VIT))
    update_in_hooks(vit.model)
    rows = []
    for name, workload in (("a second micro-batch", layers), ("vit-base with hooks", vit)):
        model = workload.model
        eager, plain = (later_peak(workload, each) for each in (model, torch.compile(model)))
        ours = budgeted(model)
        if workload is vit:
            compile_budget.plan_step(lambda ours=ours: vit.step(ours), plain // 2)
        peaks = {"eager": eager, "plain compile": plain, "ours": later_peak(workload, ours)}
        rows.append({"step": name} | {key: f"{peak / MIB:.1f}" for key, peak in peaks.items()})
    return rows


def time_row(batch_size: int, log_dir: str) -> dict[str, str]:
    """Each step starts without gradients, so the stages have nothing to gain."""
    workload = find(stack, Sizing(batch_size, None, None, None))()
    shared = {id(parameter): parameter for parameter in workload.model.parameters()}
    tightest = (LAYERS + 1.5) * WIDTH * WIDTH * 4 + (LAYERS + 2) * batch_size * WIDTH * 4
    forwards = {}
    for name, limit in (("one", "1GiB"), ("one again", "1GiB"), (str(batch_size), tightest)):
        model = copy.deepcopy(workload.model, dict(shared))
        forwards[name] = forward = budgeted(model, name=name, log_dir=log_dir)
        compile_budget.plan_step(lambda f=forward: [workload.step(f) for _ in range(2)], limit)
    for forward in forwards.values():  # After all the planning, which drops compiled code.
        for _ in range(3):
            workload.step(forward)
    seconds = interleaved_seconds(workload, forwards, ROUNDS)

    def ratio(name: str) -> str:
        low, median, high = np.percentile(np.divide(seconds[name], seconds["one"]), [25, 50, 75])
        return f"{median:.3f} ({low:.3f}-{high:.3f})"

    return {
        "batch": str(batch_size),
        "step": f"{np.median(seconds['one']) * 1e3:.0f} ms",
        "stages": str(pd.read_parquet(f"{log_dir}/hand_overs").query("is_planned")["stage"].max()),
        "in stages": ratio(str(batch_size)),
        "one stage, against itself": ratio("one again"),
    }


def measure(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    rows = []
    for batch_size in (8, 256):
        with tempfile.TemporaryDirectory() as log_dir:
            rows.append(time_row(batch_size, log_dir))
    results.store("tables", "stages-time", rows)
    results.store("tables", "stages-memory", memory_rows())
