"""Implement `compile-budget report`, which prints the dashboard's Compare page as text or JSON."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from compile_budget.config.options import KNAPSACKS
from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import Comparison, comparisons
from compile_budget.log.devices import device_runs
from compile_budget.log.folders import command_that_fills, printable, require_a_log
from compile_budget.log.plans import warnings_of
from compile_budget.log.queries import PER_STEP, ceiling, short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import DEVICE_PARTS
from compile_budget.log.settings import Setting
from compile_budget.log.snippets import code_for
from compile_budget.tools.terminal import console
from compile_budget.units import format_bytes

JSON_VERSION = 1


def print_report(log_dir: Path, as_json: bool, peak_memory: int | None, *others: Path) -> None:
    """Print the comparisons and the `device_memory` runs in `log_dir` and the `others` folders.

    With `peak_memory`, each winner is the fastest setting within that many bytes.
    """
    require_a_log(log_dir)
    log = Log(log_dir, *others)
    found = comparisons(log)
    runs = device_runs(log.rows("device_steps"))
    log.check()
    if as_json:
        report = {
            "version": JSON_VERSION,
            "log_dir": str(log_dir.absolute()),
            "peak_memory": peak_memory,
            "skipped_files": log.skipped(),
            "comparisons": [_as_json(comparison, peak_memory) for comparison in found],
        } | ({"device_runs": runs} if runs else {})
        print(json.dumps(report, indent=2, default=lambda created: created.isoformat()))
        return
    for sentence in log.skipped():
        print(f"Left out: {printable(sentence)}", file=sys.stderr)
    out = console()
    if not (found or runs):
        out.out("This log is empty. Train with the backend, add --example to see one, or run:")
        out.out(f"  {printable(command_that_fills(log_dir))}")
    current = [comparison for comparison in found if not comparison.outdated]
    for comparison in current:
        _print_comparison(out, comparison, peak_memory)
    for run in runs:
        _print_device_run(out, run)
    if len(current) > 1:
        out.print(_winners_table(current, peak_memory))
    if outdated := len(found) - len(current):
        out.out(f"{outdated} earlier run(s) of models that have changed since are in --json.")


def _as_json(comparison: Comparison, limit: int | None) -> dict[str, Any]:
    choice = ranking.choose(comparison, limit)
    frontier, backfires = ranking.frontier(comparison), ranking.backfires(comparison)
    settings = {
        setting: {"label": setting.label}
        | asdict(setting)
        | {
            "peak_ratio": comparison.peak_ratio(setting),
            "on_frontier": setting in frontier,
            "backfires": setting in backfires,
            "best_of_solver": setting in choice.best_of_solver,
        }
        for setting in comparison.settings
    }
    return vars(comparison) | {
        "measured": comparison.measured,
        "settings": list(settings.values()),
        "target_bytes": choice.target_bytes,
        "winner": choice.winner and settings[choice.winner],
        "reason": choice.reason,
        "code": choice.winner and code_for(choice.winner, comparison),
    }


def _table(left: Sequence[str], right: Sequence[str], last: Sequence[str] = ()) -> Table:
    """Return an empty table whose `right` columns are right-aligned, between the others."""
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in (*left, *right, *last):
        if heading in right:
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    return table


def _add_row(table: Table, *cells: str) -> None:
    table.add_row(*(Text(printable(cell)) for cell in cells))


def _size(size: int | None) -> str:
    return "" if size is None else ceiling(size)


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _time(setting: Setting) -> str:
    if setting.time_ratio is None:
        return ""
    if not setting.measured:
        return f"~{setting.time_ratio:.2f}"
    quartiles = f"{_ratio(setting.time_ratio_q1)}-{_ratio(setting.time_ratio_q3)}"
    return f"{setting.time_ratio:.2f} ({quartiles})"


def _peak_ratio(comparison: Comparison, setting: Setting) -> str:
    ratio = _ratio(comparison.peak_ratio(setting))
    is_measured = setting.peak_measured and comparison.plain and comparison.plain.peak_measured
    return f"~{ratio}" if ratio and not is_measured else ratio


def _by_remark(comparison: Comparison, shown: Collection[Setting]) -> dict[str, list[str]]:
    """Map each remark to the labels of the shown settings that have it.

    Knapsack solvers often agree, and their common remark is then printed once.
    """
    labels = defaultdict(list)
    for setting, note in ranking.notes(comparison).items():
        warnings = [each for each in setting.warnings if each in note]
        for warning in warnings:
            note = note.replace(warning, "")
        for remark in filter(None, (note.strip(), *warnings)) if setting in shown else ():
            labels[remark].append(setting.label)
    return labels


def _print_comparison(out: Console, comparison: Comparison, limit: int | None) -> None:
    choice = ranking.choose(comparison, limit)
    out.out(printable(comparison.model), style="bold")
    where = (*comparison.conditions.split(" · "), comparison.machine, _date(comparison))
    out.out(printable("; ".join(filter(None, where))))
    figures = ("measured\npeak", "predicted\npeak", "peak vs\nplain", "time ratio\n(quartiles)")
    table = _table(["setting"], figures, ["result"])
    frontier, rows = ranking.frontier(comparison), _without_repeats(comparison.settings)
    for setting, repeats in rows.items():
        _add_row(
            table,
            f"{'*' if setting in frontier else ' '} {setting.label}"
            + (f" (and {len(repeats)} more)" if repeats else ""),
            _size(setting.peak_bytes if setting.peak_measured else None),
            _size(setting.predicted_peak_bytes),
            _peak_ratio(comparison, setting),
            _time(setting),
            setting.verdict(choice.limit),
        )
    out.print(table)
    out.out(printable(_legend(comparison)))
    for setting, repeats in rows.items():
        if repeats:
            names = ", ".join(short_name(repeat.solver) for repeat in repeats)
            out.out(printable(f"{setting.label}: The same prediction holds for {names}."))
    for remark, labels in _by_remark(comparison, rows).items():
        out.out(printable(f"{', '.join(labels)}: {' '.join(remark.split())}"))
    for warning in comparison.warnings:
        out.out(f"Warning: {warning}")

    if choice.winner is None:
        out.out(f"\n{printable(choice.reason)}\n")
        return
    title = "Winner" if choice.winner.peak_measured else "Predicted winner"
    verdict = printable(f"{title}: {choice.winner.label}. {choice.reason}")
    out.out(f"\n{verdict}\n")
    out.out(f"{code_for(choice.winner, comparison)}\n")


def _without_repeats(settings: Sequence[Setting]) -> dict[Setting, list[Setting]]:
    """Map each setting to show to the others that have the same prediction.

    `tune` simulates every knapsack solver, and most of them agree.
    """
    alike = defaultdict(list)
    for setting in settings:
        figures = (*setting.asked[1:], setting.peak_bytes, setting.time_ratio, setting.fits)
        is_simulated = setting.solver in KNAPSACKS and not setting.peak_measured
        alike[figures if is_simulated else setting].append(setting)
    return {first: others for first, *others in alike.values()}


def _legend(comparison: Comparison) -> str:
    key = f"* on the frontier. Times are ratios to {comparison.time_reference}."
    if not all(setting.measured for setting in comparison.settings):
        key += " ~ predicted, not measured."
    if any(setting.whole_step for setting in comparison.settings):
        key += f" {PER_STEP}"
    return key


def _date(comparison: Comparison) -> str:
    return f"{comparison.updated:%Y-%m-%d %H:%M} UTC"


def _print_device_run(out: Console, run: Row) -> None:
    title = f"{run['model']} under device_memory {format_bytes(run['device_memory'])}"
    out.out(printable(f"{title} on {run['device']}, rank {run['rank']}"), style="bold")
    peak = _size(run["peak_bytes"]) or "an unmeasured peak"
    highest = f"{run['phase']} on {run['shapes']} at {peak}"
    out.out(
        printable(
            f"{run['measured_steps']} step(s) measured, {run['replanned_steps']} planned anew. "
            f"{'Over the limit' if run['fits'] is False else 'The highest'}: {highest}."
        )
    )
    table = _table([], [*DEVICE_PARTS, "predicted\npeak"])
    _add_row(table, *(_size(run[f"{x}_bytes"]) for x in (*DEVICE_PARTS, "predicted_peak")))
    out.print(table)
    for text in warnings_of(run):
        out.out(printable(text))


def _winners_table(found: Sequence[Comparison], limit: int | None) -> Table:
    table = _table(
        ["model", "device", "inputs", "winner"],
        ["peak vs\nplain", "time ratio"],
        ["figures", "run"],
    )
    for comparison in found:
        winner = ranking.choose(comparison, limit).winner
        cells = [winner.label, _peak_ratio(comparison, winner), _time(winner)] if winner else []
        where = (comparison.device or "", comparison.shapes or "")
        _add_row(
            table,
            comparison.model,
            *where,
            *(cells or ["none", "", ""]),
            comparison.basis,
            _date(comparison),
        )
    return table
