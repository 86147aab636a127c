"""Print the results of `compare` and `tune` as tables for the terminal."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from compile_budget.diagnostics.messages import extra_time_share
from compile_budget.log import Row
from compile_budget.log.noise import noise_in
from compile_budget.log.queries import limit_label, short_name
from compile_budget.log.schema import PLAIN
from compile_budget.tools.bench.rows import label_of
from compile_budget.tools.bench.workloads import Workload
from compile_budget.tools.resident import TrainingResident, resident_memory_of
from compile_budget.tools.search import Search
from compile_budget.units import MIB, format_bytes

_HEADINGS = ("peak\nMiB", "vs\nplain", "predicted\nMiB", "step\nms", "time vs plain\n(quartiles)")


def _table(title: str, *headings: str) -> Table:
    # Text, so that brackets in a user's names are not read as markup.
    table = Table(
        title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _mib(size: int | None) -> str:
    """Format bytes as MiB, rounded up to one decimal."""
    return "" if size is None else f"{math.ceil(10 * size / MIB) / 10:.1f}"


def print_measurements(out: Console, model: str, rows: Sequence[Row]) -> None:
    """Print rows of `measurements` under the title `model`, then their errors and any noise."""
    if rows:
        out.print(_measurement_table(model, rows))
    for row in rows:
        if row.get("error"):
            out.out(f"{label_of(row)}: {row['error']}")
    if noise := noise_in(rows):
        out.out(f"Warning: {noise}")


def print_search(out: Console, workload: Workload, found: Search) -> None:
    """Print what `tune` simulated and measured, and what the device must hold in all."""
    table = _table("Simulated", "solver", "predicted\npeak, MiB", "estimated\nextra time", "fits")
    for row in (spread.row for spread in found.simulated):
        extra = extra_time_share(row)
        fits = "yes" if row["fits"] else "no"
        table.add_row(
            short_name(row["solver"]), _mib(row["predicted_peak_bytes"]), f"{extra:.1%}", fits
        )
    out.print(table)
    print_measurements(out, f"Measured: {workload.name}", [trial.row for trial in found.trials])
    out.print(
        _device_table(
            resident_memory_of(workload), found.winner.row["peak_bytes"] if found.winner else None
        )
    )


def _device_table(memory: TrainingResident, peak: int | None) -> Table:
    sizes = {
        "parameters and buffers": memory.parameters,
        "inputs": memory.inputs,
        f"optimizer state for {memory.optimizer}": memory.state,
        "the optimizer's step: gradients and temporaries": memory.gradients + memory.temporaries,
    }
    if peak is not None:
        sizes["the step's measured peak, gradients included"] = peak
        sizes["all that the device must hold"] = max(
            memory.resident + peak, memory.optimizer_step_bytes
        )
    table = _table("On the device", "", "size")
    for label, size in sizes.items():
        table.add_row(label, format_bytes(size))
    table.add_row("at most this more, with gradient accumulation", format_bytes(memory.gradients))
    return table


def _measurement_table(model: str, rows: Sequence[Row]) -> Table:
    table = _table(model, "set-up", *_HEADINGS)
    table.add_column("gradients", overflow="fold")
    table.add_column("note", overflow="fold")
    plain_peak = next((row.get("peak_bytes") for row in rows if row["solver"] == PLAIN), None)
    for row in rows:
        limit = limit_label(row.get("activation_memory_budget"), row.get("peak_memory"))
        cells = [short_name(f"{row['solver']} {limit}")]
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
        # Seven columns precede the note, and a set-up that did not run leaves six of them empty.
        table.add_row(*map(Text, cells), *[""] * (7 - len(cells)), Text(_note(row)))
    return table


def _note(row: Row) -> str:
    notes = []
    if row["status"] != "ok":
        notes.append(row["status"].replace("_", " "))
    if row.get("fits") is False:
        notes.append("does not fit")
    if row.get("same_plan_as"):
        notes.append(f"= {short_name(row['same_plan_as'])}")
    if row.get("timed_against", PLAIN) != PLAIN:
        notes.append(f"timed against {short_name(row['timed_against'])}")
    return "; ".join(notes)
