"""Runs under `device_memory`, each as its highest step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from compile_budget.log import Row
from compile_budget.log.plans import newest_first
from compile_budget.log.schema import DEVICE_PARTS

_RUN = ("run_id", "step_id", "rank", "model", "device")
_OF_THE_HIGHEST = ("device_memory", "phase", "shapes", "peak_bytes", "predicted_peak_bytes")


def by_run(steps: Iterable[Row]) -> list[list[Row]]:
    """The newest run first, and each with its newest step first."""
    runs: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for step in newest_first(steps):
        runs[tuple(step[column] for column in _RUN)].append(step)
    return [*map(_without_false_refusals, runs.values())]


def _without_false_refusals(newest: list[Row]) -> list[Row]:
    """Under on_miss="warn", a batch that cannot fit has a row before it runs, and one after."""
    kept: list[Row] = []
    for step in newest:
        is_a_miss = step["fits"] is False and step["peak_bytes"] is None
        is_same = kept and all(kept[-1][x] == step[x] for x in ("shapes", "phase"))
        if is_a_miss and is_same and kept[-1]["peak_bytes"] is not None:
            said = [*filter(None, [step["note"]]), *(kept[-1]["warnings"] or ())]
            kept[-1] = kept[-1] | {"warnings": said, "on_miss": "warn"}
        else:
            kept.append(step)
    return kept


def highest_of(steps: Iterable[Row]) -> Row:
    return max(steps, key=lambda step: (step["fits"] is False, step["peak_bytes"] or 0))


def device_runs(steps: Iterable[Row]) -> list[Row]:
    return [*map(_summary, by_run(steps))]


def _summary(steps: list[Row]) -> Row:
    highest = highest_of(steps)
    columns = (*_RUN, *_OF_THE_HIGHEST, "fits", "note", *(f"{x}_bytes" for x in DEVICE_PARTS))
    return {column: highest[column] for column in columns} | {
        "measured_steps": sum(step["peak_bytes"] is not None for step in steps),
        "replanned_steps": sum(bool(step["replanned"]) for step in steps),
        "warnings": [text for step in reversed(steps) for text in step["warnings"] or ()],
    }
