"""A run's measured steps, reshaped for the Device page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from compile_budget.log import Row
from compile_budget.log.devices import by_run
from compile_budget.log.plans import newest_first
from compile_budget.log.queries import setting_label
from compile_budget.log.reader import Log
from compile_budget.log.schema import DEVICE_PARTS
from compile_budget.log.training import request_key_of, with_earlier_gradients
from compile_budget.units import format_bytes

from .tables import Unit

UNPLANNED = "measured beyond these"
INSIDE, OUTSIDE = "inside our graphs", "outside our graphs"
_NAMES = {"state": "optimizer state", "other": "buffers and inputs", "outside": OUTSIDE}
PARTS = [_NAMES.get(part, part) for part in DEVICE_PARTS]
# The chart has about this many pixels across, so more steps would only slow the browser.
_MOST_STEPS_DRAWN = 1500


@dataclass(frozen=True)
class Run:
    """One training run on one rank, with the steps that it logged."""

    id: str
    label: str
    limit: int | None
    steps: list[Row]  # They are in order, and each has a `batch`, `phase` and `replanned`.

    @property
    def is_whole_device(self) -> bool:
        """Whether it ran under `device_memory`, so that its peaks are the whole device's."""
        return "device_memory" in self.steps[0]


def runs_of(log: Log, model: str, plans: Sequence[Row]) -> list[Run]:
    """Return the model's training runs, the newest first. `plans` are that model's plans."""
    own = (row for row in log.rows("device_steps") if row["model"] == model)
    runs = [*map(_under_device_memory, by_run(own)), *_trainings(log, plans)]
    return sorted(runs, key=lambda run: run.steps[-1]["created"], reverse=True)


def _label(first: Row, asked: str) -> str:
    parts = (asked, first["device"], first["rank"] and f"rank {first['rank']}")
    return " · ".join(filter(None, (*parts, f"{first['created']:%Y-%m-%d %H:%M:%S} UTC")))


def _under_device_memory(newest: list[Row]) -> Run:
    """Make a run from its rows of `device_steps`, which are given newest first."""
    first, limit = newest[-1], newest[0]["device_memory"]
    label = _label(first, f"device_memory {format_bytes(limit)}")
    return Run(f"{first['step_id']}-{first['rank']}", label, limit, newest[::-1])


def _trainings(log: Log, plans: Sequence[Row]) -> list[Run]:
    """Return the runs under other limits, but for those of `compare` and `tune`.

    Those two are shown on the Compare page.
    """
    measured = {each for row in log.rows("measurements") for each in row["graph_ids"] or ()}
    by_id = {plan["graph_id"]: plan for plan in plans if plan["graph_id"] not in measured}
    runs: dict[object, list[Row]] = defaultdict(list)
    seen: set[str] = set()
    for row in reversed(newest_first(log.rows("measured_steps"))):
        if ran := [each for each in row["graph_ids"] or () if each in by_id]:
            steps = runs[request_key_of(by_id[ran[0]]), row["rank"]]
            known = {"batch": len(steps) + 1, "phase": "training", "warnings": None}
            steps.append(row | known | {"replanned": not seen.issuperset(ran)})
            seen.update(ran)
    return [_training(steps) for steps in runs.values()]


def _training(steps: list[Row]) -> Run:
    measured = iter(with_earlier_gradients([x for x in steps if x["peak_bytes"] is not None]))
    steps = [x if x["peak_bytes"] is None else _with_earlier_in_peak(next(measured)) for x in steps]
    first = steps[0]
    asked = setting_label(first["solver"], first["activation_memory_budget"], first["peak_memory"])
    return Run(first["graph_ids"][0], _label(first, asked), first["peak_memory"], steps)


def _with_earlier_in_peak(step: Row) -> Row:
    """Return the step with the earlier gradients added to its peak, as Compare counts it."""
    earlier = step["total_bytes"] - step["peak_bytes"]
    return step | {"peak_bytes": step["total_bytes"], "earlier_gradient_bytes": earlier}


def parts_of(step: Row, unit: Unit) -> pd.DataFrame:
    """Return a row for each part of the step's peak, in `unit`, or none if the log has no parts."""
    if "device_memory" in step:
        sizes = {
            name: step[f"{part}_bytes"] for name, part in zip(PARTS, DEVICE_PARTS, strict=True)
        }
        if (beyond := (step["peak_bytes"] or 0) - step["predicted_peak_bytes"]) > 0:
            sizes[UNPLANNED] = beyond
    elif step["inside_bytes"] is not None:
        sizes = {INSIDE: step["inside_bytes"], OUTSIDE: step["outside_bytes"]}
        if earlier := step["earlier_gradient_bytes"]:
            sizes["gradients"] = earlier
    else:
        sizes = {}
    rows = [(place, name, size / unit.bytes) for place, (name, size) in enumerate(sizes.items())]
    return pd.DataFrame(rows, columns=["place", "part", "size"])


def steps_frame(run: Run, unit: Unit) -> pd.DataFrame:
    """Return the run's steps for the chart, with their peaks in `unit`.

    A long run is thinned to the highest step of each stretch. Steps that were planned anew or
    missed the limit all stay.
    """
    columns = ["batch", "phase", "shapes", "replanned", "fits"]
    rows = pd.DataFrame(run.steps).astype({"peak_bytes": float, "predicted_peak_bytes": float})
    is_measured = rows["peak_bytes"].notna()
    size = rows["peak_bytes"].fillna(rows["predicted_peak_bytes"]) / unit.bytes
    rows = rows[columns].assign(size=size, measured=is_measured, missed=rows["fits"].eq(False))
    stretch = rows.index * _MOST_STEPS_DRAWN // len(rows)
    highest = rows["size"].fillna(0).groupby([stretch, rows["phase"]]).idxmax()
    return rows[rows.index.isin(highest) | rows["replanned"] | rows["missed"]].drop(columns="fits")


def calls_frame(calls: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Return what each call keeps on the device, in `unit`, and the percentage that it recomputes.

    Plans are numbered in the order of the page's links to Decisions.
    """
    plans = pd.Series(pd.factorize(calls["graph_id"])[0] + 1, calls.index).astype(str)
    rows = [x.replace("plan", f"plan {y}") for x, y in zip(calls["row"], plans, strict=True)]
    kept = calls["kept_bytes"] + calls["input_bytes"] * calls["input"].eq("device")
    recomputed = 100 * calls["recomputed_flops"] / calls["flops"].where(calls["flops"] > 0)
    named = calls[["position", "module", "block", "input"]]
    return named.assign(row=rows, size=kept / unit.bytes, recomputed=recomputed)


def step_label(step: Row) -> str:
    """Return the step's text in the select box: its number, phase, input shapes and peak."""
    peak = "not measured" if step["peak_bytes"] is None else format_bytes(step["peak_bytes"], True)
    parts = (
        f"{step['batch']}: {step['phase']}",
        step["phase"] != "optimizer" and step["shapes"],
        "refused" if step["fits"] is False and step["peak_bytes"] is None else peak,
        step["replanned"] and "planned anew",
    )
    return " · ".join(filter(None, parts))
