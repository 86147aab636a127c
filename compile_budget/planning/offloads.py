"""Work out when saved values are offloaded and fetched, and how long compute waits for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compile_budget.planning.graph import Graph
from compile_budget.planning.schedule import Schedule


class Absence(NamedTuple):
    """A span of slots in which an offloaded value takes none of the device's memory."""

    leaves: int  # Its device memory is freed after this slot.
    returns: int  # Its copy back starts with this slot.
    needed: int  # This slot reads it, and so waits for that copy.


class Offload(NamedTuple):
    """A value that is copied to the host once, and may be fetched several times."""

    value: int
    made: int  # Its copy to the host starts after this slot.
    absences: tuple[Absence, ...]  # The first lasts from the forward into the backward.


def offloads_of(graph: Graph, schedule: Schedule) -> tuple[Offload, ...]:
    """Return the offloads that keep each value in `graph.hosted` off the device the longest."""
    if not graph.hosted:
        return ()
    boundary, absences = schedule.time_first_slot[graph.boundary], defaultdict(list)
    for copy, before, _, slot, _ in schedule.gaps:
        if schedule.copy_value[copy] in graph.hosted and schedule.born_slot[copy] < boundary < slot:
            absences[copy].append(Absence(before, slot, slot))
    return tuple(
        Offload(schedule.copy_value[copy], schedule.born_slot[copy], tuple(own))
        for copy, own in sorted(absences.items())
    )


def away_bytes(graph: Graph, offloads: Sequence[Offload], slots: int) -> NDArray[np.int64]:
    """Return, for each slot, the bytes that these offloads keep off the device."""
    change = np.zeros(slots + 1, np.int64)
    for value, _, absences in offloads:
        for leaves, returns, _ in absences:
            change[leaves + 1] += graph.largest_sizes[value]
            change[returns] -= graph.largest_sizes[value]
    return change[:-1].cumsum()


def waiting_seconds(
    graph: Graph, offloads: Sequence[Offload], slot_seconds: Sequence[float]
) -> float:
    """Return how long compute waits for the offloads' copies, given each slot's time.

    The link to the host carries one copy at a time, in the order in which they start.
    """
    if not offloads:
        return 0.0
    copies = []  # the slots before which each starts and is waited for, and its value
    for value, computed, absences in offloads:
        copies.append((computed + 1, absences[0].leaves + 1, value))
        copies += [(returns, needed, value) for _, returns, needed in absences]
    events = [(copy[is_wait], is_wait, n) for n, copy in enumerate(copies) for is_wait in (0, 1)]
    starts = np.r_[0, np.cumsum(slot_seconds)].tolist()
    ends: dict[int, float] = {}
    waited = link_free = 0.0
    for slot, is_wait, number in sorted(events):
        now = starts[slot] + waited
        if is_wait:
            waited += max(ends[number] - now, 0)
        else:
            link_free = max(link_free, now) + graph.link_seconds(copies[number][2])
            ends[number] = link_free
    return waited
