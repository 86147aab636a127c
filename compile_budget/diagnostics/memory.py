"""Build the log rows for a plan's memory: over the step, and tensor by tensor at its peak."""

from __future__ import annotations

from compile_budget.diagnostics.naming import described, parameters_of, traced_name
from compile_budget.log import UNNAMED_BYTES, Row
from compile_budget.partition.choice import Choice
from compile_budget.planning.explain import live_in, timeline
from compile_budget.planning.simulator import Bytes, Plan


def timeline_rows(choice: Choice, plan: Plan, memory: Bytes) -> list[Row]:
    """Return a row for each slot, which splits its entry in `memory` by kind of tensor."""
    nodes, kinds = choice.translation.op_nodes, timeline(plan, memory)
    parts = {f"{kind}_bytes": sizes.tolist() for kind, sizes in kinds.items()}
    rows = []
    for slot, total in enumerate(memory.tolist()):
        last_node = nodes[plan.schedule.steps[plan.schedule.slot_first_step[slot + 1] - 1]]
        rows.append(
            {column: sizes[slot] for column, sizes in parts.items()}
            | {"step": slot, "total_bytes": total, "node": last_node.name if last_node else ""}
            | {"phase": "forward" if slot < plan.boundary_slot else "backward"}
        )
    return rows


def peak_rows(choice: Choice, plan: Plan, memory: Bytes) -> list[Row]:
    """Return a row for each tensor that is live at the peak, and rows for unattributed bytes.

    They add up to the peak, and by kind to the timeline's figures.
    """
    translation, names = choice.translation, choice.request.capture.names
    slot, parameters = int(memory.argmax()), parameters_of(choice)
    left = {kind: int(sizes[slot]) for kind, sizes in timeline(plan, memory).items()}
    rows = []
    for value, kind in live_in(plan, slot):
        node = translation.value_nodes[value]
        # The code may have freed or overwritten what the simulator still holds.
        if size := min(plan.graph.sizes[value], left[kind]):
            row = described(node, translation, names) | {"node": traced_name(node)}
            rows.append(row | parameters.get(value, {}) | {"kind": kind, "bytes": size})
            left[kind] -= size
    # Scratch belongs to the running kernel. None runs at the forward/backward boundary or at the
    # end, so the one before is named.
    so_far = plan.schedule.steps[: plan.schedule.slot_first_step[slot + 1]]
    running = next(filter(None, (translation.op_nodes[index] for index in reversed(so_far))), None)
    unnamed = (names.place_of(running) if running else {"module": ""}) | {"node": UNNAMED_BYTES}
    return rows + [unnamed | {"kind": kind, "bytes": size} for kind, size in left.items() if size]
