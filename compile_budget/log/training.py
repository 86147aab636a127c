"""What plain training logged: each setting of each run, at its highest measured step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, model_of, warnings_of
from compile_budget.log.queries import options_of
from compile_budget.log.settings import DECLARED, Setting, predicted_plain, trained_setting
from compile_budget.units import format_bytes

# A step this far above its graph's peak is not described by that graph's figure for plain compile.
_MOSTLY_INSIDE = 1.1
STARTS_LATE = (
    "The step was measured from its first compiled call, so what ran before that is left out. "
    "compile-budget tune measures all of it."
)
_ACCUMULATES = "Its peak includes {} of earlier gradients, which peak_memory leaves out."


class Training(NamedTuple):
    step: Row  # the highest
    plans: list[Row]  # its graphs
    whole: Row | None  # the one row, of `graphs` or of `steps`, that predicts it
    settings: list[Setting]  # its own, and plain compile's prediction if there is one


def asked_in(plan: Row) -> Hashable:
    """Equal for the graphs that one process compiled for one model in one way."""
    columns = ("run_id", "solver", "activation_memory_budget", "peak_memory", "step_id")
    return model_of(plan), *(plan[column] for column in columns), repr(options_of(plan))


def _is_as_planned(step: Row, plan: Row) -> bool:
    """A step's shapes end with any dynamic numbers."""
    return f"{step['shapes']},".startswith(f"{plan['shapes']},") or not plan["shapes"]


def is_telling(step: Row, ran: Sequence[Row], whole: Row | None) -> bool:
    """Whether its peak is better evidence than the prediction, which may cover more."""
    if step["peak_bytes"] is None or step["note"] or not ran:
        return False
    covers_less = not _is_as_planned(step, ran[0]) or (step["starts_late"] and whole)
    return not (
        covers_less and step["peak_bytes"] <= ((whole or step)["predicted_peak_bytes"] or 0)
    )


def with_earlier_gradients(steps: Sequence[Row]) -> list[Row]:
    """Only a step that was followed exactly says how many it found."""
    found = [step["earlier_gradient_bytes"] for step in steps]
    most = max(filter(None, found), default=0)
    return [
        step | {"total_bytes": step["peak_bytes"] + (most if size is None else size)}
        for step, size in zip(steps, found, strict=True)
    ]


def trainings(
    measured_steps: Sequence[Row], plans: Mapping[str, Row], verdicts: Sequence[Row]
) -> Iterator[Training]:
    """`plans` are by id. `verdicts` are the rows of `steps`."""
    runs = defaultdict(list)
    planned = {row["step_id"]: row for row in verdicts if is_planned(row)}
    for step in measured_steps:
        ran = [plans[each] for each in step["graph_ids"] or () if each in plans]
        if is_telling(step, ran, planned.get(step["step_id"])):
            runs[asked_in(ran[0])].append(step | {"ran": ran})
    loose = [row for row in verdicts if not (is_planned(row) or row["graph_ids"])]
    for steps in map(with_earlier_gradients, runs.values()):
        step = max(steps, key=lambda each: each["total_bytes"])
        ran, whole = step["ran"], planned.get(step["step_id"])
        graphs = [plan for each in steps for plan in each["ran"]]
        names = (step["model"], model_of(ran[0]))
        said = [x for x in loose if x["run_id"] == step["run_id"] and x["model"] in names]
        doubts, earlier = [*_doubts(step)], step["total_bytes"] - step["peak_bytes"]
        own = replace(
            trained_setting(step, ran, whole),
            created=max(each["created"] for each in steps),
            peak_bytes=step["total_bytes"],
            in_doubt=bool(doubts),
            note=_ACCUMULATES.format(format_bytes(earlier)) if earlier else "",
            warnings=(*warnings_of(*graphs, *said, whole or {}), *doubts),
            graph_ids=tuple(dict.fromkeys(plan["graph_id"] for plan in (*ran, *graphs))),
        )
        if earlier or not _is_as_planned(step, ran[0]):  # The predictions are of another step.
            own, whole = replace(own, predicted_peak_bytes=None), None
        elif step["peak_bytes"] <= _MOSTLY_INSIDE * (step["predicted_peak_bytes"] or 0):
            whole = whole or ran[0]
        yield Training(step, ran, whole, [own, *(predicted_plain(whole) if whole else ())])


def _doubts(step: Row) -> Iterator[str]:
    first = step["ran"][0]
    if step["starts_late"]:
        yield STARTS_LATE
    if first["planned_for"] == DECLARED and not _is_as_planned(step, first):
        yield f"No batch of the declared size, {first['shapes']}, was measured."
