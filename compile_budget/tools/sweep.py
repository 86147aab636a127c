"""Run `compare` over several workloads, with progress and a table for each."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from compile_budget.config.options import Options
from compile_budget.diagnostics.reporting import quiet
from compile_budget.errors import UsageError
from compile_budget.log import Row
from compile_budget.log.schema import BASELINES
from compile_budget.tools.bench.rows import failure_row, logged
from compile_budget.tools.bench.workloads import Sizing, Workload, find
from compile_budget.tools.compare import ComparisonRun, Sweep
from compile_budget.tools.tables import print_measurements
from compile_budget.tools.terminal import console


def run_sweep(specs: Sequence[str], sizing: Sizing, setups: Sequence[Options], rounds: int) -> bool:
    """Measure the set-ups on each workload in `specs`, and print a table for each.

    Return False if a set-up failed or gave wrong gradients. Running out of memory is a result, not
    a failure.
    """
    loaders = {spec: find(spec, sizing) for spec in specs}
    out = console()
    is_sound = True
    for spec, load in loaders.items():
        rows: list[Row] = []
        try:
            with quiet(), _progress(f"{spec}: loading", len(BASELINES) + len(setups)) as announce:
                sweep = Sweep(setups[0], rounds, announce)
                for row in _rows(sweep, spec, load, setups, is_alone=len(loaders) == 1):
                    rows.append(row)
        finally:
            print_measurements(out, spec, rows)
        is_sound &= not any(map(_is_fault, rows))
    if log_dir := setups[0].log_dir:
        out.out(f"To explore the log: compile-budget dashboard {shlex.quote(str(log_dir))}")
    return is_sound


@contextmanager
def _progress(first: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that reports progress: a bar on a terminal, or else a line per set-up."""
    stderr = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    begun: set[str] = set()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        refresh_per_second=1,
    ) as progress:
        task = progress.add_task(first, total=total)

        def announce(text: str) -> None:
            if progress.disable and text not in begun:
                stderr.out(f"[{len(begun) + 1}/{total}] {text}", highlight=False)
            begun.add(text)
            progress.update(task, description=text, completed=len(begun) - 1)

        yield announce


def _rows(
    sweep: Sweep, spec: str, load: Callable[[], Workload], setups: Sequence[Options], is_alone: bool
) -> Iterator[Row]:
    """Yield one workload's rows. One that fails to load gets a row, so that the others run."""
    try:
        workload = load()
    except Exception as error:
        if is_alone and isinstance(error, UsageError):
            raise
        yield logged(sweep.options, spec, {"solver": "loading"} | failure_row(error))
        return
    yield from ComparisonRun(sweep, workload).run(
        [replace(options, name=spec) for options in setups]
    )


def _is_fault(row: Row) -> bool:
    is_ours = row["solver"] not in BASELINES
    return row["status"] == "failed" or (is_ours and row.get("gradient_check") == "mismatch")
