"""What differs between two plans of one graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import pandas as pd

from compile_budget.log import Row
from compile_budget.log.plans import is_planned
from compile_budget.log.schema import PLAIN
from compile_budget.log.settings import Setting

from .plan_data import OTHER_OPS
from .tables import Unit

_SAME_GRAPH = ("model", "device", "compiler", "torch_version", "shapes", "flops", "graph_hash")
# The other ops share one bar, which keeps the chart short.
_MOST_OPS_DRAWN = 7
_ABSENT = {"decision": "absent", "decided": "not in it", "recomputations": 0, "reason": ""}
_ABSENT |= {"on_host": False}


def _graph_of(plan: Row) -> Hashable:
    """Return a key that is equal for plans of one graph, on one device and at one size."""
    # An older log has no hash, but an edit or another dtype shows in the saved size.
    size = None if plan["graph_hash"] else plan["plain_saved_bytes"]
    return is_planned(plan), size, *(plan[column] for column in _SAME_GRAPH)


def partners(plan: Row, plans: Sequence[Row]) -> list[Row]:
    """Return the other `plans` that are of the same graph as `plan`, and so can be diffed."""
    return [other for other in plans if other is not plan and _graph_of(other) == _graph_of(plan)]


def most_unlike(plan: Row, others: Sequence[Row]) -> int:
    """Return the index in `others` of the plan whose predicted peak is furthest from `plan`'s."""
    gaps = [abs(other["predicted_peak_bytes"] - plan["predicted_peak_bytes"]) for other in others]
    return gaps.index(max(gaps))


def figures(plan: Row, ran: Setting, measurements: Sequence[Row]) -> dict[str, float | None]:
    """Return the plan's headline figures, with None for those that were not measured.

    `ran` is the plan's `outcome`. A measured time counts only if this graph was the whole step, and
    was timed against plain compile.
    """
    alone = (row for row in measurements if row["graph_ids"] == [plan["graph_id"]])
    is_timed = ran.measured and any(row["timed_against"] == PLAIN for row in alone)
    return {
        "predicted_peak": plan["predicted_peak_bytes"],
        "saved": plan["saved_bytes"],
        "predicted_seconds": plan["estimated_seconds"],
        "measured_peak": ran.peak_bytes if ran.peak_measured and ran.is_sound else None,
        "measured_time": ran.time_ratio if is_timed and ran.is_sound else None,
    }


def flips(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Return the nodes whose decision or number of reruns differs, the largest change first.

    `a` and `b` come from `nodes_frame`. Views are left out, as they only follow their owners. A
    node that a rewrite put into only one plan is listed if it is saved.
    """
    shared = ["node", "op", "family", "module", "bytes"]
    # One node has another source line or cost once its file has moved or the machine differs.
    unsteady = ["source", "estimated_seconds"]
    own = ["decision", "decided", "on_host", "recomputations", "reason", *unsteady]
    both = a[[*shared, *own]].merge(b[[*shared, *own]], "outer", shared, suffixes=("_a", "_b"))
    for column in unsteady:
        both[column] = both.pop(f"{column}_b").fillna(both.pop(f"{column}_a"))
    both = both.fillna(
        {f"{column}_{side}": value for side in "ab" for column, value in _ABSENT.items()}
    )
    reruns = both["recomputations_b"] - both["recomputations_a"]
    hosted = [both[f"on_host_{side}"].astype(int) for side in "ab"]
    here = [(both[f"decision_{x}"] == "saved") * (1 - y) for x, y in zip("ab", hosted, strict=True)]
    saved = here[1] - here[0]
    has_an_effect = (both["bytes"] > 0) | (both["estimated_seconds"] > 0)
    flipped = (both["decided_a"] != both["decided_b"]) & (both["bytes"] > 0)
    is_in_both = (both["decision_a"] != "absent") & (both["decision_b"] != "absent")
    changed = both.assign(
        saved_bytes_change=saved * both["bytes"],
        host_bytes_change=(hosted[1] - hosted[0]) * both["bytes"],
        seconds_change=reruns * both["estimated_seconds"],
    )[(flipped | (reruns != 0)) & has_an_effect & (is_in_both | (saved != 0))]
    by_effect = ["saved_bytes_change", "seconds_change"]
    return changed.sort_values(by_effect, key=abs, ascending=False, ignore_index=True)


def with_reruns(decision: pd.Series, recomputations: pd.Series) -> list[str]:
    """Return each decision as text, with its number of reruns unless the decision implies it."""
    return [
        f"{what}, {count:.0f} rerun{'s' if count > 1 else ''}"
        if count > what.startswith("recomputed")
        else what
        for what, count in zip(decision, recomputations, strict=True)
    ]


def saved_change_by_op(flipped: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Sum the change in saved size over the rows of `flips`, in `unit`, by op and direction."""
    moved = flipped[flipped["saved_bytes_change"] != 0]
    size = moved["saved_bytes_change"] / unit.bytes
    largest = size.abs().groupby(moved["family"]).sum().nlargest(_MOST_OPS_DRAWN).index
    direction = (size > 0).map({True: "saved only in B", False: "saved only in A"})
    totals = (
        moved.assign(size=size, direction=direction)
        .assign(family=moved["family"].where(moved["family"].isin(largest), OTHER_OPS))
        .groupby(["family", "direction"], as_index=False)
        .agg(size=("size", "sum"), nodes=("size", "count"))
    )
    return totals.sort_values("size", key=abs, ascending=False)
