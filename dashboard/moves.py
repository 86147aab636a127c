"""A plan's tiles, hand-overs and offloads, each with what it spares and what it costs."""

from __future__ import annotations

from typing import Any

import pandas as pd

from compile_budget.log import Row
from compile_budget.log.reader import Log

from .tables import Column, Unit

TILES, WHOLE, HAND_OVER, ON_THE_HOST = "in tiles", "recomputed whole", "handed over", "on the host"
_COLUMNS = ("decision", "what", "module", "source", "how", "spared", "seconds")
EXPLAINED = (
    "Sizes and times are estimates. Tiles spare memory while their loop runs. A region that is run "
    "whole spares what its forward makes and does not keep. A hand-over spares memory from then "
    "on, if the gradients are added to earlier ones or freed in a hook, and costs one pause of the "
    "backward. The host's copies overlap with other work where they can."
)


def moves_of(plan: Row, log: Log) -> pd.DataFrame:
    """Return a row for each of the plan's regions, hand-overs of gradients and offloaded values.

    `spared` is in bytes, and `seconds` is the estimated cost.
    """
    tiles, stages, offloads = (
        log.details(table, plan["graph_id"]) for table in ("tiles", "hand_overs", "transfers")
    )
    rows = [*_tiles(tiles), *_hand_overs(stages), *_offloads(offloads)]
    if tiles.empty and (plan["loss_chunks"] or 1) > 1:  # An older log has only this.
        rows.append((TILES, "the loss", "", "", f"{plan['loss_chunks']} chunks", None, None))
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"spared": float, "seconds": float})


def _tiles(tiles: pd.DataFrame) -> list[tuple[Any, ...]]:
    """Return a row for each region: those in tiles first, then by the memory that they spare."""
    rows = []
    for region, runs in tiles.groupby("region", sort=False):
        first, by_phase = runs.iloc[0], runs.groupby("phase", sort=False)["tiles"].max()
        how = ", ".join(
            f"{phase} in {count} tiles" if count > 1 else f"{phase} whole"
            for phase, count in by_phase.items()
        )
        what = f"the loss, from {region}" if first["is_loss"] else region
        spared, seconds = (runs["whole_bytes"] - runs["bytes"]).max(), runs["extra_seconds"].sum()
        if is_whole := by_phase.max() == 1:
            how, spared = "whole, and made again in the backward", first["whole_bytes"]
        rows.append(
            (
                WHOLE if is_whole else TILES,
                what,
                first["module"],
                first["source"],
                how,
                spared,
                seconds,
            )
        )
    return sorted(rows, key=lambda row: (row[0] == WHOLE, -row[-2]))


def _hand_overs(hand_overs: pd.DataFrame) -> list[tuple[Any, ...]]:
    """Return a row for each stage but the last, which is the backward's end in every plan."""
    rows, early = [], hand_overs[hand_overs["stage"] < hand_overs["stage"].max()]
    for stage, gradients in early.groupby("stage"):
        largest = gradients.loc[gradients["bytes"].idxmax()]
        how = f"{len(gradients)} gradient(s), after kernel {largest['step']}"
        how += "" if largest["is_planned"] else ", only when accumulating"
        place = largest["module"], largest["source"]
        rows.append((HAND_OVER, f"stage {stage}", *place, how, gradients["bytes"].sum(), None))
    return rows


def _offloads(transfers: pd.DataFrame) -> list[tuple[Any, ...]]:
    rows = []
    for node, absences in transfers.groupby("node", sort=False):
        first = absences.iloc[0]
        spans = (f"{each.leaves} to {each.returns}" for each in absences.itertuples())
        how, seconds = (
            f"kernels {', '.join(spans)}",
            first["estimated_seconds"] * (1 + len(absences)),
        )
        rows.append(
            (ON_THE_HOST, node, first["module"], first["source"], how, first["bytes"], seconds)
        )
    return rows


def with_units(moves: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Add the columns `size`, in `unit`, and `cost`, as text, to the rows of `moves_of`."""
    times = (moves["seconds"] * 1e3).map("{:,.2f} ms".format, na_action="ignore").astype(object)
    cost = times.mask(moves["decision"] == HAND_OVER, "one pause").fillna("").astype(str)
    return moves.assign(size=moves["spared"] / unit.bytes, cost=cost)


def columns(unit: Unit) -> dict[str, Column]:
    """Return the table's columns for the rows of `with_units`, to which the page adds `place`."""
    return {
        "decision": Column("Decision"),
        "what": Column("What", widest=160),
        "how": Column("How", widest=330),
        "size": Column(f"Spares ({unit.name})", "%.2f"),
        "cost": Column("Costs"),
        "place": Column("Module"),
    }


def changed(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `moves_of` that only one of two plans has, or that differ between them."""
    both = pd.concat([a.assign(plan="A"), b.assign(plan="B")], ignore_index=True)
    differing = both.drop_duplicates(["decision", "what", "how", "spared"], keep=False)
    order = differing.groupby(["decision", "what"], sort=False).ngroup()
    return differing.iloc[order.argsort(kind="stable")]
