"""Log rows for what a plan does besides saving and recomputing: tiles, and trips to the host."""

from __future__ import annotations

from collections.abc import Sequence

from compile_budget.ir.provenance import ModuleNames, source_line
from compile_budget.ir.sizes import concrete
from compile_budget.ir.tiles import bodies
from compile_budget.log import Row
from compile_budget.passes.interface import LeftWhole
from compile_budget.passes.tiling.loops import LOOP_KEY
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation


def tile_rows(translation: Translation, plan: Plan, names: ModuleNames) -> list[Row]:
    """One for each run of a loop."""
    rows = []
    for slot, tiling in plan.tilings.items():
        node = translation.node_in(plan, slot)
        loop, operands = node.meta[LOOP_KEY], [x.meta["val"] for x in node.args[2]]
        rows.append(
            {"region": loop.region, "module": names.of(node), "source": source_line(node)}
            | {"step": slot, "phase": "forward" if slot < plan.turn_slot else "backward"}
            | {"is_loss": loop.is_loss, "rows": concrete(bodies[node.args[0]].rows_in(operands))}
            | {"tiles": tiling.tiles, "bytes": tiling.workspace}
            | {"estimated_seconds": tiling.seconds}
        )
    return rows


def loss_chunks(tiles: Sequence[Row]) -> int:
    return max((row["tiles"] for row in tiles if row["is_loss"]), default=1)


def whole_rows(left_whole: Sequence[LeftWhole], names: ModuleNames) -> list[Row]:
    """The largest first."""
    return [
        {"region": node.name, "module": names.of(node), "bytes": size, "reason": reason}
        | {"op": str(culprit.target) if culprit else None, "source": source_line(culprit or node)}
        for node, size, reason, culprit in sorted(left_whole, key=lambda each: -each.bytes)
    ]


def transfer_rows(translation: Translation, plan: Plan, names: ModuleNames) -> list[Row]:
    """One for each time that a value is away from the device."""
    return [
        {"node": (node := translation.value_nodes[value]).name, "module": names.of(node)}
        | {"bytes": plan.graph.sizes[value], "made": made, **absence._asdict()}
        | {"estimated_seconds": plan.graph.link_seconds(value)}
        for value, made, absences in plan.trips
        for absence in absences
    ]
