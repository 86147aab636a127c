"""Evict a value and hold its inputs in its place, where they outlive the peak anyway.

In a graph with many skip connections, recomputing a value only from what is in memory reruns most
of the graph.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from compile_budget.planning.eviction import EvictionOffer, Evictor, Gap
from compile_budget.planning.graph import Policy
from compile_budget.planning.simulator import Bytes

# A trade recomputes at most this many values besides the evicted one. Each further one means
# pricing the move again for every input that is held.
_MOST_RECOMPUTED_INPUTS = 4


class Trader(Evictor):
    """An evictor that may also hold a value's inputs for longer, however large they are."""

    def offer(self, gap: Gap, most_seconds: float, excess: Bytes) -> EvictionOffer | None:
        ordinary = super().offer(gap, most_seconds, excess)
        if (ordinary and not ordinary.move.recomputed) or not self._has_a_late_source(gap):
            return ordinary
        offers = filter(None, (ordinary, self._best_trade(gap, most_seconds)))
        return min((each for each in offers if each.relief > 0), key=_rank, default=None)

    def _has_a_late_source(self, gap: Gap) -> bool:
        """Return whether an input is last read inside the gap, once memory is over the target."""
        sources = self.graph.ops[self.graph.producers[gap.value]].reads
        last = max((self._last_read(source, gap.next_time) for source in sources), default=-1)
        return bool(self.memory[gap.first_slot + 1 : last + 1].max(initial=0) > self.target)

    def _last_read(self, value: int, before: int) -> int:
        """Return the slot in which the value's latest copy before that time ends, or -1."""
        place = bisect_left(self.deaths[value], before)
        return self.schedule.time_first_slot[self.deaths[value][place - 1]] if place else -1

    def _best_trade(self, gap: Gap, most_seconds: float) -> EvictionOffer | None:
        """Start by holding every input, and recompute one more for as long as that pays."""
        best = self._trade(gap, most_seconds, set())
        while best and len(best.move.recomputed) < _MOST_RECOMPUTED_INPUTS:
            held = (x for x in best.move.held if self.graph.policies[x] is Policy.FREE)
            trades = (self._trade(gap, most_seconds, {*best.move.recomputed, x}) for x in held)
            better = min([best, *filter(None, trades)], key=_rank)
            if better is best:
                break
            best = better
        return best

    def _trade(self, gap: Gap, most_seconds: float, recomputing: set[int]) -> EvictionOffer | None:
        move = self.price(gap, most_seconds, recomputing=recomputing)
        if move is None:
            return None
        sizes, first = self.graph.sizes, gap.first_slot + 1
        before = self.excess_in(gap)
        after = before - sizes[gap.value]
        for value in move.held:
            after[max(self._last_read(value, gap.next_time) + 1 - first, 0) :] += sizes[value]
        while_recomputing = after[-1] + sum(sizes[value] for value in (gap.value, *move.recomputed))
        left = np.maximum(after, 0).sum() + max(while_recomputing, 0)
        return EvictionOffer(move, int(np.maximum(before, 0).sum() - left))


def _rank(offer: EvictionOffer) -> tuple[int, float]:
    """Order offers by score, followed by those that gain nothing, the least harmful first.

    The least harmful is the likeliest to lead to a gain.
    """
    return (0, offer.score) if offer.relief > 0 else (1, -offer.relief)
