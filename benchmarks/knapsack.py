"""Time and peak RAM of our knapsack solvers beside PyTorch's.

RAM is measured in a fresh process, as its peak resident size above its size at the start (Linux
only). Time is taken in interleaved rounds in one process.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import results
from compile_budget import solve_knapsack
from compile_budget.config.options import HIRSCHBERG, KNAPSACKS

COLUMNS = 10_000
ROUNDS = 3


def instance(items: int, columns: int) -> tuple[list[int], list[int], int]:
    """About half of the total weight fits."""
    generator = np.random.default_rng(items)
    weights = generator.integers(1, max(4 * columns // items, 3), items)
    return weights.tolist(), generator.integers(1, 10**6, items).tolist(), columns


def solve(solver: str, weights: list[int], values: list[int], capacity: int) -> list[int]:
    if not solver.startswith("torch:"):
        return solve_knapsack(weights, values, capacity, solver)
    from torch._functorch._activation_checkpointing import knapsack

    name = solver.removeprefix("torch:")
    function = getattr(knapsack, name if name == HIRSCHBERG else f"{name}_knapsack")
    # PyTorch's grid has 10,000 columns per unit of capacity.
    return function([weight / COLUMNS for weight in weights], values, capacity / COLUMNS)[1]


def ram_mib(solver: str, items: int, columns: int) -> float:
    problem = instance(items, columns)
    solve(solver, *instance(20, 100))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the recorded peak.
    start = psutil.Process().memory_info().rss
    solve(solver, *problem)
    return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - start, 0) / 2**20


def rows(items: int, columns: int, solvers: tuple[str, ...], rounds: int) -> Iterator[dict]:
    weights, values, capacity = problem = instance(items, columns)
    seconds: dict[str, list[float]] = {solver: [] for solver in solvers}
    chosen = {}
    for _ in range(rounds):
        for solver in solvers:
            start = time.perf_counter()
            chosen[solver] = solve(solver, *problem)
            seconds[solver].append(time.perf_counter() - start)
    best = sum(values[index] for index in chosen[HIRSCHBERG])
    for solver in solvers:
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            ram = pool.apply(ram_mib, (solver, items, columns))
        ratios = np.divide(seconds[solver], seconds[HIRSCHBERG])
        value = sum(values[index] for index in chosen[solver]) / best
        excess = max(sum(weights[index] for index in chosen[solver]) / capacity - 1, 0)
        yield {
            "items": f"{items:,}",
            "columns": f"{columns:,}",
            "solver": solver.replace(HIRSCHBERG, "hirschberg"),
            "ms": f"{statistics.median(seconds[solver]) * 1e3:.1f}",
            "time / our hirschberg's": results.with_range(ratios),
            "RAM, MiB": f"{ram:.1f}",
            "value": f"{value:.4f}",
            "over": f"{excess:.1%}",
        }


def measure(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["torch._functorch._activation_checkpointing.knapsack"])
    for solver in KNAPSACKS:
        solve(solver, *instance(20, 100))
    # Both integer programs are too slow for the most items.
    quick = tuple(solver for solver in KNAPSACKS if "ilp" not in solver)
    table = [
        *rows(50, COLUMNS, KNAPSACKS, ROUNDS),
        *rows(2000, COLUMNS, KNAPSACKS, ROUNDS),
        *rows(20_000, COLUMNS, quick, 1),
        *rows(2000, 1_000_000, (HIRSCHBERG,), 1),
    ]
    results.store("tables", "knapsack", table)
