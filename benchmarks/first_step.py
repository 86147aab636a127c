"""How long the first step of Llama 3.2 3B takes on CUDA, in a new process with empty caches."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import results
from benchmarks.real_size import LLAMA_3B, Job, built, step_of
from compile_budget.units import GIB

JOB, ROUNDS, PLAIN = Job(LLAMA_3B, (2, 4096)), 3, "plain compile"
SETUPS = {
    PLAIN: None,
    "ours, 11 GiB": {"peak_memory": "11GiB"},
    "ours, 7 GiB": {"peak_memory": "7GiB"},
}


def first_step(options: dict[str, Any] | None) -> tuple[float, int]:
    """Its seconds and its peak."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        model, batch = built(JOB)
        ours = {"backend": "budgeted", "options": options | {"log_dir": folder}} if options else {}
        torch.cuda.reset_peak_memory_stats()
        held, start = torch.cuda.memory_allocated(), time.perf_counter()
        step_of(JOB, torch.compile(lambda: model(**batch).loss, **ours))()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() - held


def measure(_: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as one:
        runs = np.reshape([*one.map(first_step, [*SETUPS.values()] * ROUNDS)], (ROUNDS, -1, 2))
    seconds, peaks = runs.T
    rows = [
        {
            "set-up": name,
            "peak, GiB": f"{peak.max() / GIB:.2f}",
            "seconds": f"{np.median(each):.0f}",
            "ratio to plain compile": results.with_range(each / seconds[0]),
        }
        for name, each, peak in zip(SETUPS, seconds, peaks, strict=True)
    ]
    results.store("tables", "first-step", rows, "cuda")
