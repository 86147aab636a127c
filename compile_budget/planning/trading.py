"""Evict a value and hold its sources in its place, where they outlive the peak anyway.

In a graph of many skips, remaking a value from what is in memory reruns most of the graph.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from compile_budget.planning.eviction import EvictionOffer, Evictor, Gap
from compile_budget.planning.graph import Policy
from compile_budget.planning.simulator import Bytes

_MOST_REMADE = 4


class Trader(Evictor):
    def offer(self, gap: Gap, most_seconds: float, excess: Bytes) -> EvictionOffer | None:
        ordinary = super().offer(gap, most_seconds, excess)
        if (ordinary and not ordinary.move.remade) or not self._has_a_late_source(gap):
            return ordinary
        offers = filter(None, (ordinary, self._best_trade(gap, most_seconds)))
        return min((each for each in offers if each.relief > 0), key=_rank, default=None)

    def _has_a_late_source(self, gap: Gap) -> bool:
        """Whether one is last read inside the gap, after memory first goes too high there."""
        sources = self.graph.ops[self.graph.producers[gap.value]].reads
        last = max((self._last_read(source, gap.next_time) for source in sources), default=-1)
        return bool(self.memory[gap.first_slot + 1 : last + 1].max(initial=0) > self.target)

    def _last_read(self, value: int, before: int) -> int:
        """The slot at which its latest copy ends, or -1 if none has ended."""
        place = bisect_left(self.deaths[value], before)
        return self.schedule.time_first_slot[self.deaths[value][place - 1]] if place else -1

    def _best_trade(self, gap: Gap, most_seconds: float) -> EvictionOffer | None:
        """Start by holding every source, and remake one more for as long as that pays."""
        best = self._trade(gap, most_seconds, set())
        while best and len(best.move.remade) < _MOST_REMADE:
            held = (x for x in best.move.held if self.graph.policies[x] is Policy.FREE)
            trades = (self._trade(gap, most_seconds, {*best.move.remade, x}) for x in held)
            better = min([best, *filter(None, trades)], key=_rank)
            if better is best:
                break
            best = better
        return best

    def _trade(self, gap: Gap, most_seconds: float, remaking: set[int]) -> EvictionOffer | None:
        move = self.price(gap, most_seconds, remaking=remaking)
        if move is None:
            return None
        sizes, first = self.graph.sizes, gap.first_slot + 1
        before = self.excess_in(gap)
        after = before - sizes[gap.value]
        for value in move.held:
            after[max(self._last_read(value, gap.next_time) + 1 - first, 0) :] += sizes[value]
        while_remaking = after[-1] + sum(sizes[value] for value in (gap.value, *move.remade))
        left = np.maximum(after, 0).sum() + max(while_remaking, 0)
        return EvictionOffer(move, int(np.maximum(before, 0).sum() - left))


def _rank(offer: EvictionOffer) -> tuple[int, float]:
    """Of those that gain nothing, the least harmful is the likeliest to lead to a gain."""
    return (0, offer.score) if offer.relief > 0 else (1, -offer.relief)
