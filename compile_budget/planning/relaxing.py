"""Spend the room that a plan leaves: on copies that compute hides, and on fewer tiles.

The search takes the smallest tiles and the longest absences, as those reach the lowest peaks.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compile_budget.planning.offloads import Absence, Offload, away_bytes, waiting_seconds
from compile_budget.planning.simulator import Bytes, Plan

# A loop's memory is an estimate, which must not be the cause of another compile.
_ROOM_FOR_TILES = 0.9


def eased(plan: Plan, room: Bytes) -> Plan:
    """No slot's memory grows by more than its room."""
    room = room.clip(min=0)
    if plan.offloads:
        offloads = _without_needless(
            plan, _fetched_ahead(plan, _sent_slowly(plan, room), room), room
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
        most = now.workspace + _ROOM_FOR_TILES * room[slot]
        best = tilings[slot] = min(
            (each for each in op.tilings if each.workspace <= most), key=lambda each: each.seconds
        )
        memory[slot] += best.workspace - now.workspace
        seconds += best.seconds - now.seconds
    return replace(plan, memory=memory, seconds=seconds, tilings=tilings)


# Each of these takes what it uses out of `room`.
def _sent_slowly(plan: Plan, room: Bytes) -> list[Offload]:
    ends, link_free, offloads = np.cumsum(plan.slot_seconds), 0.0, []
    for value, made, (first, *later) in plan.offloads:
        size, leaves = plan.graph.largest_sizes[value], first.leaves
        link_free = max(link_free, ends[made]) + plan.graph.link_seconds(value)
        while (
            ends[leaves] < link_free
            and leaves + 1 < plan.boundary_slot
            and room[leaves + 1] >= size
        ):
            leaves += 1
            room[leaves] -= size
        link_free = min(link_free, ends[leaves])
        offloads.append(Offload(value, made, (first._replace(leaves=leaves), *later)))
    return offloads


def _fetched_ahead(plan: Plan, offloads: list[Offload], room: Bytes) -> list[Offload]:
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


def _without_needless(plan: Plan, offloads: list[Offload], room: Bytes) -> list[Offload]:
    """What was made last is away for the shortest time, and so stays first."""
    left = []
    for value, made, (first, *later) in reversed(offloads):
        size = plan.graph.largest_sizes[value]
        later = [absence for absence in later if not _stays(absence, size, room)]
        if later or not _stays(first, size, room):
            left.append(Offload(value, made, (first, *later)))
    return left[::-1]


def _stays(absence: Absence, size: int, room: Bytes) -> bool:
    span = room[absence.leaves + 1 : absence.returns]
    if stays := bool(span.min(initial=size) >= size):
        span -= size
    return stays
