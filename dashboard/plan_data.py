"""One plan's rows, reshaped for the Decisions and Diff pages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from compile_budget.log import UNNAMED_BYTES, Row
from compile_budget.log.queries import module_label

from .names import shortened
from .tables import Unit
from .vega import KIND_COLOURS

# At half a page's width, more steps would slow the browser and be too thin to see.
_MOST_STEPS_DRAWN = 300
# The other ops share one column of the map, so that each cell stays wide enough for its figure.
_MOST_OPS_DRAWN = 16
_UP_TO_FIRST_INDEX = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")
_SEARCHED = ("node", "op", "source", "reason")
_VIEW_OF = re.compile(r"a view of (\S+),")
# A longer name would take room from the map's cells.
_MOST_LAYER_CHARACTERS = 30
OTHER_OPS = "other ops"
IN_TILES, ON_THE_HOST = "in tiles", "on the host"


def reference_lines(plan: Row, unit: Unit) -> pd.DataFrame:
    """Return the timeline's dashed lines, in `unit`: the plan's limit, or plain compile's peak.

    The latter stands in for a share with the `peak` solver, which is logged with no limit in bytes.
    """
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
    """Return the memory of each kind after each kernel, in `unit`.

    A long schedule is thinned to the highest step of each stretch, so no peak is lost.
    """
    steps = timeline.sort_values("step", ignore_index=True)
    if len(steps) > _MOST_STEPS_DRAWN:
        stretch = np.arange(len(steps)) * _MOST_STEPS_DRAWN // len(steps)
        steps = steps.loc[steps.groupby([stretch, "phase"])["total_bytes"].idxmax().sort_values()]
    sizes = {kind: steps[f"{kind}_bytes"] / unit.bytes for kind in (*KIND_COLOURS, "total")}
    return steps[["step", "phase", "node"]].assign(**sizes).reset_index(drop=True)


def stages_frame(hand_overs: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Return a row for each planned hand-over stage, with its size and its largest gradient."""
    planned = hand_overs[hand_overs["is_planned"]]
    by_stage = planned.sort_values("bytes", ascending=False, kind="stable").groupby("stage")
    return by_stage.agg(
        step=("step", "first"),
        size=("bytes", lambda sizes: sizes.sum() / unit.bytes),
        largest=("parameter", "first"),
    ).reset_index()


def layer_of(module: str) -> str:
    """Return a module's name up to its first index: `model.layers.3` for `model.layers.3.mlp`.

    A module that is in no list is a layer of its own.
    """
    match = _UP_TO_FIRST_INDEX.match(module)
    return match[0] if match else module_label(module)


def op_family(op: str) -> str:
    """Return an op's plain name: `softmax` for `aten._softmax.default` and for its results."""
    parts = op.partition("[")[0].split(".")
    name = parts[1] if len(parts) > 1 else parts[0]
    return re.sub(r"^_*(native_|scaled_dot_product_|low_memory_)?|_(for_cpu|with_\w+)$", "", name)


def nodes_frame(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return a plan's `decisions` in the forward's order, with the columns that the pages add.

    These are each node's `layer` and `column` in the map, its decision as text, and its op's cost.
    """
    texts = ("module", "source", "reason", "reads", "op", "shape", "dtype")
    nodes = decisions.sort_values("position", ignore_index=True).fillna(dict.fromkeys(texts, ""))
    # An older log calls an op dropped that runs again only on the way to another.
    nodes.loc[(nodes["decision"] == "dropped") & (nodes["recomputations"] > 0), "decision"] = (
        "recomputed"
    )
    families = nodes["op"].map({op: op_family(op) for op in nodes["op"].unique()})
    is_decided = nodes["decision"].isin(["saved", "recomputed"])
    largest = nodes["bytes"][is_decided].groupby(families).sum().nlargest(_MOST_OPS_DRAWN)
    return nodes.assign(
        layer=nodes["module"].map({name: layer_of(name) for name in nodes["module"].unique()}),
        family=families,
        column=families.where(families.isin(largest.index), OTHER_OPS),
        decided=_decided(nodes),
        in_tiles=nodes["tiles"].fillna(0).gt(1) & (nodes["decision"] == "recomputed"),
        on_host=nodes["on_host"].eq(True),
        **_of_the_op(nodes),
    )


def _decided(nodes: pd.DataFrame) -> pd.Series:
    """Return each node's decision as text, which also says if it is in tiles or on the host."""
    tiles, is_hosted = nodes["tiles"].fillna(0).astype(int), nodes["on_host"].eq(True)
    how = (" in " + tiles.astype(str) + " tiles").where(tiles > 1, "")
    return nodes["decision"] + how.where(nodes["decision"] == "recomputed", "").mask(
        is_hosted, " on the host"
    )


def _of_the_op(nodes: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the time and the reruns of the op that makes each node.

    An op with several results has the cost in its own row, while their rows have the bytes.
    """
    by_name = nodes.drop_duplicates("node").set_index("node")
    is_result = nodes["op"].str.endswith("]") & nodes["reads"].isin(by_name.index)
    owners = nodes["reads"].where(is_result, nodes["node"])
    return {
        "op_seconds": owners.map(by_name["estimated_seconds"]),
        "op_reruns": owners.map(by_name["recomputations"]),
    }


def peaks_frame(peaks: pd.DataFrame, decisions: pd.DataFrame) -> pd.DataFrame:
    """Return the tensors that are live at the peak, the largest first.

    An older log describes only the forward's tensors, so those facts come from `decisions`.
    """
    forward = decisions.drop_duplicates("node").set_index("node")
    texts = {
        column: peaks[column].fillna(peaks["node"].map(forward[column])).fillna("")
        for column in ("op", "source", "shape", "module")
    }
    described = peaks.assign(**texts, parameter=peaks["parameter"].fillna(""))
    ordered = described.sort_values("bytes", ascending=False, kind="stable")
    unnamed = ordered[is_unnamed := ordered["node"] == UNNAMED_BYTES]
    # Memory that belongs to no tensor comes last, in one row.
    rest = unnamed.head(1).assign(bytes=unnamed["bytes"].sum(), kind="temporaries")
    return pd.concat([ordered[~is_unnamed], rest])


def layer_map(nodes: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Return the saved and recomputed size for each layer and op, in the forward's order."""
    decided = nodes[nodes["decision"].isin(["saved", "recomputed"]) & (nodes["bytes"] > 0)]
    size = decided["bytes"] / unit.bytes
    saved = size.where(decided["decision"] == "saved", 0)
    cells = (
        decided.assign(saved=saved, recomputed=size - saved, size=size)
        .assign(tiled=size * decided["in_tiles"], hosted=size * decided["on_host"])
        .groupby(["layer", "column"], sort=False)[
            ["saved", "recomputed", "size", "tiled", "hosted"]
        ]
        .sum()
        .reset_index()
    )
    names = cells["layer"].map(shortened(cells["layer"].unique(), _MOST_LAYER_CHARACTERS))
    return cells.assign(share=cells["recomputed"] / cells["size"], name=names)


@dataclass(frozen=True)
class Filters:
    """The reader's filters on the list of nodes. One that is empty lets every node pass."""

    decisions: Sequence[str] = ()
    families: Sequence[str] = ()
    text: str = ""
    only_with_memory: bool = False
    cell: tuple[str, str] | None = None


def filtered(nodes: pd.DataFrame, filters: Filters) -> pd.DataFrame:
    """Return the rows of `nodes_frame` that pass all of the filters."""
    keep = pd.Series(True, nodes.index)
    if filters.decisions:
        how = (nodes["in_tiles"] & (IN_TILES in filters.decisions)) | (
            nodes["on_host"] & (ON_THE_HOST in filters.decisions)
        )
        keep &= nodes["decision"].isin(filters.decisions) | how
    if filters.families:
        keep &= nodes["family"].isin(filters.families)
    if filters.only_with_memory:
        keep &= nodes["bytes"] > 0
    if filters.cell:
        keep &= (nodes["layer"] == filters.cell[0]) & (nodes["column"] == filters.cell[1])
    if words := filters.text.split():
        texts = [nodes[column] for column in _SEARCHED]
        text = nodes["module"].map(module_label).str.cat([nodes["decided"], *texts], sep=" ")
        for word in words:
            keep &= text.str.contains(word, case=False, regex=False)
    return nodes[keep]


@dataclass(frozen=True)
class RecomputeChain:
    """The ops that must run to recompute one node, and the values that they start from."""

    rerun: pd.DataFrame  # These are in the order that they run, and end with the node itself.
    starts_from: pd.DataFrame  # These are the saved values and inputs whose memory they read.


def recompute_chain(nodes: pd.DataFrame, name: str) -> RecomputeChain:
    """Return what must run to recompute the node `name` from inputs and saved values."""
    columns = (nodes[column].tolist() for column in ("node", "op", "decision", "reads", "reason"))
    by_name = {node: rest for node, *rest in zip(*columns, strict=True)}
    rerun, starts_from, waiting = {name}, set(), [name]
    while waiting:
        op, _, reads, _ = by_name[waiting.pop()]
        for source in reads.split():
            if source in rerun or source not in by_name:
                continue
            # One result of an op needs that op, even if its other results are saved.
            if by_name[source][1] in ("saved", "input") and not op.endswith("]"):
                view = _VIEW_OF.match(by_name[source][3])
                starts_from.add(view[1] if view else source)
            else:
                rerun.add(source)
                waiting.append(source)
    return RecomputeChain(nodes[nodes["node"].isin(rerun)], nodes[nodes["node"].isin(starts_from)])
