"""The one line against gradient checkpointing, with the limit at the most that this allocates.

Checkpointing's own gaps between blocks are left out of that limit, and ours count against it.
Weights are random, so this is for the null driver.
"""

import argparse
import contextlib
import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch

import compile_budget
from benchmarks import results
from benchmarks.architectures import ARCHITECTURES, Architecture, set_checkpoints
from benchmarks.flops import FlopCounter
from compile_budget.units import GIB

# The first shows what lies outside the blocks, and each of the next three may get a plan.
_STEPS_TO_SETTLE = 4


class Figures(NamedTuple):
    allocated: int  # at most, in any step
    reserved: int
    flops: int  # of a settled step


def figures_of(
    architecture: Architecture, has_checkpoints: bool, limit: int | None = None, **options: Any
) -> Figures:
    gc.collect()
    with torch.device("cuda"):
        model = architecture.build().train()
    if architecture.dtype:
        torch.nn.Module.to(model, architecture.dtype)
    if has_checkpoints:
        set_checkpoints(model)
    step = _step_of(architecture, model)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    options = {"device_memory": limit, "log_dir": None} | options
    with compile_budget.enable(**options) if limit else contextlib.nullcontext():
        for _ in range(_STEPS_TO_SETTLE if limit else 1):
            step()
        # Under any dispatch mode, a checkpoint is taken for a selective one and left alone.
        unseen = mock.patch("compile_budget.integrations.model.has_dispatch_modes", bool)
        with FlopCounter() as counter, unseen:
            step()
    return Figures(
        torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), counter.flops
    )


def _step_of(architecture: Architecture, model: Any) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, architecture.dtype is not torch.bfloat16):
            loss = architecture.loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def row_of(name: str) -> dict[str, str]:
    theirs = figures_of(ARCHITECTURES[name], has_checkpoints=True)
    row = {"model": name, "limit, GiB": f"{theirs.allocated / GIB:.2f}"}
    for label, has_checkpoints in (("on", True), ("off", False)):
        try:
            ours = figures_of(ARCHITECTURES[name], has_checkpoints, theirs.allocated)
        except torch.OutOfMemoryError:
            row |= {f"{label}: reserved": "ran out", f"{label}: FLOPs": ""}
            continue
        row[f"{label}: reserved"] = f"{ours.reserved / theirs.allocated:.2f}"
        row[f"{label}: FLOPs"] = f"{ours.flops / theirs.flops:.2f}"
    print(row, flush=True)
    return row


def measure(arguments: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    # What one model leaves in the allocator would count against the next.
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        results.store("tables", "never-worse", [*pool.map(row_of, ARCHITECTURES)], "cuda")
