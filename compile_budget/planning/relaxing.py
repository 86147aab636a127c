"""Spend the memory that a plan leaves on overlapping copies with compute, and on larger tiles.

The search takes the smallest tiles and the longest offloads, as those reach the lowest peaks.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compile_budget.planning.offloads import Absence, Offload, away_bytes, waiting_seconds
from compile_budget.planning.simulator import Bytes, Plan

# A loop's memory is only an estimate. Larger tiles leave a tenth of the room free, so that an error
# in it does not cause another compile.
_SHARE_OF_ROOM_FOR_TILES = 0.9


def relaxed(plan: Plan, room: Bytes) -> Plan:
    """Return a faster form of the plan, in which no slot grows by more than its bytes in `room`."""
    room = room.clip(min=0)
    if plan.offloads:
        offloads = _without_needless_offloads(
            plan, _with_prefetches(plan, _with_overlapped_sends(plan, room), room), room
        )
        graph, seconds = plan.graph, plan.slot_seconds
        spared = waiting_seconds(graph, plan.offloads, seconds) - waiting_seconds(
            graph, offloads, seconds
        )
        memory = plan.memory + plan.away - away_bytes(graph, offloads, len(room))
        plan = replace(plan, offloads=tuple(offloads), memory=memory, seconds=plan.seconds - spared)
    return _with_fewer_tiles(plan, room) if plan.tilings else plan


def _with_fewer_tiles(plan: Plan, room: Bytes) -> Plan:
    memory, seconds, tilings = plan.memory.copy(), plan.seconds, dict(plan.tilings)
    for slot, now in plan.tilings.items():
        op = plan.graph.ops[plan.schedule.steps[plan.schedule.slot_first_step[slot]]]
        most = now.workspace + _SHARE_OF_ROOM_FOR_TILES * room[slot]
        best = tilings[slot] = min(
            (each for each in op.tilings if each.workspace <= most), key=lambda each: each.seconds
        )
        memory[slot] += best.workspace - now.workspace
        seconds += best.seconds - now.seconds
    return replace(plan, memory=memory, seconds=seconds, tilings=tilings)


# The functions below subtract the memory that they use from `room`, in place.
def _with_overlapped_sends(plan: Plan, room: Bytes) -> list[Offload]:
    """Keep each value on the device until its copy to the host ends, so compute need not wait."""
    ends, link_free, offloads = np.cumsum(plan.slot_seconds), 0.0, []
    for value, computed, (first, *later) in plan.offloads:
        size, leaves = plan.graph.largest_sizes[value], first.leaves
        link_free = max(link_free, ends[computed]) + plan.graph.link_seconds(value)
        while (
            ends[leaves] < link_free
            and leaves + 1 < plan.boundary_slot
            and room[leaves + 1] >= size
        ):
            leaves += 1
            room[leaves] -= size
        link_free = min(link_free, ends[leaves])
        offloads.append(Offload(value, computed, (first._replace(leaves=leaves), *later)))
    return offloads


def _with_prefetches(plan: Plan, offloads: list[Offload], room: Bytes) -> list[Offload]:
    """Start each copy back early enough to end before it is needed, as far as there is room."""
    starts, link_taken = np.r_[0, np.cumsum(plan.slot_seconds)], np.inf
    pairs = [(absence, offload.value) for offload in offloads for absence in offload.absences]
    sooner: dict[tuple[Absence, int], Absence] = {}
    for absence, value in sorted(pairs, key=lambda pair: -pair[0].needed):
        size, returns = plan.graph.largest_sizes[value], absence.returns
        link_taken = min(link_taken, starts[absence.needed]) - plan.graph.link_seconds(value)
        first = max(absence.leaves, plan.boundary_slot) + 1
        while starts[returns] > link_taken and returns > first and room[returns - 1] >= size:
            returns -= 1
            room[returns] -= size
        link_taken = max(link_taken, starts[returns])
        sooner[absence, value] = absence._replace(returns=returns)
    return [x._replace(absences=tuple(sooner[a, x.value] for a in x.absences)) for x in offloads]


def _without_needless_offloads(plan: Plan, offloads: list[Offload], room: Bytes) -> list[Offload]:
    """Keep values on the device where there is room, the latest first: they are away least."""
    left = []
    for value, computed, (first, *later) in reversed(offloads):
        size = plan.graph.largest_sizes[value]
        later = [absence for absence in later if not _reserve_if_fits(absence, size, room)]
        if later or not _reserve_if_fits(first, size, room):
            left.append(Offload(value, computed, (first, *later)))
    return left[::-1]


def _reserve_if_fits(absence: Absence, size: int, room: Bytes) -> bool:
    """Return whether the value fits on the device for this whole span, and if so take the room."""
    span = room[absence.leaves + 1 : absence.returns]
    if fits := bool(span.min(initial=size) >= size):
        span -= size
    return fits
