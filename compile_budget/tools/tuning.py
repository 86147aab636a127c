"""Implement `tune`: load the workload, search, write the choice, and print what was found."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from compile_budget.capture.signature import fingerprint_of
from compile_budget.config.environment import from_environment
from compile_budget.config.options import AUTO, LIMITS, SOLVERS, resolve
from compile_budget.config.settings import layered
from compile_budget.config.tuned import (
    FILE_NAME,
    PLAN_OPTIONS,
    Tuned,
    entry_to_update,
    read_entries,
    write_entry,
)
from compile_budget.device.meter import gpus
from compile_budget.diagnostics.reporting import quiet
from compile_budget.errors import BudgetError
from compile_budget.tools import tables
from compile_budget.tools.bench.workloads import DefaultLoss, Sizing, Workload, find, left_as_found
from compile_budget.tools.largest import LARGEST, LargestSizeSearch
from compile_budget.tools.resident import device_limit, room_for_a_step
from compile_budget.tools.search import Search, SearchSpec, search
from compile_budget.tools.terminal import console
from compile_budget.units import format_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """The setting that `tune` chose. The peak and the time are measured."""

    solver: str
    peak_bytes: int
    step_seconds: float
    max_batch: int | None
    max_length: int | None = None


@dataclass(frozen=True)
class SearchOptions:
    """The flags that steer `tune`. Empty `solvers` means the configured solver, or else all."""

    solvers: Sequence[str] = ()
    max_batch: bool = False
    per_block: bool = False
    rounds: int = 11  # timed steps for each plan; more give steadier quartiles but take longer
    max_length: bool = False


def tune(source: Any, given: Mapping[str, Any], sizing: Sizing, flags: SearchOptions) -> Tuning:
    """Find the fastest setting that fits, write it to compile_budget.toml, and return it.

    `source` is a workload as `workloads.find` takes it. `given` holds backend options, with the
    limit as the user wrote it. Raise `BudgetError` if nothing fits.
    """
    with torch.random.fork_rng(gpus()):
        return _tune(source, given, sizing, flags)


def _tune(source: Any, given: Mapping[str, Any], sizing: Sizing, flags: SearchOptions) -> Tuning:
    path, out = Path(FILE_NAME).absolute(), console()
    entries, stated = read_entries(path), layered(given, from_environment())
    solvers = flags.solvers or ([resolve(stated).solver] if "solver" in stated else SOLVERS)
    if flags.max_batch or flags.max_length:
        # Fail early if the workload does not take that size as an argument.
        find(
            source,
            replace(sizing, length=1) if flags.max_length else replace(sizing, batch_size=1),
        )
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
    device_bytes = device_limit(workload, options) if options.device_memory else None

    def limit_of(loaded: Workload) -> int:
        return options.peak_memory or max(room_for_a_step(loaded, device_bytes or 0), 1)

    request = SearchSpec(
        options.limited_to(limit_of(workload)),
        list(dict.fromkeys(solvers)),
        flags.per_block,
        flags.rounds,
        announce=lambda text: progress.out(f"[tune] {text}", highlight=False),
        counts_inputs=device_bytes is not None,
    )

    with quiet():
        size = profile = None
        if flags.max_batch or flags.max_length:
            largest = LargestSizeSearch(source, sizing, flags.max_length, request, limit_of)
            first, most = _range_of(workload, sizing, flags.max_length)
            del workload
            size = largest.find(first, most)
            workload, profile = largest.at(size)
            fingerprint = fingerprint_of(workload.model)
            request = replace(request, options=options.limited_to(limit_of(workload)))
        with left_as_found(workload):
            found = search(workload, request, profile)

    tables.print_search(out, workload, found)
    winner = found.winner
    if winner is None or winner.spread is None:
        raise BudgetError(_why_nothing_fits(found, request.limit, device_bytes))
    planned = replace(request.options, solver=winner.row["solver"])
    chosen = {name: getattr(planned, name) for name in PLAN_OPTIONS}
    other_options = ("mode", "save", "recompute", "host_memory", "lazy_outputs")
    limit = "device_memory" if device_bytes else "peak_memory"
    written = {limit: given[limit] if isinstance(given[limit], str) else getattr(options, limit)}
    written |= {name: value for name, value in chosen.items() if name != "peak_memory"}
    written |= {
        name: getattr(options, name) for name in other_options if given.get(name) is not None
    }
    if str(given.get("host_memory")).strip().lower() == AUTO:  # The next host may have less.
        written["host_memory"] = AUTO
    tuned = Tuned(spec, chosen, winner.spread.limit)
    label = write_entry(path, model, fingerprint, written, tuned)
    if isinstance(workload.loss_fn, DefaultLoss) and workload.loss_fn.took_a_mean:
        logger.warning(
            "%s has no loss, so the mean of its output stood in. Your own loss may need more "
            "memory: give it as (model, inputs, loss_fn).",
            workload.name,
        )
    if size is not None:
        out.out(f"The largest {'length' if flags.max_length else 'batch'} that fits is {size}.")
    out.out(
        f"Chose {planned.solver}, and wrote it to [models.{label}] in {path}.\n"
        f"In this folder, compiling {'its blocks' if flags.per_block else 'the model'} with "
        'backend="budgeted" now uses it.'
    )
    sizes = (None, size) if flags.max_length else (size, None)
    return Tuning(planned.solver, winner.row["peak_bytes"], winner.row["step_seconds"], *sizes)


def _range_of(workload: Workload, sizing: Sizing, is_length: bool) -> tuple[int, int]:
    """Return the size to start from, and the largest size that the model can take."""
    if not is_length:
        return sizing.batch_size or next((len(x) for x in workload.tensors if x.ndim), 1), LARGEST
    lengths = (x.shape[1 if x.ndim < 4 else -1] for x in workload.tensors if x.ndim > 1)
    config = getattr(workload.model, "config", None) if workload.name.startswith("hf:") else None
    return sizing.length or next(lengths, 1), getattr(config, "max_position_embeddings", LARGEST)


def _why_nothing_fits(found: Search, limit: int, device_bytes: int | None) -> str:
    if found.trials:
        cause = "No measured plan both kept to the limit and gave the right gradients."
    else:
        lowest = format_bytes(found.simulated[0].row["predicted_peak_bytes"], round_up=True)
        left = (
            f", which device_memory {format_bytes(device_bytes)} leaves for the step"
            if device_bytes
            else ""
        )
        cause = f"No plan fits {format_bytes(limit)}{left}. The lowest predicted peak is {lowest}."
    return f"{cause} Raise the limit or use a smaller batch. {FILE_NAME} was not changed."
