"""Summarise the calls of a micro-batch for the log: their rows, plans, FLOPs and time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from compile_budget.log import Row
from compile_budget.step.micro_batch import GraphCall


def call_row(calls: Sequence[GraphCall], position: int) -> Row:
    """Return the entry of the log's `calls` table for the call at this position."""
    call = calls[position]
    assert call.row is not None
    needed, repeated = _flops(calls, position)
    where = "recomputed" if call.input_was_dropped else "device"
    return {
        "position": position,
        "module": call.module,
        "block": call.table.label,
        "row": call.row.name,
        "graph_id": call.row.runner.graph_id,
        "input": "host" if call.row.is_offloaded else where,
        "input_bytes": call.input_bytes,
        "kept_bytes": call.kept,
        "flops": needed,
        "recomputed_flops": repeated,
    }


def rows_taken(calls: Sequence[GraphCall]) -> str:
    """Return a sentence that says how many calls of each class of block took which row."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for call in calls:
        table = call.table
        is_as_written = table.trace is None and not table.is_head
        counts[table.label + " (not traced)" * is_as_written][
            call.row.name if call.row else ""
        ] += 1
    parts = (
        f"{label}: {', '.join(f'{count} x {row!r}' for row, count in rows.most_common())}"
        for label, rows in counts.items()
    )
    return f"Its rows are, for {'; for '.join(parts)}. All else runs as it was written."


def graph_ids(calls: Sequence[GraphCall]) -> list[str]:
    """Return the ids of the compiled plans that the calls use, each once and in order."""
    runners = (call.row.runner if call.row else call.table.runners[-1] for call in calls)
    return [*dict.fromkeys(runner.graph_id for runner in runners if runner.graph_id)]


def recomputed_share(calls: Sequence[GraphCall]) -> float:
    """Return the estimated FLOPs that the calls repeat, as a share of those that they need."""
    flops = [_flops(calls, place) for place, call in enumerate(calls) if call.row]
    return sum(again for _, again in flops) / (sum(needed for needed, _ in flops) or 1)


def estimated_seconds(calls: Sequence[GraphCall]) -> float | None:
    """Return the time of the calls' forwards and backwards, or None if one has no estimate."""
    total = 0.0
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        if call.row is None or call.row.runner.estimate is None:
            return None
        work = call.row.runner.work
        replays = call.row.is_checkpointed + bool(following and following.input_was_dropped)
        total += call.table.growth(work, call.size) * (work.seconds + replays * work.replay_seconds)
    return total


def _flops(calls: Sequence[GraphCall], place: int) -> tuple[float, float]:
    """Return the FLOPs that a call needs and those that it repeats.

    A forward that recomputes the next call's dropped input counts as repeated.
    """
    call, following = calls[place], calls[place + 1 : place + 2]
    assert call.row is not None
    needed, repeated, forward = call.flops_in(call.row)
    return needed, repeated + forward * any(each.input_was_dropped for each in following)
