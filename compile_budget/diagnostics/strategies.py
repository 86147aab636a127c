"""Build the log rows for a plan's tiles, offloads and backward stages."""

from __future__ import annotations

from collections.abc import Sequence

from compile_budget.diagnostics.naming import traced_name
from compile_budget.ir.nodes import input_position
from compile_budget.ir.provenance import ModuleNames, source_line
from compile_budget.ir.sizes import concrete
from compile_budget.ir.tiles import bodies
from compile_budget.log import Row
from compile_budget.partition.choice import Choice
from compile_budget.passes.interface import LeftWhole
from compile_budget.passes.tiling.loops import LOOP_KEY
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation
from compile_budget.verify.staging import Stages


def tile_rows(
    translation: Translation, plan: Plan, names: ModuleNames, untiled: Translation | None = None
) -> list[Row]:
    """Return a row for each run of a loop over tiles.

    With `untiled`, `extra_seconds` is the loop's time less that of the ops that it replaces. Each
    op is credited only to the first loop that does its work.
    """
    rows, ops = [], untiled.op_of.items() if untiled else ()
    left = {node.name for node in translation.op_of}
    seconds = {
        x.name: untiled.graph.ops[i].seconds for x, i in ops if untiled and x.name not in left
    }
    for slot, tiling in sorted(plan.tilings.items()):
        node = translation.node_in(plan, slot)
        loop, operands = node.meta[LOOP_KEY], [x.meta["val"] for x in node.args[2]]
        fewest = min(translation.graph.ops[translation.op_of[node]].tilings)
        extra = tiling.seconds - sum(seconds.pop(name, 0.0) for name in loop.stands_for)
        rows.append(
            {"region": loop.region, **names.place_of(node)}
            | {"step": slot, "phase": "forward" if slot < plan.boundary_slot else "backward"}
            | {"is_loss": loop.is_loss, "rows": concrete(bodies[node.args[0]].rows_in(operands))}
            | {"tiles": tiling.tiles, "bytes": tiling.workspace, "whole_bytes": fewest.workspace}
            | {"estimated_seconds": tiling.seconds, "extra_seconds": extra if untiled else None}
        )
    return rows


def loss_chunks(tiles: Sequence[Row]) -> int:
    """Return the most tiles that any loss among these rows is computed in, or 1."""
    return max((row["tiles"] for row in tiles if row["is_loss"]), default=1)


def whole_rows(left_whole: Sequence[LeftWhole], names: ModuleNames) -> list[Row]:
    """Return a row for each region that could not be tiled, the largest first."""
    return [
        {"region": node.name, "module": names.of(node), "bytes": size, "reason": reason}
        | {"op": str(culprit.target) if culprit else None, "source": source_line(culprit or node)}
        for node, size, reason, culprit in sorted(left_whole, key=lambda each: -each.bytes)
    ]


def transfer_rows(choice: Choice) -> list[Row]:
    """Return a row for each interval in which an offloaded value is off the device."""
    plan, nodes, names = choice.plan, choice.translation.value_nodes, choice.request.capture.names
    return [
        {"node": traced_name(nodes[value]), **names.place_of(nodes[value])}
        | {"bytes": plan.graph.sizes[value], "made": computed_at, **absence._asdict()}
        | {"estimated_seconds": plan.graph.link_seconds(value)}
        for value, computed_at, absences in plan.offloads
        for absence in absences
    ]


def hand_over_rows(choice: Choice, stages: Stages) -> list[Row]:
    """Return a row for each parameter, with the stage that hands its gradient to autograd.

    The last stage has all that the others left. A backward in one stage has no rows.
    """
    plan, translation, capture = choice.plan, choice.translation, choice.request.capture
    if not (groups := stages.planned or stages.optional):
        return []
    ends = [*plan.stage_ends(groups), len(plan.memory) - 1]
    numbers = {parameter: number for number, group in enumerate(groups) for parameter in group}
    inputs = {input_position(x): x for x in translation.joint.info.inputs}
    input_of_result = (
        x for x in stages.gradient_map.input_of_result.values() if x in capture.parameters
    )
    return [
        {"stage": number + 1, "step": ends[number], "parameter": capture.parameters[x]}
        | {
            "bytes": translation.layouts[inputs[x]].touched_bytes,
            "is_planned": bool(stages.planned),
        }
        | capture.names.place_of(inputs[x])
        for number, x in sorted((numbers.get(x, len(groups)), x) for x in input_of_result)
    ]
