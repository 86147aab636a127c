"""Llama 3.2 3B through whole optimizer steps, each held to a total by `plan_step`."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import pandas as pd
import torch

import compile_budget
from benchmarks import results
from benchmarks.real_size import LLAMA_3B, Job, built, step_of
from benchmarks.stages import update_in_hooks
from compile_budget.diagnostics.messages import extra_time_share
from compile_budget.units import GIB

FULL = Job(LLAMA_3B, (2, 4096))


class Loop(NamedTuple):
    total_gib: float
    micro_batches: int = 1
    has_hooks: bool = False


LOOPS = {
    "the usual loop": Loop(24.5),
    "two micro-batches": Loop(26.0, micro_batches=2),
    "updating in hooks": Loop(20.1, has_hooks=True),
}


def training(loop: Loop, model: Any, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    micro_batch, optimizer = step_of(FULL, loss), torch.optim.AdamW(model.parameters(), fused=True)
    if loop.has_hooks:
        update_in_hooks(model)

    def step() -> None:
        for _ in range(loop.micro_batches):
            micro_batch()
        optimizer.step()  # It skips what has no gradient.
        optimizer.zero_grad()

    return step


def total_of(*steps: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    for step in steps:
        step()
    return torch.cuda.max_memory_allocated()


def checkpointed(loop: Loop, layers: int | None = None) -> int:
    model, batch = built(FULL, layers)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    step = training(loop, model, lambda: model(**batch).loss)
    return total_of(step, step)


def planned(loop: Loop, layers: int | None = None) -> dict[str, Any]:
    """The total is the highest of three steps, those that plan and compile among them."""
    model, batch = built(FULL, layers)
    with tempfile.TemporaryDirectory() as log:
        options = {"log_dir": log}
        loss = torch.compile(lambda: model(**batch).loss, backend="budgeted", options=options)
        step = training(loop, model, loss)
        limit = int(loop.total_gib * GIB) - 3 * sum(p.nbytes for p in model.parameters())
        total = total_of(lambda: compile_budget.plan_step(step, limit), step, step)
        (row,) = pd.read_parquet(f"{log}/steps").to_dict("records")
        rewrites = pd.read_parquet(f"{log}/rewrites").set_index("rewrite")
    return {"total": total, "stages": max(rewrites["places"]["backward in stages"], 1)} | row


def measure(arguments: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        ours = {name: pool.submit(planned, loop) for name, loop in LOOPS.items()}
        eager = {name: pool.submit(checkpointed, loop) for name, loop in LOOPS.items()}
        rows = [
            {
                "loop": name,
                "eager, checkpointed": f"{eager[name].result() / GIB:.2f}",
                "our limit": f"{loop.total_gib:.2f}",
                "ours": f"{(found := ours[name].result())['total'] / GIB:.2f}",
                "stages": str(found["stages"]),
                "estimated extra time": f"{extra_time_share(found):.0%}",
            }
            for name, loop in LOOPS.items()
        ]
    results.store("tables", "whole-steps", rows, "cuda")
