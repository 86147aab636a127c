"""What the backend tells the user, made from the same rows as the log."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, Sequence

from compile_budget.log.schema import Row
from compile_budget.units import format_bytes

_MOST_NAMED = 5


class _UnlessHandled(logging.Handler):
    """Prints only while the application has no handler that would print the same line."""

    def emit(self, record: logging.LogRecord) -> None:
        package = logging.getLogger("compile_budget")
        if package.handlers == [self] and not (package.propagate and logging.root.handlers):
            label = "" if record.levelno < logging.WARNING else "warning: "
            print(f"[compile_budget] {label}{record.getMessage()}", file=sys.stderr)


def show_by_default() -> None:
    package = logging.getLogger("compile_budget")
    if package.level == logging.NOTSET:
        package.setLevel(logging.INFO)
    package.addHandler(_UnlessHandled())


def _asked(graph: Row) -> str:
    if graph["peak_memory"] is not None:
        return f"peak_memory {format_bytes(graph['peak_memory'])}"
    return f"activation_memory_budget {graph['activation_memory_budget']:g}"


def summary(graph: Row) -> str:
    extra = graph["recompute_seconds"]
    share = extra / ((graph["estimated_seconds"] - extra) or 1)
    return (
        f"{graph['model']}: solver {graph['solver']}, {_asked(graph)}: "
        f"saves {format_bytes(graph['saved_bytes'])}, "
        f"predicted peak {format_bytes(graph['predicted_peak_bytes'])} "
        f"(unbudgeted {format_bytes(graph['plain_peak_bytes'])}), "
        f"estimated extra time {extra * 1e3:.1f} ms ({share:.0%})"
    )


def miss(record: Mapping[str, Sequence[Row]]) -> str:
    (graph,) = record["graphs"]
    opening = f"{graph['model']}: {_asked(graph)} cannot be met."
    if graph["peak_memory"] is None:
        kept = [row for row in record["decisions"] if row["decision"] == "saved"]
        return (
            f"{opening} It allows {format_bytes(graph['saved_limit_bytes'])} to be saved, but "
            f"{format_bytes(graph['saved_bytes'])} must be kept: {_largest(kept, 'reason')}. "
            "Raise the budget."
        )
    gradients = sum(row["bytes"] for row in record["peaks"] if row["kind"] == "gradients")
    others = [row for row in record["peaks"] if row["kind"] != "gradients"]
    lowest = graph["predicted_peak_bytes"]
    remedy = "" if graph["solver"] == "peak" else ", try solver='peak'"
    return (
        f"{opening} The lowest reachable peak is {format_bytes(lowest, round_up=True)} "
        f"({lowest} bytes). It is set by {format_bytes(gradients)} of parameter gradients and by: "
        f"{_largest(others, 'kind') or 'scratch memory'}. "
        f"Raise peak_memory{remedy}, or use a smaller batch."
    )


def _largest(rows: Sequence[Row], detail: str) -> str:
    ranked = sorted((row for row in rows if row["bytes"]), key=lambda row: -row["bytes"])
    named = [
        f"{row['node']} in {row['module'] or 'the top module'} "
        f"({format_bytes(row['bytes'])}, {row[detail]})"
        for row in ranked[:_MOST_NAMED]
    ]
    if rest := ranked[_MOST_NAMED:]:
        named.append(f"{len(rest)} more ({format_bytes(sum(row['bytes'] for row in rest))})")
    return "; ".join(named)
