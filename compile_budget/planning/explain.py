"""Explain a plan: what its memory consists of, and why each value is saved or recomputed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from compile_budget.planning.eviction import Evictor
from compile_budget.planning.simulator import Bytes, Plan, held_bytes
from compile_budget.units import MIB, format_bytes


def copy_kinds(plan: Plan) -> list[str]:
    """Label each copy in the schedule as "saved", "recomputed", "gradients" or "temporaries".

    Only the gradients that the step returns count as such. Intermediate ones are temporaries.
    """
    schedule = plan.schedule
    forward = set(plan.graph.forward_values)
    returned = set(schedule.slot_inputs[-1])
    kinds = []
    for copy, value in enumerate(schedule.copy_value):
        born = schedule.born_slot[copy]
        if born < plan.boundary_slot:
            is_saved = value in plan.saved and schedule.last_slot[copy] > plan.boundary_slot
            kinds.append("saved" if is_saved else "temporaries")
        elif value in forward:
            kinds.append("recomputed")
        else:
            is_gradient = copy in returned and born > plan.boundary_slot
            kinds.append("gradients" if is_gradient else "temporaries")
    return kinds


def timeline(plan: Plan, memory: Bytes) -> dict[str, Bytes]:
    """Split `memory`, the total bytes in each slot, by the labels of `copy_kinds`."""
    kinds = np.array(copy_kinds(plan), str)
    rest, parts = memory.copy(), {}
    for kind in ("gradients", "saved", "recomputed"):
        held = held_bytes(plan.graph, plan.schedule, kinds == kind)
        held -= plan.handed * (kind == "gradients") + plan.away * (kind == "saved")
        parts[kind] = held.clip(0, rest)
        rest -= parts[kind]
    return parts | {"temporaries": rest}


def live_in(plan: Plan, slot: int) -> list[tuple[int, str]]:
    """Return the values in memory during a slot, largest first, with their `copy_kinds` labels."""
    graph, schedule = plan.graph, plan.schedule
    is_kernel = graph.is_kernel[schedule.steps[schedule.slot_first_step[slot]]]
    gone = {gradient.value for gradient, last in plan.leaves.items() if last < slot}
    gone |= {
        x.value for x in plan.offloads for each in x.absences if each.leaves < slot < each.returns
    }
    live = [
        (value, kind)
        for value, kind, born, last in zip(
            schedule.copy_value,
            copy_kinds(plan),
            schedule.born_slot,
            schedule.last_slot,
            strict=True,
        )
        if born <= slot <= last and (is_kernel or born < last) and graph.sizes[value]
        if value not in gone
    ]
    return sorted(live, key=lambda pair: -graph.sizes[pair[0]])


def rate(seconds: float, size: int) -> str:
    """Format the time that it costs to free `size` bytes, for a reason in the log."""
    milliseconds = max(seconds, 0) * 1e3
    return (
        f"{milliseconds:.3g} ms to free {format_bytes(size)} "
        f"({milliseconds * MIB / max(size, 1):.3g} ms per MiB)"
    )


def reasons(plan: Plan, name_of: Callable[[int], str]) -> dict[int, str]:
    """Map each saved or recomputed value to the reason for it. `name_of` gives an op's name."""
    graph = plan.graph
    runs = Counter(plan.repeats)
    read_in_backward = {v for inputs in graph.group_inputs[graph.boundary + 1 :] for v in inputs}
    feeds = {value: index for index in reversed(plan.repeats) for value in graph.ops[index].reads}
    result = {}
    for index, count in runs.items():
        op, times = graph.ops[index], f", {count} times over" if count > 1 else ""
        for value in op.writes:
            if value in read_in_backward or (graph.is_kernel[index] and value in feeds):
                result[value] = (
                    f"recomputing it costs {rate(op.seconds, graph.sizes[value])}{times}"
                )
            elif value in feeds:
                result[value] = f"needed to recompute {name_of(feeds[value])}{times}"

    for value in plan.saved:
        if value in graph.outputs:
            result[value] = "the model returns it, so it is in memory anyway"
        else:
            result[value] = (
                "dropping it would free nothing: it is needed as soon as backward starts"
            )
    evictor = Evictor(plan, target=plan.peak)
    for gap in evictor.gaps():
        if gap.first_time <= graph.boundary < gap.next_time:
            move = evictor.price(gap)
            result[gap.value] = (
                f"recomputing it would cost {rate(move.seconds, move.freed)}"
                if move
                else "recomputing it would hold at least as much memory, or rerun too long a chain"
            )
    for value in graph.hosted & plan.saved:
        result[value] = "it could wait in host memory, but the device has room for it"
    for offload in plan.offloads:
        copies = rate(
            graph.link_seconds(offload.value) * (1 + len(offload.absences)),
            graph.sizes[offload.value],
        )
        result[offload.value] = f"it waits in host memory, and its copies take {copies}"
    return result
