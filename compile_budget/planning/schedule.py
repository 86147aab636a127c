"""Work out the exact sequence of ops that runs, given when each value is dropped."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compile_budget.planning.graph import Graph, Policy

# Maps a value to the sorted times at which it is dropped. A copy that was computed at or before
# such a time cannot be read after it.
Drops = Mapping[int, Sequence[int]]
FOREVER = 1 << 60  # later than any time


@dataclass
class Schedule:
    """The ops in the order in which they run, recomputations included, and what they allocate.

    A *step* is one run of an op, and writes new *copies* of its values. A *slot* is one kernel or
    one run of fused ops; memory changes only between slots. A *time* is an index of `Graph.groups`.
    """

    steps: list[int] = field(default_factory=list)  # the op of each step
    step_times: list[int] = field(default_factory=list)
    # Both have one more entry than there are slots.
    slot_first_step: list[int] = field(default_factory=list)
    slot_first_copy: list[int] = field(default_factory=list)
    slot_inputs: list[list[int]] = field(default_factory=list)  # copies from earlier slots
    time_first_slot: list[int] = field(default_factory=list)
    # For each copy: its value, when it is written, and when it is last needed.
    copy_value: list[int] = field(default_factory=list)
    born_slot: list[int] = field(default_factory=list)
    born_time: list[int] = field(default_factory=list)
    last_slot: list[int] = field(default_factory=list)
    last_time: list[int] = field(default_factory=list)
    # Copies that nothing reads. An op that is rerun for one result also writes its others, but
    # those do not replace the copies that are still held.
    spare_copies: set[int] = field(default_factory=set)
    # Spans in which a copy is held unread: the copy, the slot and time of its previous use, and the
    # slot and time of its next use.
    gaps: list[tuple[int, int, int, int, int]] = field(default_factory=list)


def drops_at_boundary(graph: Graph, saved: Iterable[int]) -> Drops:
    """Return the drops that discard every forward value but `saved` before the backward."""
    kept = set(saved)
    return {value: (graph.boundary,) for value in graph.forward_values if value not in kept}


def _drops_under_policies(graph: Graph, drops: Drops) -> list[Sequence[int]]:
    """Return each value's drop times with its policy enforced, so that no solver can break one."""
    drop_times: list[Sequence[int]] = [()] * len(graph.values)
    for value, policy in graph.droppable:
        if policy is Policy.FREE:
            drop_times[value] = drops.get(value, ())
        elif policy is Policy.INLINE:
            drop_times[value] = range(len(graph.groups))
        elif policy is Policy.RECOMPUTE_ONCE:
            drop_times[value] = (graph.boundary,)
        else:
            drop_times[value] = sorted({*drops.get(value, ()), graph.boundary})
    for value in graph.outputs:
        drop_times[value] = [time for time in drop_times[value] if time >= graph.boundary]
    return drop_times


def build_schedule(graph: Graph, drops: Drops) -> Schedule:
    """Walk the groups in order, recomputing each dropped value just before it is read."""
    ops, producers, is_kernel = graph.ops, graph.producers, graph.is_kernel
    drop_times = _drops_under_policies(graph, drops)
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
            recomputed: set[int] = set()
            while missing:
                index = producers[missing.pop()]
                if index not in recomputed:
                    recomputed.add(index)
                    missing += [value for value in ops[index].reads if expires[value] < time]
            run = [*sorted(recomputed, key=graph.ranks.__getitem__), *group]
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
