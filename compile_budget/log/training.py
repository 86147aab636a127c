"""What plain training logged: each setting of each run, at its highest measured step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, model_of, warnings_of
from compile_budget.log.queries import options_of
from compile_budget.log.settings import Setting, predicted_plain, trained_setting

# A step this far above its graph's peak is not described by that graph's figure for plain compile.
_MOSTLY_INSIDE = 1.1
STARTS_LATE = (
    "The step was measured from its first compiled call, so what ran before that is left out. "
    "compile-budget tune measures all of it."
)


class Training(NamedTuple):
    step: Row  # the highest
    plans: list[Row]  # its graphs
    whole: Row | None  # the one row, of `graphs` or of `steps`, that predicts it
    settings: list[Setting]  # its own, and plain compile's prediction if there is one


def asked_in(plan: Row) -> Hashable:
    """Equal for the graphs that one process compiled for one model in one way."""
    columns = ("run_id", "solver", "activation_memory_budget", "peak_memory", "step_id")
    return model_of(plan), *(plan[column] for column in columns), repr(options_of(plan))


def is_telling(step: Row, planned: Row | None) -> bool:
    """Whether its peak is better evidence than the prediction for the whole step."""
    if step["peak_bytes"] is None or step["note"]:
        return False
    is_short = planned and step["peak_bytes"] <= planned["predicted_peak_bytes"]
    return not (step["starts_late"] and is_short)


def trainings(
    measured_steps: Sequence[Row], plans: Mapping[str, Row], verdicts: Sequence[Row]
) -> Iterator[Training]:
    """`plans` are by id. `verdicts` are the rows of `steps`."""
    runs = defaultdict(list)
    planned = {row["step_id"]: row for row in verdicts if is_planned(row)}
    for step in measured_steps:
        ran = [plans[each] for each in step["graph_ids"] or () if each in plans]
        if ran and is_telling(step, planned.get(step["step_id"])):
            runs[asked_in(ran[0])].append((step, ran))
    loose = [row for row in verdicts if not (is_planned(row) or row["graph_ids"])]
    for run in runs.values():
        step, ran = max(run, key=lambda pair: pair[0]["peak_bytes"])
        whole = planned.get(step["step_id"])
        said = [plan for _, each in run for plan in each] + ([whole] if whole else [])
        names = (step["model"], model_of(ran[0]))
        said += [x for x in loose if x["run_id"] == step["run_id"] and x["model"] in names]
        said += [{"note": STARTS_LATE}] * bool(step["starts_late"])
        newest = max(each["created"] for each, _ in run)
        own = replace(
            trained_setting(step, ran, whole), warnings=warnings_of(*said), created=newest
        )
        if step["peak_bytes"] <= _MOSTLY_INSIDE * (step["predicted_peak_bytes"] or 0):
            whole = whole or ran[0]
        yield Training(step, ran, whole, [own, *(predicted_plain(whole) if whole else ())])
