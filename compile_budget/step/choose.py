"""Choose a row for each call of a micro-batch. This needs no torch.

It is a multiple-choice knapsack with one capacity for each call: what the calls before it keep,
and its own peak, must fit together.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from compile_budget.planning.costs import Rates

# Memory that a limit does not need is given up for speed if it raises the peak by no more.
_NEGLIGIBLE_RISE = 1.03


class RowCost(NamedTuple):
    """What a row takes in one call. Bytes are on top of the call's inputs."""

    kept: int  # until its backward. It is negative if the input leaves the device.
    forward: int
    backward: int
    seconds: float
    host: int = 0  # of pinned memory

    def checkpointed(self, forward_seconds: float) -> RowCost:
        """Return its cost if what it saves is dropped, and made again in the backward."""
        # The forward's peak comes again in the backward.
        backward = max(self.backward, self.forward)
        return RowCost(0, self.forward, backward, self.seconds + forward_seconds)

    def offloaded(self, input_bytes: int, rates: Rates, forward_seconds: float) -> RowCost:
        """Return its cost if the call's input, and all that the row keeps, wait on the host."""
        sent = self.kept + input_bytes
        # The way out hides behind the next forward, and the way back behind a backward.
        wait = max(sent / rates.link - forward_seconds, 0) + rates.launch
        # The call before sends its own during this one's forward, and fetches it during this
        # one's backward.
        peaks = self.forward + sent, self.backward + sent
        return RowCost(-input_bytes, *peaks, self.seconds + wait, sent)


NO_COST = (RowCost(0, 0, 0, 0.0),)  # the costs of an item that is no call


class Outside(NamedTuple):
    """What other code holds around a call, in bytes above what it held when the call began."""

    held: int = 0  # when the next call begins
    forward: int = 0  # at most, between this call and the next
    backward: int = 0  # at most, between the next call's backward and this one's
    incoming: int = 0  # when this call's backward begins


class Item(NamedTuple):
    """One call. Calls that can take the same rows should share one sequence of costs."""

    costs: Sequence[RowCost]
    outside: Outside = Outside()
    gradients: int = 0  # the parameters' gradients that exist when its backward begins
    is_retained: bool = False  # Its backward runs while the later calls still keep their tensors.
    input_bytes: int = 0  # if its input can be dropped and made again by the call before
    is_dropped: bool = False  # That has happened already.


class Selection(NamedTuple):
    rows: list[int]  # for each item, an index into its costs
    dropped: frozenset[int]  # the items whose input is dropped
    peak: int
    at: int  # the item during which the peak is reached
    seconds: float
    needs: Sequence[int]  # the peak during each item


def choose(
    items: Sequence[Item],
    room: int,
    aim: int | None = None,
    host_room: int = 0,
    may_drop_inputs: bool = True,
) -> Selection:
    """Return the fastest selection found that fits `room`, or else the lowest one.

    Rows are chosen for `aim` if that is given, but inputs are dropped only for `room`.
    """
    aim = room if aim is None else min(aim, room)
    found = _chosen(_RowSearch(items, host_room), items, room, aim, may_drop_inputs)
    if not any(item.costs[row].host for item, row in zip(items, found.rows, strict=True)):
        return found
    # A few calls that send all they save may have taken the room of many that send only inputs.
    search = _RowSearch(items, host_room, sends_the_least=True)
    other = _chosen(search, items, room, aim, may_drop_inputs)
    return min(found, other, key=lambda each: (max(each.peak, aim), each.seconds))


def _chosen(
    search: _RowSearch, items: Sequence[Item], room: int, aim: int, may_drop_inputs: bool
) -> Selection:
    search.lower_to(aim)
    if any(item.is_dropped for item in items) or (may_drop_inputs and max(search.needs()) > room):
        search.drop_inputs(search.lowest_reach(room) if may_drop_inputs else math.inf)
    lowest = max(search.needs())
    if search.has_moved:
        # A lower aim leaves room for what is unknown, and that may lie at any of the calls.
        most = max(aim, lowest, min(int(lowest * _NEGLIGIBLE_RISE), room))
        search.refill(aim if aim < room else most)
    needs = search.needs()
    peak, seconds = max(needs), seconds_of(items, search.rows, search.dropped)
    return Selection(
        search.rows, frozenset(search.dropped), peak, needs.index(peak), seconds, needs
    )


def seconds_of(items: Sequence[Item], rows: Sequence[int], dropped: Iterable[int]) -> float:
    seconds = sum(item.costs[row].seconds for item, row in zip(items, rows, strict=True))
    return seconds + sum(_forward_seconds(items[index - 1]) for index in dropped)


def _forward_seconds(item: Item) -> float:
    """A forward is a third to a half of a call. The higher figure discourages dropping."""
    return min(cost.seconds for cost in item.costs) / 2


def own_peak(item: Item, cost: RowCost) -> int:
    """Return the most that a call adds to what was allocated when it began."""
    outside = item.outside
    waiting = cost.kept + max(outside.forward, outside.backward + item.gradients)
    return max(cost.forward, waiting, _backward_peak(item, cost))


def _backward_peak(item: Item, cost: RowCost) -> int:
    return cost.backward and cost.backward + item.outside.incoming + item.gradients


class _RowSearch:
    def __init__(
        self, items: Sequence[Item], host_room: int, sends_the_least: bool = False
    ) -> None:
        self._items, self._host_room, self._sends_the_least = items, host_room, sends_the_least
        self._held = [*accumulate((item.outside.held for item in items), initial=0)]
        self._freed = [0] * len(items)  # by dropped inputs, during each item
        self._retained = [index for index, item in enumerate(items) if item.is_retained]
        fastest = {id(item.costs): item.costs for item in items}
        firsts = {key: _fastest(costs) for key, costs in fastest.items()}
        self.rows = [firsts[id(item.costs)] for item in items]
        self._kept, self._own, self._host = [0] * len(items), [0] * len(items), [0] * len(items)
        for index, row in enumerate(self.rows):
            self._set(index, row)
        self._left: set[tuple[int, int]] = set()  # A row that was left is not taken again.
        self.dropped: list[int] = []

    @property
    def has_moved(self) -> bool:
        return bool(self._left)

    def _set(self, index: int, row: int) -> None:
        item = self._items[index]
        cost, self.rows[index] = item.costs[row], row
        self._kept[index], self._host[index] = cost.kept, cost.host
        self._own[index] = own_peak(item, cost)

    def needs(self) -> list[int]:
        kept = [*accumulate(self._kept, initial=0)]
        parts = zip(kept, self._held, self._own, self._freed, strict=False)
        needs = [before + held + own - freed for before, held, own, freed in parts]
        for index in self._retained:
            item = self._items[index]
            backward = _backward_peak(item, item.costs[self.rows[index]])
            needs[index] = max(needs[index], kept[-1] + self._held[index] + backward)
        return needs

    def lower_to(self, aim: int) -> None:
        """Take the cheapest bytes off the highest need, until none is over or can be lowered."""
        open_ = [*range(len(self._items))]
        while open_:
            needs = self.needs()
            open_ = [index for index in open_ if needs[index] > aim]
            open_.sort(key=needs.__getitem__)
            while open_ and not self._lower(open_[-1], needs, aim):
                open_.pop()
            if open_:  # A move may have raised a need that was under the aim.
                open_ = [*{*open_, *(i for i, x in enumerate(needs) if x <= aim)}]

    def _lower(self, worst: int, needs: Sequence[int], aim: int) -> bool:
        items, rows, excess, peak = self._items, self.rows, needs[worst] - aim, max(needs)
        alike: dict[tuple[int, int], list[int]] = {}
        for index in range(len(items) if items[worst].is_retained else worst):
            if index != worst:
                alike.setdefault((id(items[index].costs), rows[index]), []).append(index)
        best, lowest_price = None, math.inf
        host_room = self._host_room - sum(self._host)
        highest_after = max(needs[worst + 1 :], default=0)
        for group in ([worst], *alike.values()):
            first = group[0]
            item, now = items[first], items[first].costs[rows[first]]
            sent = (cost.host for cost in item.costs if cost.host and self._sends_the_least)
            most_sent = min(sent, default=math.inf)
            for row, cost in enumerate(item.costs):
                gain = now.kept - cost.kept
                if first == worst:
                    gain = self._own[first] - own_peak(item, cost) + gain * item.is_retained
                if gain <= 0 or cost.host > min(now.host + host_room, most_sent):
                    continue
                if now.host and cost.kept - now.kept > max(needs[worst] - highest_after, 0):
                    continue  # What it took back from the host would raise the later calls more.
                price = (cost.seconds - now.seconds) / min(gain, excess)
                if price < lowest_price:
                    movers = [x for x in group if (x, row) not in self._left]
                    if cost.host > now.host:
                        # Copies take room while they run, which must not make a new peak.
                        rises = (own_peak(items[x], cost) - self._own[x] for x in movers)
                        movers = [
                            x for x, y in zip(movers, rises, strict=True) if needs[x] + y <= peak
                        ]
                        movers = movers[: host_room // (cost.host - now.host)]
                    # The last of them is left to a later round, which may find a cheaper row.
                    if movers := movers[: max(excess // gain, 1)]:
                        best, lowest_price = (movers, row), price
        if best is None:
            return False
        for index in best[0]:
            self._left.add((index, rows[index]))
            self._set(index, best[1])
        return True

    def lowest_reach(self, room: int) -> int:
        """Return the room, or else the least that dropping inputs can reach.

        Runs that are cut for too small a room are short, and leave many inputs at the end.
        """

        def is_reached(size: int) -> bool:
            self.drop_inputs(size)
            return max(self.needs()) <= size

        highest = max(self.needs())
        if is_reached(room):
            return room
        return room + bisect_left(range(room, highest), True, key=is_reached)

    def drop_inputs(self, room: float) -> None:
        """Cut the calls into runs, of which only the first keeps its input.

        A run's inputs are all made again before its last backward, so they spare memory only
        for the runs after it. Each run can therefore be longer than the next.
        """
        self.dropped, self._freed = [], [0] * len(self._items)
        needs, freed, run = self.needs(), 0, 0
        highest_after = [*accumulate(reversed(needs[1:]), max, initial=0)][::-1]
        for index in reversed(range(len(needs) - 1)):
            if self._items[index + 1].is_dropped:  # To join a run is to join all of it.
                needs[index] = max(needs[index : index + 2])
        for index, item in enumerate(self._items):
            is_needed = highest_after[index] - freed - run > room
            can_go = index and item.input_bytes and self._kept[index] >= 0 and not self._retained
            if item.is_dropped or (can_go and is_needed and needs[index] - freed <= room):
                self.dropped.append(index)
                run += item.input_bytes
            else:
                freed, run = freed + run, 0
            self._freed[index] = freed

    def refill(self, ceiling: int) -> None:
        """Give each call, the last first, the fastest row that the room now allows."""
        needs, later = self.needs(), math.inf
        retained = min((ceiling - needs[index] for index in self._retained), default=math.inf)
        for index in reversed(range(len(needs))):
            item, own, slack = self._items[index], self._own[index], ceiling - needs[index]
            now, host_room = item.costs[self.rows[index]], self._host_room - sum(self._host)
            for row, cost in enumerate(item.costs):
                more = cost.kept - now.kept
                if cost.seconds < item.costs[self.rows[index]].seconds and more <= later:
                    rise = own_peak(item, cost) - own
                    is_spared = more + max(rise, 0) * item.is_retained <= retained
                    if rise <= slack and is_spared and cost.host - now.host <= host_room:
                        self._set(index, row)
            more = self._kept[index] - now.kept
            retained -= more + max(self._own[index] - own, 0) * item.is_retained
            later = min(later - more, slack - (self._own[index] - own))


def _fastest(costs: Sequence[RowCost]) -> int:
    """Of the rows that need no host memory, unless there is no other."""
    return min(range(len(costs)), key=lambda row: (costs[row].host > 0, costs[row].seconds))
