"""Lower a plan's peak by dropping values that sit unread and recomputing them later."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from compile_budget.planning.graph import Policy
from compile_budget.planning.schedule import Drops
from compile_budget.planning.simulator import Bytes, Plan

# The most ops that are rerun for one value, about ten transformer blocks. The cap keeps planning
# near-linear in the size of the graph.
_MOST_OPS_IN_A_CHAIN = 600
# An input this many times smaller than the evicted value is held rather than recomputed. That gives
# up little of the memory freed, and ends the chain of recomputation there.
_HELD_SOURCE_SIZE_RATIO = 8
# Values under this share of the peak are not evicted. They take as long to price as large ones, and
# free almost nothing.
_LEAST_SHARE_OF_PEAK = 1 / 4096
# With more candidates than this, older prices and a looser order are accepted, so that planning
# stays near-linear on very large graphs.
_LONGEST_EXACT_QUEUE = 1000
_EVICTABLE = (Policy.FREE, Policy.RECOMPUTE)
_HOLDABLE = (Policy.FREE, Policy.KEEP)
# Maps a value and a time to the seconds that recomputing it then cost when it was last priced.
Prices = dict[tuple[int, int], float]


class Gap(NamedTuple):
    """A span between two slots in which a value is held but not read."""

    value: int
    first_slot: int
    first_time: int
    next_slot: int
    next_time: int
    from_birth: bool  # whether it starts in the slot that computes the value


@dataclass
class Move:
    """One eviction: drop a value during a gap, and recompute it at the gap's end.

    The lists sort the other values that the recomputation needs by where they come from.
    """

    gap: Gap
    freed: int
    seconds: float = 0.0
    transient: int = 0  # the most bytes that one recomputed kernel needs at once
    read: list[int] = field(default_factory=list)  # in memory then anyway
    held: list[int] = field(default_factory=list)  # kept for longer
    hoisted: list[int] = field(default_factory=list)  # recomputed anyway, but now sooner
    recomputed: list[int] = field(default_factory=list)  # recomputed only for this move


class EvictionOffer(NamedTuple):
    """A move, with how much it helps to reach the target."""

    move: Move
    relief: int  # the bytes of excess that it removes, summed over the slots

    @property
    def score(self) -> float:
        """Return the seconds lost for each byte of excess removed. Lower is better."""
        return self.move.seconds / self.relief


class Evictor:
    """One batch of evictions that bring a plan's peak towards `target` bytes.

    It tracks their effect on memory only roughly, so simulate `drops()` to get the exact plan.
    """

    def __init__(self, plan: Plan, target: int) -> None:
        self.graph, self.schedule = plan.graph, plan.schedule
        self.target, self.peak = target, plan.peak
        self.memory = plan.memory.copy()
        self.moves = 0
        # Per value, when each copy is computed and when it is last read.
        self.births: list[list[int]] = [[] for _ in self.graph.values]
        self.deaths: list[list[int]] = [[] for _ in self.graph.values]
        schedule = self.schedule
        for value, born, last in zip(
            schedule.copy_value, schedule.born_time, schedule.last_time, strict=True
        ):
            deaths = self.deaths[value]
            if not deaths or born > deaths[-1]:
                self.births[value].append(born)
                deaths.append(last)
        self.new_reads: dict[int, list[int]] = defaultdict(list)

    def drops(self) -> Drops:
        return dict(enumerate(self.deaths))

    def gaps(self, smallest: float = 0) -> list[Gap]:
        """Return the gaps in which a value of more than `smallest` bytes may be evicted."""
        graph, schedule = self.graph, self.schedule
        return [
            Gap(value, slot, time, next_slot, next_time, slot == schedule.born_slot[copy])
            for copy, slot, time, next_slot, next_time in schedule.gaps
            if graph.sizes[value := schedule.copy_value[copy]] > smallest
            and graph.policies[value] in _EVICTABLE
            and value not in (graph.outputs if time < graph.boundary else graph.held_outputs)
        ]

    def take_free_moves(self, across_boundary: bool) -> None:
        """Drop whatever is cheaper to recompute than to write and read back.

        Values that are saved for the backward are dropped only with `across_boundary`.
        """
        graph = self.graph
        for gap in self.gaps():
            crosses = gap.first_time <= graph.boundary < gap.next_time
            if graph.is_kernel[graph.producers[gap.value]] or (crosses and not across_boundary):
                continue
            most = 2 * graph.sizes[gap.value] / graph.rates.bytes
            move = self.price(self._until_first_new_read(gap), most, may_hold=False)
            if move and move.seconds <= 0 and not move.hoisted:
                self._apply(move)

    def reach_target(self, known: Prices, most_seconds: float) -> None:
        """Evict in order of time lost per excess byte removed, until the target is met.

        Stop early once `most_seconds` are spent. `known` is updated, and carries prices over from
        one batch to the next.
        """
        over = np.concatenate([[0], np.cumsum(self.memory > self.target)]).tolist()
        starts = self.schedule.time_first_slot
        queue = []
        for gap in self.gaps(self.peak * _LEAST_SHARE_OF_PEAK):
            span = over[starts[gap.next_time]] - over[gap.first_slot + 1]
            if span > 0:
                seconds = known.get((gap.value, gap.next_time), 0.0)
                estimate = seconds / (self.graph.sizes[gap.value] * span)
                queue.append((estimate, gap.first_slot - gap.next_slot, gap))
        heapq.heapify(queue)
        # Each move makes every other score a little stale, and rescoring them all is quadratic. So
        # a move is taken if it is within 2% of the next score, or within more in a long queue.
        tolerance = 1.02 + max(len(queue) / _LONGEST_EXACT_QUEUE - 1, 0) * 0.4

        while queue and most_seconds > 0:
            _, tie, gap = heapq.heappop(queue)
            gap = self._until_first_new_read(gap)
            excess = self.excess_in(gap)
            excess = excess[excess > 0]
            if not excess.size:
                continue
            if len(queue) > _LONGEST_EXACT_QUEUE:
                size = self.graph.sizes[gap.value]
                estimate = known.get((gap.value, gap.next_time), 0.0) / int(
                    np.minimum(excess, size).sum()
                )
                if estimate > max(queue[0][0], 0) * tolerance:
                    heapq.heappush(queue, (estimate, tie, gap))
                    continue
            offer = self.offer(gap, most_seconds, excess)
            if offer is None:
                continue
            known[gap.value, gap.next_time] = offer.move.seconds
            if queue and offer.score > max(queue[0][0], 0) * tolerance:
                heapq.heappush(queue, (offer.score, tie, gap))
                continue
            self._apply(offer.move)
            most_seconds -= offer.move.seconds
            if self.memory.max() <= self.target:
                return

    def excess_in(self, gap: Gap) -> Bytes:
        """Return the bytes over the target in each slot of the gap, negative where under it."""
        end = self.schedule.time_first_slot[gap.next_time]
        return self.memory[gap.first_slot + 1 : end] - self.target

    def offer(self, gap: Gap, most_seconds: float, excess: Bytes) -> EvictionOffer | None:
        """Return the offer to evict during this gap, or None if that is too slow or does not help.

        `excess` holds the bytes over the target, for those slots of the gap that are over it.
        """
        move = self.price(gap, most_seconds)
        if move is None or self._raises_the_peak(move):
            return None
        return EvictionOffer(move, int(np.minimum(excess, move.freed).sum()))

    def price(
        self,
        gap: Gap,
        most_seconds: float = math.inf,
        may_hold: bool = True,
        recomputing: Collection[int] | None = None,
    ) -> Move | None:
        """Return the move that recomputes the value at the gap's end from what is in memory then.

        Return None if there is none within `most_seconds`. `may_hold` lets it keep small inputs for
        longer. With `recomputing`, only those inputs are recomputed, and all others are held for
        longer, however large they are.
        """
        graph = self.graph
        ops, sizes, producers, is_kernel = graph.ops, graph.sizes, graph.producers, graph.is_kernel
        time, size = gap.next_time, sizes[gap.value]
        byte_seconds = 1 / graph.rates.bytes
        start = self.schedule.time_first_slot[time]
        move = Move(gap, size)
        seen, chain = {gap.value}, set()
        stack = [(gap.value, 1.0)]
        while stack:
            value, share = stack.pop()
            index = producers[value]
            if index in chain:
                continue
            chain.add(index)
            op = ops[index]
            if len(op.writes) > 1 and any(time in self.births[other] for other in op.writes):
                continue
            move.seconds += op.seconds * share
            if move.seconds > most_seconds or len(chain) > _MOST_OPS_IN_A_CHAIN:
                return None
            in_use = op.workspace + sum([sizes[written] for written in op.writes])
            for source in op.reads:
                if source in seen:
                    continue
                seen.add(source)
                policy = graph.policies[source]
                if policy is Policy.INLINE:
                    continue
                if source in graph.hosted and time > graph.boundary:
                    in_use += sizes[source]
                    continue
                traffic = sizes[source] * byte_seconds * share
                births, deaths = self.births[source], self.deaths[source]
                place = bisect_left(deaths, time)
                is_later = place < len(deaths)
                if is_later and births[place] <= time:
                    move.read.append(source)
                    if not is_kernel[index] and source not in graph.group_inputs[time]:
                        move.seconds += traffic
                    continue
                if may_hold and place and policy is Policy.FREE and source in graph.held_outputs:
                    move.held.append(source)
                    continue
                in_use += sizes[source]
                if is_later and time > graph.boundary and self._fits(source, start, births[place]):
                    move.hoisted.append(source)
                    move.seconds += 0 if is_kernel[index] else traffic
                elif (
                    place
                    and recomputing is not None
                    and source not in recomputing
                    and policy in _HOLDABLE
                ):
                    move.held.append(source)
                elif place and (
                    policy is Policy.KEEP
                    or (
                        may_hold
                        and policy is Policy.FREE
                        and sizes[source] * _HELD_SOURCE_SIZE_RATIO <= size
                    )
                ):
                    move.held.append(source)
                    move.freed -= sizes[source]
                    if move.freed <= 0 or not may_hold:
                        return None
                elif policy in _EVICTABLE:
                    move.recomputed.append(source)
                    # A kernel's own traffic is in its seconds; a fused neighbour's is not.
                    move.seconds += traffic * (is_kernel[index] != is_kernel[producers[source]])
                    # Evicting one slice of a result makes the other slices free to evict.
                    part = dict(op.slices).get(source, 1.0) if op.slices else 1.0
                    stack.append((source, share * part))
                else:
                    return None
            if is_kernel[index]:
                move.transient = max(move.transient, in_use)

        if not is_kernel[producers[gap.value]]:
            reader = self.schedule.steps[self.schedule.slot_first_step[gap.next_slot]]
            # A fused op's result need not be stored before the gap, nor loaded by a fused reader
            # after it. A kernel as its reader needs it stored again.
            passes_saved = gap.from_birth + (-1 if is_kernel[reader] else 1)
            move.seconds -= passes_saved * size * byte_seconds
        return move

    def _fits(self, value: int, start: int, until: int) -> bool:
        """Return whether the value may be held from slot `start` to time `until`."""
        if self.graph.policies[value] is Policy.RECOMPUTE_ONCE:
            return True
        span = self.memory[start : self.schedule.time_first_slot[until] + 1]
        return bool(span.max() + self.graph.sizes[value] <= self.target)

    def _raises_the_peak(self, move: Move) -> bool:
        """Return whether the recomputation would exceed the peak by more than the move frees."""
        before = self.memory[self.schedule.time_first_slot[move.gap.next_time] - 1]
        return bool(before - move.freed + move.transient > self.peak + move.freed)

    def _until_first_new_read(self, gap: Gap) -> Gap:
        """Cut the gap short if an earlier move of this batch added a reader inside it."""
        inside = [
            t for t in self.new_reads.get(gap.value, ()) if gap.first_time < t < gap.next_time
        ]
        if not inside:
            return gap
        time = min(inside)
        return gap._replace(next_time=time, next_slot=self.schedule.time_first_slot[time])

    def _apply(self, move: Move) -> None:
        gap, sizes, starts = move.gap, self.graph.sizes, self.schedule.time_first_slot
        time = gap.next_time
        self.moves += 1
        insort(self.deaths[gap.value], gap.first_time)
        insort(self.births[gap.value], time)
        self.memory[gap.first_slot + 1 : starts[time]] -= sizes[gap.value]
        for value in move.read:
            self.new_reads[value].append(time)
        for value in move.held:
            place = bisect_left(self.deaths[value], time) - 1
            self.memory[starts[self.deaths[value][place]] + 1 : starts[time]] += sizes[value]
            self.deaths[value][place] = time
        for value in move.hoisted:
            place = bisect_left(self.deaths[value], time)
            self.memory[starts[time] : starts[self.births[value][place]]] += sizes[value]
            self.births[value][place] = time
        for value in move.recomputed:
            insort(self.births[value], time)
            insort(self.deaths[value], time)
