"""Turn the steps that were measured in training into settings, each at its run's highest step."""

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

# If a step's peak exceeds its graph's predicted peak by more than this factor, much of it lies
# outside the graph, and the graph's figure for plain compile does not describe the step. A
# smaller factor would lose that comparison over the small tensors that any script allocates.
_MAX_STEP_OVER_GRAPH_PEAK = 1.1
STARTS_LATE = (
    "The step was measured from its first compiled call, so what ran before that is left out. "
    "compile-budget tune measures all of it."
)
_ACCUMULATION_NOTE = "Its peak includes {} of earlier gradients, which peak_memory leaves out."


class Training(NamedTuple):
    """One training run of one model with one setting, represented by its highest step."""

    step: Row  # the row of `measured_steps` with the highest peak
    plans: list[Row]  # the `graphs` rows that this step ran
    whole: Row | None  # the one row, of `graphs` or of `steps`, that predicts it
    settings: list[Setting]  # the run's own, and plain compile's prediction if there is one


def request_key_of(plan: Row) -> Hashable:
    """Return a key that is equal for the graphs that one run compiled for one model in one way."""
    columns = ("run_id", "solver", "activation_memory_budget", "peak_memory", "step_id")
    return model_of(plan), *(plan[column] for column in columns), repr(options_of(plan))


def _has_planned_shapes(step: Row, plan: Row) -> bool:
    """Return whether the step ran on the shapes that the plan is for.

    A step's shapes end with any dynamic numbers, so only their start is compared.
    """
    return f"{step['shapes']},".startswith(f"{plan['shapes']},") or not plan["shapes"]


def is_telling(step: Row, ran: Sequence[Row], whole: Row | None) -> bool:
    """Return whether the step's measured peak is better evidence than the prediction.

    The prediction may cover more: a larger batch, or code before the first compiled call.
    """
    if step["peak_bytes"] is None or step["note"] or not ran:
        return False
    covers_less = not _has_planned_shapes(step, ran[0]) or (step["starts_late"] and whole)
    return not (
        covers_less and step["peak_bytes"] <= ((whole or step)["predicted_peak_bytes"] or 0)
    )


def with_earlier_gradients(steps: Sequence[Row]) -> list[Row]:
    """Return the steps with `total_bytes`: the peak plus the gradients accumulated before it.

    A step that was measured from a GPU's statistics does not know those gradients, and is given the
    most that any step found.
    """
    found = [step["earlier_gradient_bytes"] for step in steps]
    most = max(filter(None, found), default=0)
    return [
        step | {"total_bytes": step["peak_bytes"] + (most if size is None else size)}
        for step, size in zip(steps, found, strict=True)
    ]


def trainings(
    measured_steps: Sequence[Row], plans: Mapping[str, Row], verdicts: Sequence[Row]
) -> Iterator[Training]:
    """Yield a `Training` for each run and setting in `measured_steps`.

    `plans` maps graph ids to rows of `graphs`, and `verdicts` are the rows of `steps`.
    """
    runs = defaultdict(list)
    planned = {row["step_id"]: row for row in verdicts if is_planned(row)}
    for step in measured_steps:
        ran = [plans[each] for each in step["graph_ids"] or () if each in plans]
        if is_telling(step, ran, planned.get(step["step_id"])):
            runs[request_key_of(ran[0])].append(step | {"ran": ran})
    unattached_verdicts = [row for row in verdicts if not (is_planned(row) or row["graph_ids"])]
    for steps in map(with_earlier_gradients, runs.values()):
        step = max(steps, key=lambda each: each["total_bytes"])
        ran, whole = step["ran"], planned.get(step["step_id"])
        graphs = [plan for each in steps for plan in each["ran"]]
        names = (step["model"], model_of(ran[0]))
        own_verdicts = [
            x for x in unattached_verdicts if x["run_id"] == step["run_id"] and x["model"] in names
        ]
        doubts, earlier = [*_doubts(step)], step["total_bytes"] - step["peak_bytes"]
        own = replace(
            trained_setting(step, ran, whole),
            created=max(each["created"] for each in steps),
            peak_bytes=step["total_bytes"],
            in_doubt=bool(doubts),
            note=_ACCUMULATION_NOTE.format(format_bytes(earlier)) if earlier else "",
            warnings=(*warnings_of(*graphs, *own_verdicts, whole or {}), *doubts),
            graph_ids=tuple(dict.fromkeys(plan["graph_id"] for plan in (*ran, *graphs))),
        )
        if earlier or not _has_planned_shapes(step, ran[0]):  # The predictions are of another step.
            own, whole = replace(own, predicted_peak_bytes=None), None
        elif step["peak_bytes"] <= _MAX_STEP_OVER_GRAPH_PEAK * (step["predicted_peak_bytes"] or 0):
            whole = whole or ran[0]
        yield Training(step, ran, whole, [own, *(predicted_plain(whole) if whole else ())])


def _doubts(step: Row) -> Iterator[str]:
    """Yield the reasons why the step's measured peak may be too low."""
    first = step["ran"][0]
    if step["starts_late"]:
        yield STARTS_LATE
    if first["planned_for"] == DECLARED and not _has_planned_shapes(step, first):
        yield f"No batch of the declared size, {first['shapes']}, was measured."
