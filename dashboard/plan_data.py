"""One plan's rows, reshaped for the Decisions and Diff pages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from compile_budget.log import Row
from compile_budget.log.plans import is_planned
from compile_budget.log.queries import setting_label
from compile_budget.log.settings import measured_setting
from compile_budget.units import format_bytes

from .tables import Unit, labelled
from .vega import KIND_COLOURS

_MOST_STEPS_DRAWN = 300
_MOST_OPS_DRAWN = 16
_UP_TO_FIRST_INDEX = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")
_SEARCHED = ("node", "op", "module", "source", "reason")
OTHER_OPS = "other ops"


def label_of(plan: Row) -> str:
    return setting_label(plan["solver"], plan["activation_memory_budget"], plan["peak_memory"])


def plan_labels(plans: Sequence[Row]) -> dict[str, Row]:
    def describe(plan: Row) -> str:
        parts = (
            label_of(plan),
            plan["step_id"] and "part of a step",
            f"needs {format_bytes(plan['predicted_peak_bytes'])}"
            if is_planned(plan)
            else "not planned",
            plan["device"],
            plan["shapes"] and f"inputs {plan['shapes']}",
            plan["rank"] and f"rank {plan['rank']}",
            f"{plan['created']:%Y-%m-%d %H:%M:%S} UTC",
        )
        return " · ".join(part for part in parts if part)

    return labelled((describe(plan), plan) for plan in plans)


def verdict(plan: Row, measurements: Sequence[Row]) -> str:
    """A step that ran this plan and went wrong overrules the prediction."""
    for row in measurements:
        if plan["graph_id"] in (row["graph_ids"] or ()):
            measured = measured_setting(row, []).verdict()
            if measured not in ("fits", "ok"):
                return measured
    return "fits" if plan["fits"] else "does not fit"


def reference_lines(plan: Row, unit: Unit) -> pd.DataFrame:
    """A share with the `peak` solver is logged without a limit in bytes."""
    limits = {
        "limit on the whole step" if plan["step_id"] else "limit": plan["peak_memory"],
        "limit on saved bytes": None if plan["peak_memory"] else plan["saved_limit_bytes"],
    }
    lines = {name: size for name, size in limits.items() if size is not None}
    rows = [(name, size / unit.bytes, True) for name, size in lines.items()]
    if not rows and plan["plain_peak_bytes"] is not None:
        rows = [("plain compile's peak", plan["plain_peak_bytes"] / unit.bytes, False)]
    return pd.DataFrame(rows, columns=["name", "size", "is_limit"])


def timeline_steps(timeline: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """A long schedule is thinned to the highest step of each stretch, so no peak is lost."""
    steps = timeline.sort_values("step", ignore_index=True)
    if len(steps) > _MOST_STEPS_DRAWN:
        stretch = np.arange(len(steps)) * _MOST_STEPS_DRAWN // len(steps)
        steps = steps.loc[steps.groupby([stretch, "phase"])["total_bytes"].idxmax().sort_values()]
    sizes = {kind: steps[f"{kind}_bytes"] / unit.bytes for kind in (*KIND_COLOURS, "total")}
    return steps[["step", "phase", "node"]].assign(**sizes).reset_index(drop=True)


def stages_frame(hand_overs: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """One row for each stage that the timeline counts on, named after its largest gradient."""
    planned = hand_overs[hand_overs["is_planned"]]
    by_stage = planned.sort_values("bytes", ascending=False, kind="stable").groupby("stage")
    return by_stage.agg(
        step=("step", "first"),
        size=("bytes", lambda sizes: sizes.sum() / unit.bytes),
        largest=("parameter", "first"),
    ).reset_index()


def layer_of(module: str) -> str:
    """`model.layers.3.mlp.up` is in `model.layers.3`. A module outside any list is its own."""
    match = _UP_TO_FIRST_INDEX.match(module)
    return match[0] if match else module or "(top level)"


def op_family(op: str) -> str:
    """`aten._softmax.default` and each result of it are `softmax`."""
    parts = op.partition("[")[0].split(".")
    name = parts[1] if len(parts) > 1 else parts[0]
    return re.sub(r"^_*(native_|scaled_dot_product_|low_memory_)?|_(for_cpu|with_\w+)$", "", name)


def nodes_frame(decisions: pd.DataFrame) -> pd.DataFrame:
    """In the forward's order, with each node's row and column in the map."""
    texts = ("module", "source", "reason", "reads", "op", "shape", "dtype")
    nodes = decisions.sort_values("position", ignore_index=True).fillna(dict.fromkeys(texts, ""))
    families = nodes["op"].map({op: op_family(op) for op in nodes["op"].unique()})
    is_decided = nodes["decision"].isin(["saved", "recomputed"])
    largest = nodes["bytes"][is_decided].groupby(families).sum().nlargest(_MOST_OPS_DRAWN)
    return nodes.assign(
        layer=nodes["module"].map({name: layer_of(name) for name in nodes["module"].unique()}),
        family=families,
        column=families.where(families.isin(largest.index), OTHER_OPS),
    )


def layer_map(nodes: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Saved and recomputed size for each layer and op, in the forward's order."""
    decided = nodes[nodes["decision"].isin(["saved", "recomputed"]) & (nodes["bytes"] > 0)]
    size = decided["bytes"] / unit.bytes
    saved = size.where(decided["decision"] == "saved", 0)
    cells = (
        decided.assign(saved=saved, recomputed=size - saved, size=size)
        .groupby(["layer", "column"], sort=False)[["saved", "recomputed", "size"]]
        .sum()
        .reset_index()
    )
    return cells.assign(share=cells["recomputed"] / cells["size"])


@dataclass(frozen=True)
class Filters:
    decisions: Sequence[str] = ()
    families: Sequence[str] = ()
    text: str = ""
    only_with_memory: bool = False
    cell: tuple[str, str] | None = None


def filtered(nodes: pd.DataFrame, filters: Filters) -> pd.DataFrame:
    keep = pd.Series(True, nodes.index)
    if filters.decisions:
        keep &= nodes["decision"].isin(filters.decisions)
    if filters.families:
        keep &= nodes["family"].isin(filters.families)
    if filters.only_with_memory:
        keep &= nodes["bytes"] > 0
    if filters.cell:
        keep &= (nodes["layer"] == filters.cell[0]) & (nodes["column"] == filters.cell[1])
    if filters.text:
        found = [nodes[c].str.contains(filters.text, case=False, regex=False) for c in _SEARCHED]
        keep &= pd.concat(found, axis=1).any(axis=1)
    return nodes[keep]


@dataclass(frozen=True)
class Chain:
    rerun: pd.DataFrame  # in the order that they run, ending with the node itself
    starts_from: pd.DataFrame  # the saved values and inputs that they read


def recompute_chain(nodes: pd.DataFrame, name: str) -> Chain:
    """What must run to remake a node when only the other saved values and the inputs are left."""
    columns = (nodes[column].tolist() for column in ("node", "op", "decision", "reads"))
    by_name = {node: rest for node, *rest in zip(*columns, strict=True)}
    rerun, starts_from, waiting = {name}, set(), [name]
    while waiting:
        op, _, reads = by_name[waiting.pop()]
        for source in reads.split():
            if source in rerun or source not in by_name:
                continue
            # One result of an op needs that op, even if its other results are saved.
            if by_name[source][1] in ("saved", "input") and not op.endswith("]"):
                starts_from.add(source)
            else:
                rerun.add(source)
                waiting.append(source)
    return Chain(nodes[nodes["node"].isin(rerun)], nodes[nodes["node"].isin(starts_from)])
