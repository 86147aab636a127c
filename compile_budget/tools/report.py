"""`compile-budget report`: the dashboard's Compare page as text or JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from compile_budget.errors import UsageError
from compile_budget.log import Row, ranking
from compile_budget.log.comparisons import Comparison, comparisons
from compile_budget.log.devices import device_runs
from compile_budget.log.queries import command_that_fills
from compile_budget.log.reader import Log
from compile_budget.log.schema import DEVICE_PARTS, SCHEMAS
from compile_budget.log.settings import Setting
from compile_budget.log.snippets import code_for
from compile_budget.tools.terminal import console
from compile_budget.units import format_bytes

JSON_VERSION = 1


def print_report(log_dir: Path, as_json: bool, peak_memory: int | None) -> None:
    _check(log_dir, peak_memory)
    log = Log(log_dir)
    found = comparisons(log)
    runs = device_runs(log.rows("device_steps"))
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
        print(f"Left out: {_printable(sentence)}", file=sys.stderr)
    out = console()
    if not (found or runs):
        out.out("This log is empty. Train with the backend, or run:")
        out.out(f"  {_printable(command_that_fills(log_dir))}")
    for comparison in found:
        _print_comparison(out, comparison, peak_memory)
    if len(found) > 1:
        out.print(_winners(found, peak_memory))
    for run in runs:
        _print_device_run(out, run)


def _check(log_dir: Path, peak_memory: int | None) -> None:
    if peak_memory is not None and peak_memory < 1:
        raise UsageError(f"The limit must be 1 byte or more, such as 6GiB, got {peak_memory}.")
    remedy = "Give the log's folder, such as compile_budget_logs"
    if not log_dir.exists():
        raise UsageError(
            _printable(
                f"{log_dir} does not exist. {remedy}, or fill it: {command_that_fills(log_dir)}"
            )
        )
    if not log_dir.is_dir():
        raise UsageError(_printable(f"{log_dir} is a file. {remedy}."))
    if log_dir.name in SCHEMAS and any(log_dir.glob("*.parquet")):
        raise UsageError(_printable(f"{log_dir} is one table of a log. Give {log_dir.parent}."))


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
        "code": choice.winner
        and code_for(choice.winner, comparison.compiler, comparison.per_block),
    }


def _printable(text: str) -> str:
    """A terminal would obey the control characters in a name."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _table(left: Sequence[str], right: Sequence[str], last: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in (*left, *right, *last):
        if heading in right:
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    return table


def _add_row(table: Table, *cells: str) -> None:
    table.add_row(*(Text(_printable(cell)) for cell in cells))


def _size(size: int | None) -> str:
    return "" if size is None else format_bytes(size)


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
    return f"~{ratio}" if ratio and not setting.measured else ratio


def _print_comparison(out: Console, comparison: Comparison, limit: int | None) -> None:
    out.out(_printable(comparison.model), style="bold")
    out.out(_printable(comparison.conditions.replace(" · ", "; ")))
    figures = ("measured\npeak", "predicted\npeak", "peak vs\nplain", "time ratio\n(quartiles)")
    table = _table(["setting"], figures, ["result"])
    frontier = ranking.frontier(comparison)
    for setting in comparison.settings:
        _add_row(
            table,
            f"{'*' if setting in frontier else ' '} {setting.label}",
            _size(setting.peak_bytes if setting.measured else None),
            _size(setting.predicted_peak_bytes),
            _peak_ratio(comparison, setting),
            _time(setting),
            setting.verdict(limit),
        )
    out.print(table)
    key = f"* on the frontier. Times are ratios to {comparison.time_reference}."
    if not all(setting.measured for setting in comparison.settings):
        key += " ~ predicted, not measured."
    out.out(_printable(key))
    for setting, note in ranking.notes(comparison).items():
        if note:
            out.out(_printable(f"{setting.label}: {' '.join(note.split())}"))

    choice = ranking.choose(comparison, limit)
    if choice.winner is None:
        out.out(f"\n{_printable(choice.reason)}\n")
        return
    title = "Winner" if choice.winner.measured else "Predicted winner"
    verdict = _printable(f"{title}: {choice.winner.label}. {choice.reason}")
    out.out(f"\n{verdict}\n")
    out.out(f"{code_for(choice.winner, comparison.compiler, comparison.per_block)}\n")


def _print_device_run(out: Console, run: Row) -> None:
    title = f"{run['model']} under device_memory {_size(run['device_memory'])}"
    out.out(_printable(f"{title} on {run['device']}, rank {run['rank']}"), style="bold")
    peak = _size(run["peak_bytes"]) or "an unmeasured peak"
    highest = f"{run['phase']} on {run['shapes']} at {peak}"
    out.out(
        _printable(
            f"{run['measured_steps']} step(s) measured, {run['replanned_steps']} planned anew. "
            f"{'Over the limit' if run['fits'] is False else 'The highest'}: {highest}."
        )
    )
    table = _table([], [*DEVICE_PARTS, "predicted\npeak"])
    _add_row(table, *(_size(run[f"{x}_bytes"]) for x in (*DEVICE_PARTS, "predicted_peak")))
    out.print(table)
    if run["note"]:
        out.out(_printable(run["note"]))


def _winners(found: Sequence[Comparison], limit: int | None) -> Table:
    table = _table(["model", "device", "inputs", "winner"], ["peak vs\nplain", "time ratio"])
    for comparison in found:
        winner = ranking.choose(comparison, limit).winner
        cells = [winner.label, _peak_ratio(comparison, winner), _time(winner)] if winner else []
        where = (comparison.device or "", comparison.shapes or "")
        _add_row(table, comparison.model, *where, *(cells or ["none"]))
    return table
