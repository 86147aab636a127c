"""Turn "drop this value at that time" into the exact sequence of ops that runs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compile_budget.planning.graph import Graph, Policy

# Value -> sorted times. A copy made at or before such a time cannot be read after it.
Drops = Mapping[int, Sequence[int]]
FOREVER = 1 << 60


@dataclass
class Schedule:
    """Each run of an op writes new *copies* of its values.

    A *slot* is one kernel or one run of fused ops; memory changes only between slots.
    """

    steps: list[int] = field(default_factory=list)
    step_times: list[int] = field(default_factory=list)
    # Both have one more entry than there are slots.
    slot_first_step: list[int] = field(default_factory=list)
    slot_first_copy: list[int] = field(default_factory=list)
    slot_inputs: list[list[int]] = field(default_factory=list)
    time_first_slot: list[int] = field(default_factory=list)
    copy_value: list[int] = field(default_factory=list)
    born_slot: list[int] = field(default_factory=list)
    born_time: list[int] = field(default_factory=list)
    last_slot: list[int] = field(default_factory=list)
    last_time: list[int] = field(default_factory=list)
    # An op that is rerun for one result does not replace the others that are still held.
    spare_copies: set[int] = field(default_factory=set)
    # Copies that are held unread: copy, slot and time before, slot and time after.
    gaps: list[tuple[int, int, int, int, int]] = field(default_factory=list)


def drops_at_boundary(graph: Graph, saved: Iterable[int]) -> Drops:
    kept = set(saved)
    return {value: (graph.boundary,) for value in graph.forward_values if value not in kept}


def _lawful(graph: Graph, drops: Drops) -> list[Sequence[int]]:
    """Policies are enforced here, so that no solver can break one."""
    lawful: list[Sequence[int]] = [()] * len(graph.values)
    for value, policy in graph.droppable:
        if policy is Policy.FREE:
            lawful[value] = drops.get(value, ())
        elif policy is Policy.INLINE:
            lawful[value] = range(len(graph.groups))
        elif policy is Policy.RECOMPUTE_ONCE:
            lawful[value] = (graph.boundary,)
        else:
            lawful[value] = sorted({*drops.get(value, ()), graph.boundary})
    for value in graph.outputs:
        lawful[value] = [time for time in lawful[value] if time >= graph.boundary]
    return lawful


def build_schedule(graph: Graph, drops: Drops) -> Schedule:
    """Walk the groups in order, remaking each dropped value just before it is read."""
    ops, producers, is_kernel = graph.ops, graph.producers, graph.is_kernel
    drop_times = _lawful(graph, drops)
    expires = [-1] * len(graph.values)
    current = [-1] * len(graph.values)
    out = Schedule()
    steps, last_slot, last_time = out.steps, out.last_slot, out.last_time
    slot, can_fuse = -1, False
    inputs: list[int] = []

    for time, group in enumerate(graph.groups):
        run: Sequence[int] = group
        missing = [value for value in graph.group_inputs[time] if expires[value] < time]
        if missing:
            again: set[int] = set()
            while missing:
                index = producers[missing.pop()]
                if index not in again:
                    again.add(index)
                    missing += [value for value in ops[index].reads if expires[value] < time]
            run = [*sorted(again, key=graph.ranks.__getitem__), *group]
        out.time_first_slot.append(slot if can_fuse and not is_kernel[run[0]] else slot + 1)

        for index in run:
            if is_kernel[index] or not can_fuse:
                slot, can_fuse, inputs = slot + 1, not is_kernel[index], []
                out.slot_first_step.append(len(steps))
                out.slot_first_copy.append(len(last_slot))
                out.slot_inputs.append(inputs)
            op = ops[index]
            for value in op.reads:
                copy = current[value]
                before = last_slot[copy]
                if before != slot:
                    inputs.append(copy)
                    if slot - before > 1 and last_time[copy] < time:
                        out.gaps.append((copy, before, last_time[copy], slot, time))
                    last_slot[copy] = slot
                last_time[copy] = time
            for value in op.writes:
                if expires[value] >= time:
                    out.spare_copies.add(len(last_slot))
                else:
                    current[value] = len(last_slot)
                    times = drop_times[value]
                    place = bisect_left(times, time)
                    expires[value] = times[place] if place < len(times) else FOREVER
                out.copy_value.append(value)
                out.born_slot.append(slot)
                out.born_time.append(time)
                last_slot.append(slot)
                last_time.append(time)
            steps.append(index)
            out.step_times.append(time)

    for copy in out.slot_inputs[out.time_first_slot[graph.boundary]]:
        if out.copy_value[copy] in graph.held_outputs:
            last_slot[copy] = slot
    out.slot_first_step.append(len(steps))
    out.slot_first_copy.append(len(last_slot))
    return out
