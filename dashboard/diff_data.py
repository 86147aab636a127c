"""What differs between two plans of one graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import pandas as pd

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, newest_first
from compile_budget.log.schema import PLAIN
from compile_budget.log.settings import measured_setting

from .plan_data import OTHER_OPS
from .tables import Unit

# A graph's dtype is not logged, but it shows in the saved size.
_SAME_GRAPH = (
    *("model", "device", "compiler", "torch_version"),
    *("shapes", "flops", "plain_saved_bytes"),
)
_MOST_OPS_DRAWN = 7
_ABSENT = {"decision": "absent", "recomputations": 0, "reason": ""}


def _graph_of(plan: Row) -> Hashable:
    return tuple(plan[column] for column in _SAME_GRAPH)


def with_a_partner(plans: Sequence[Row]) -> list[Row]:
    planned = list(filter(is_planned, plans))
    counts = Counter(map(_graph_of, planned))
    return [plan for plan in planned if counts[_graph_of(plan)] > 1]


def partners(plan: Row, plans: Sequence[Row]) -> list[Row]:
    return [other for other in plans if other is not plan and _graph_of(other) == _graph_of(plan)]


def most_unlike(plan: Row, others: Sequence[Row]) -> int:
    """The index of the plan whose peak is furthest from this one's."""
    gaps = [abs(other["predicted_peak_bytes"] - plan["predicted_peak_bytes"]) for other in others]
    return gaps.index(max(gaps))


def figures(plan: Row, measurements: Sequence[Row]) -> dict[str, float | None]:
    """Measured figures count only if this graph was the whole step, timed against plain compile."""
    alone = [row for row in measurements if row["graph_ids"] == [plan["graph_id"]]]
    sound = [row for row in newest_first(alone) if measured_setting(row, []).is_sound]
    measured = sound[0] if sound else {}
    is_against_plain = measured.get("timed_against") == PLAIN
    return {
        "predicted_peak": plan["predicted_peak_bytes"],
        "saved": plan["saved_bytes"],
        "predicted_seconds": plan["estimated_seconds"],
        "measured_peak": measured.get("peak_bytes"),
        "measured_time": measured["time_ratio"] if is_against_plain else None,
    }


def flips(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Nodes whose decision or number of reruns differs, leaving out views, which only follow."""
    shared = ["node", "op", "family", "module", "bytes"]
    # One node has another source line or cost once its file has moved or the machine differs.
    unsteady = ["source", "estimated_seconds"]
    own = ["decision", "recomputations", "reason", *unsteady]
    both = a[[*shared, *own]].merge(b[[*shared, *own]], "outer", shared, suffixes=("_a", "_b"))
    for column in unsteady:
        both[column] = both.pop(f"{column}_b").fillna(both.pop(f"{column}_a"))
    both = both.fillna(
        {f"{column}_{side}": value for side in "ab" for column, value in _ABSENT.items()}
    )
    reruns = both["recomputations_b"] - both["recomputations_a"]
    saved = (both["decision_b"] == "saved").astype(int) - (both["decision_a"] == "saved")
    flipped = (both["decision_a"] != both["decision_b"]) & (both["bytes"] > 0)
    changed = both.assign(
        saved_bytes_change=saved * both["bytes"],
        seconds_change=reruns * both["estimated_seconds"],
    )[flipped | (reruns != 0)]
    by_effect = ["saved_bytes_change", "seconds_change"]
    return changed.sort_values(by_effect, key=abs, ascending=False, ignore_index=True)


def with_reruns(decision: pd.Series, recomputations: pd.Series) -> list[str]:
    return [
        f"{what}, {count:.0f} rerun{'s' if count > 1 else ''}"
        if count > (what == "recomputed")
        else what
        for what, count in zip(decision, recomputations, strict=True)
    ]


def saved_change_by_op(flipped: pd.DataFrame, unit: Unit) -> pd.DataFrame:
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
