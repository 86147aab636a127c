"""Group the rows of `device_steps` into runs, and summarise each run by its highest step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from compile_budget.log import Row
from compile_budget.log.plans import newest_first
from compile_budget.log.schema import DEVICE_PARTS

_RUN_COLUMNS = ("run_id", "step_id", "rank", "model", "device")
_HIGHEST_STEP_COLUMNS = ("device_memory", "phase", "shapes", "peak_bytes", "predicted_peak_bytes")


def by_run(steps: Iterable[Row]) -> list[list[Row]]:
    """Group rows of `device_steps` by run and rank, with the newest runs and steps first."""
    runs: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for step in newest_first(steps):
        runs[tuple(step[column] for column in _RUN_COLUMNS)].append(step)
    return [*map(_without_false_refusals, runs.values())]


def _without_false_refusals(steps: list[Row]) -> list[Row]:
    """Merge the two rows of a batch that was predicted not to fit but ran anyway.

    Under on_miss="warn", such a batch has a row before it runs, and one after.
    """
    kept: list[Row] = []
    for step in steps:
        is_refusal = step["fits"] is False and step["peak_bytes"] is None
        is_same_batch = kept and all(kept[-1][x] == step[x] for x in ("shapes", "phase"))
        if is_refusal and is_same_batch and kept[-1]["peak_bytes"] is not None:
            warnings = [*filter(None, [step["note"]]), *(kept[-1]["warnings"] or ())]
            kept[-1] = kept[-1] | {"warnings": warnings, "on_miss": "warn"}
        else:
            kept.append(step)
    return kept


def highest_of(steps: Iterable[Row]) -> Row:
    """Return the step with the highest peak. One that missed the limit outranks any that fit."""
    return max(steps, key=lambda step: (step["fits"] is False, step["peak_bytes"] or 0))


def device_runs(steps: Iterable[Row]) -> list[Row]:
    """Return a summary of each run: its highest step's figures, its step counts and warnings."""
    return [*map(_summary, by_run(steps))]


def _summary(steps: list[Row]) -> Row:
    highest = highest_of(steps)
    columns = (
        *_RUN_COLUMNS,
        *_HIGHEST_STEP_COLUMNS,
        "fits",
        "note",
        *(f"{x}_bytes" for x in DEVICE_PARTS),
    )
    return {column: highest[column] for column in columns} | {
        "measured_steps": sum(step["peak_bytes"] is not None for step in steps),
        "replanned_steps": sum(bool(step["replanned"]) for step in steps),
        "warnings": [text for step in reversed(steps) for text in step["warnings"] or ()],
    }
