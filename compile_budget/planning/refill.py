"""Spend the memory left under a limit on holding the values that are costliest to recompute."""

from __future__ import annotations

from compile_budget.planning.graph import Policy
from compile_budget.planning.schedule import Drops
from compile_budget.planning.simulator import Plan


def refilled(plan: Plan, limit: int) -> Drops | None:
    """Return drops that recompute less than the plan and should still fit the limit.

    Return None if nothing more fits.
    """
    graph, schedule = plan.graph, plan.schedule
    previous: dict[int, int] = {}
    # Maps a recomputed op and its time to pairs of an earlier copy and a new one. Holding the
    # earlier copies would make the recomputation needless.
    repeats: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for copy, value in enumerate(schedule.copy_value):
        if copy in schedule.spare_copies:
            continue
        earlier, previous[value] = previous.get(value), copy
        if earlier is None:
            continue
        index = graph.producers[value]
        is_read = schedule.last_slot[copy] > schedule.born_slot[copy]
        if is_read or not graph.is_kernel[index]:
            repeats.setdefault((index, schedule.born_time[copy]), []).append((earlier, copy))

    candidates = []
    for (index, time), pairs in repeats.items():
        values = [schedule.copy_value[copy] for _, copy in pairs]
        size = sum(graph.sizes[value] for value in values)
        gain = graph.ops[index].seconds
        if not graph.is_kernel[index]:
            gain -= 2 * size / graph.rates.bytes
        if gain > 0 and size and all(graph.policies[value] is Policy.FREE for value in values):
            start = min(schedule.last_slot[earlier] for earlier, _ in pairs)
            # Of two equal gains, the one that occupies memory for less time comes first.
            candidates.append((-gain / size, schedule.born_slot[pairs[0][1]] - start, time, pairs))

    memory, held = plan.memory.copy(), []
    for _, length, _, pairs in sorted(candidates):
        end = schedule.born_slot[pairs[0][1]]
        size = sum(graph.sizes[schedule.copy_value[copy]] for _, copy in pairs)
        # From the last read on: a value that is held cannot be overwritten in place there.
        span = memory[end - length : end]
        if span.max(initial=0) + size <= limit:
            span += size
            held += [earlier for earlier, _ in pairs]
    if not held:
        return None
    drops = plan.drops()
    for copy in held:
        drops[schedule.copy_value[copy]].remove(schedule.last_time[copy])
    return drops
