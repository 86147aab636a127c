"""Llama 3.1 8B with LoRA on one long sequence, beside the recipe that experts write by hand."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import pandas as pd
import torch

from benchmarks import by_hand, results
from benchmarks.flops import FlopCounter
from benchmarks.real_size import LLAMA_8B, Job, built, step_of
from benchmarks.whole_steps import total_of
from compile_budget.units import GIB

LENGTH = 65536


class Setup(NamedTuple):
    total_gib: float | None  # our limit; None is by hand
    has_host: bool = False
    length: int = LENGTH
    is_dynamic: bool = False


SETUPS = {
    "by hand": Setup(None),
    "ours, at that peak": Setup(40.4),
    "ours": Setup(30),
    "ours, dynamic length": Setup(30, is_dynamic=True),
    "by hand, with the host": Setup(None, has_host=True),
    "ours, with the host": Setup(22.5, has_host=True),
    "ours, with the host, in 80 GB": Setup(80e9 / GIB, has_host=True, length=589_824),
}


def our_loss(setup: Setup, model: Any, log: str) -> Callable[[torch.Tensor], torch.Tensor]:
    state = 2 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    # cuBLAS's workspaces and the rounding of the optimizer's state come on top of the limit.
    limit = int((setup.total_gib - 0.1) * GIB) - torch.cuda.memory_allocated() - state
    host = 64 * GIB * setup.length // LENGTH * setup.has_host
    options = {"peak_memory": limit, "host_memory": host, "log_dir": log}
    return torch.compile(lambda x: model(x, labels=x).loss, backend="budgeted", options=options)


def figures_of(setup: Setup, layers: int | None = None) -> dict[str, float]:
    job = Job(LLAMA_8B, (1, setup.length), has_lora=True)
    model, batch = built(job, layers)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    with tempfile.TemporaryDirectory() as log:
        loss = our_loss(setup, model, log) if setup.total_gib else by_hand.patched(model)
        around = nullcontext()
        if setup.has_host and not setup.total_gib:
            around = by_hand.block_inputs_on_the_host(model.config.hidden_size)

        def step(ids: torch.Tensor = batch["input_ids"]) -> None:
            step_of(job, lambda: _inside(around, loss, ids))()
            optimizer.step()
            optimizer.zero_grad()

        if setup.is_dynamic:
            torch._dynamo.maybe_mark_dynamic(batch["input_ids"], 1)
        shorter = batch["input_ids"].new_zeros(1, setup.length // 4)
        figures = {"total": total_of(step, step, *[lambda: step(shorter)] * setup.is_dynamic)}
        with FlopCounter() as counter:
            step()
        if setup.total_gib:
            figures["needed"] = pd.read_parquet(f"{log}/graphs")["flops"].max()
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
    return figures | {"flops": counter.flops, "pinned": pinned}


def _inside(context: Any, function: Callable[..., Any], *args: Any) -> Any:
    with context:
        return function(*args)


def measure(arguments: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        started = {name: pool.submit(figures_of, SETUPS[name]) for name in reversed(SETUPS)}
        found = {name: future.result() for name, future in started.items()}
    rows = []
    for name, setup in SETUPS.items():
        figures = found[name]
        needed = figures.get("needed", found["ours"]["needed"])
        rows.append(
            {"set-up": name, "tokens": f"{setup.length:,}"}
            | {"limit": f"{setup.total_gib:.2f}" if setup.total_gib else ""}
            | {"allocated": f"{figures['total'] / GIB:.2f}"}
            | {"pinned": f"{figures['pinned'] / GIB:.0f}" if setup.total_gib else ""}
            | {"FLOPs repeated": f"{figures['flops'] / needed - 1:.1%}"}
        )
    results.store("tables", "long-context", rows, "cuda")
