"""`tune` from start to end: load, search, write the choice, and say what was found."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from compile_budget.capture.signature import fingerprint_of
from compile_budget.config.environment import from_environment
from compile_budget.config.options import LIMITS, PEAK, SOLVERS, resolve
from compile_budget.config.settings import layered
from compile_budget.config.tuned import (
    FILE_NAME,
    PLAN_OPTIONS,
    Tuned,
    entry_to_update,
    read_entries,
    write_entry,
)
from compile_budget.device.meter import cards
from compile_budget.diagnostics.reporting import quiet
from compile_budget.errors import BudgetError, UsageError
from compile_budget.runtime.steps import spread_over
from compile_budget.tools import tables
from compile_budget.tools.bench.measure import is_out_of_memory
from compile_budget.tools.bench.workloads import DefaultLoss, Sizing, Workload, find, left_as_found
from compile_budget.tools.search import Search, SearchSpec, profile_of, search
from compile_budget.tools.terminal import console
from compile_budget.units import format_bytes

logger = logging.getLogger(__name__)
LARGEST_BATCH = 1 << 24
_MOST_GROWTH = 16
_GUESSES_BEFORE_HALVING = 6


@dataclass(frozen=True)
class Tuning:
    """What `tune` chose. The peak and the time are measured."""

    solver: str
    peak_bytes: int
    step_seconds: float
    max_batch: int | None


@dataclass(frozen=True)
class Wishes:
    solvers: Sequence[str] = ()
    max_batch: bool = False
    per_block: bool = False
    rounds: int = 11


def tune(source: Any, given: Mapping[str, Any], sizing: Sizing, wishes: Wishes) -> Tuning:
    """`given` holds backend options, with `peak_memory` as the user wrote it."""
    with torch.random.fork_rng(cards()):
        return _tune(source, given, sizing, wishes)


def _tune(source: Any, given: Mapping[str, Any], sizing: Sizing, wishes: Wishes) -> Tuning:
    path, out = Path(FILE_NAME).absolute(), console()
    entries, stated = read_entries(path), layered(given, from_environment())
    solvers = wishes.solvers or ([resolve(stated).solver] if "solver" in stated else SOLVERS)
    if wishes.max_batch:
        find(source, replace(sizing, batch_size=1))
    workload = find(source, sizing)()
    model, fingerprint = type(workload.model).__name__, fingerprint_of(workload.model)
    # Functions and models have no name that tells them apart.
    spec = source if isinstance(source, str) else ""
    entry = entry_to_update(entries, model, fingerprint, spec)
    kept = {
        key: value for key, value in (entry.options if entry else {}).items() if key not in LIMITS
    }
    options = resolve(layered(stated, kept, {"name": workload.name}))
    progress = Console(stderr=True)
    request = SearchSpec(
        options,
        list(dict.fromkeys(solvers)),
        wishes.per_block,
        wishes.rounds,
        announce=lambda text: progress.out(f"[tune] {text}", highlight=False),
    )

    with quiet():
        batch = None
        if wishes.max_batch:
            first = sizing.batch_size or next((len(x) for x in workload.tensors if x.ndim), 1)
            del workload

            def load(size: int) -> Workload:
                return find(source, replace(sizing, batch_size=size))()

            batch = max(
                largest_batch(lambda n: _lowest_peak(load, n, request), request.limit, first), 1
            )
            workload = load(batch)
        with left_as_found(workload):
            found = search(workload, request)

    tables.print_search(out, workload, found)
    winner = found.winner
    if winner is None or winner.spread is None:
        raise BudgetError(_why_nothing_fits(found, request.limit))
    options = replace(options, solver=winner.row["solver"])
    chosen = {name: getattr(options, name) for name in PLAN_OPTIONS}
    others = ("mode", "save", "recompute", "host_memory", "lazy_outputs")
    written = chosen | {name: getattr(options, name) for name in others if given.get(name)}
    if isinstance(given["peak_memory"], str):
        written["peak_memory"] = given["peak_memory"]
    tuned = Tuned(spec, chosen, winner.spread.limit)
    label = write_entry(path, model, fingerprint, written, tuned)
    if isinstance(workload.loss_fn, DefaultLoss) and workload.loss_fn.took_a_mean:
        logger.warning(
            "%s has no loss, so the mean of its output stood in. Your own loss may need more "
            "memory: give it as (model, inputs, loss_fn).",
            workload.name,
        )
    if batch is not None:
        out.out(f"The largest batch that fits is {batch}.")
    out.out(
        f"Chose {options.solver}, and wrote it to [models.{label}] in {path}.\n"
        f"In this folder, compiling {'its blocks' if wishes.per_block else 'the model'} with "
        'backend="budgeted" now uses it.'
    )
    return Tuning(options.solver, winner.row["peak_bytes"], winner.row["step_seconds"], batch)


def _lowest_peak(load: Callable[[int], Workload], size: int, request: SearchSpec) -> float:
    request.announce(f"tracing a batch of {size}")
    # No solver goes lower than `peak`, and simulating the others takes longer than it does.
    solvers = [PEAK] if PEAK in request.solvers else request.solvers
    try:
        workload = load(size)
        with left_as_found(workload):
            profile = profile_of(workload, replace(request, solvers=solvers))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return math.inf
    return float(min(spread_over(profile, 0, s).row["predicted_peak_bytes"] for s in solvers))


def _why_nothing_fits(found: Search, limit: int) -> str:
    if found.trials:
        cause = "No measured plan both kept to the limit and gave the right gradients."
    else:
        lowest = format_bytes(found.simulated[0].row["predicted_peak_bytes"], round_up=True)
        cause = f"No plan fits {format_bytes(limit)}. The lowest predicted peak is {lowest}."
    return f"{cause} Raise the limit or use a smaller batch. {FILE_NAME} was not changed."


def largest_batch(lowest_peak: Callable[[int], float], limit: int, first: int) -> int:
    """0 if none fits. `lowest_peak` is infinite for a batch that runs out of memory.

    Each call of it costs a compile, and the peak is close to linear in the batch size, so the
    search draws a line through its last two figures before it falls back on halving.
    """
    fitting, failing = 0, LARGEST_BATCH + 1
    points: list[tuple[int, float]] = [(0, 0.0)]
    size, guesses = first, 0
    while True:
        peak = lowest_peak(size)
        fitting, failing = (size, failing) if peak <= limit else (fitting, size)
        if fitting == LARGEST_BATCH:
            raise UsageError(
                f"Even a batch of {LARGEST_BATCH:,} fits. Make the workload's inputs follow its "
                "batch_size argument, or leave out --max-batch."
            )
        if failing - fitting == 1:
            return fitting
        guesses += failing <= LARGEST_BATCH
        before, peak_before = points[-1]
        slope = (peak - peak_before) / (size - before)
        if math.isfinite(peak):
            points.append((size, peak))
        if 0 < slope < math.inf and guesses <= _GUESSES_BEFORE_HALVING:
            size += math.floor((limit - peak) / slope)
        else:
            size = (fitting + failing) // 2
        size = min(max(size, fitting + 1), failing - 1, max(fitting, first) * _MOST_GROWTH)
