"""Measurements as a table for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from compile_budget.log.queries import limit_label
from compile_budget.log.schema import PLAIN, Row
from compile_budget.solvers import HIRSCHBERG
from compile_budget.units import MIB

_HEADINGS = ("peak\nMiB", "vs\nplain", "predicted\nMiB", "step\nms", "time vs plain\n(quartiles)")


def _mib(size: int | None) -> str:
    return "" if size is None else f"{size / MIB:.1f}"


def _short(label: str) -> str:
    return label.replace(HIRSCHBERG, "hirschberg")


def measurement_table(model: str, rows: Sequence[Row]) -> Table:
    # Text, so that brackets in a user's names are not read as markup.
    table = Table(
        title=Text(model), title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    table.add_column("set-up", overflow="fold")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("gradients", overflow="fold")
    table.add_column("note", overflow="fold")
    plain_peak = next((row.get("peak_bytes") for row in rows if row["solver"] == PLAIN), None)
    for row in rows:
        limit = limit_label(row.get("activation_memory_budget"), row.get("peak_memory"))
        cells = [_short(f"{row['solver']} {limit}")]
        if row["status"] == "ok":
            ratio = "{time_ratio:.2f} ({time_ratio_q1:.2f}-{time_ratio_q3:.2f})".format_map(row)
            cells += [
                _mib(row["peak_bytes"]),
                f"{row['peak_bytes'] / plain_peak:.2f}" if plain_peak else "",
                _mib(row.get("predicted_peak_bytes")),
                f"{row['step_seconds'] * 1e3:.1f}",
                ratio,
                row["gradient_check"],
            ]
        table.add_row(*map(Text, cells), *[""] * (7 - len(cells)), Text(_note(row)))
    return table


def _note(row: Row) -> str:
    notes = []
    if row["status"] != "ok":
        notes.append(row["status"].replace("_", " "))
    if row.get("fits") is False:
        notes.append("does not fit")
    if row.get("same_plan_as"):
        notes.append(f"= {_short(row['same_plan_as'])}")
    if row.get("timed_against", PLAIN) != PLAIN:
        notes.append(f"timed against {_short(row['timed_against'])}")
    return "; ".join(notes)
