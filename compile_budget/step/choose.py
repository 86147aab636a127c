"""Choose a row for each call of a micro-batch. This module does not import torch.

The problem is a multiple-choice knapsack with one capacity for each call: what the calls before it
keep, and its own peak, must fit together.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from compile_budget.planning.costs import Rates

# Faster rows may raise the lowest peak that was reached by this factor, within the room. At 1, the
# last few bytes would be saved at any cost in time. Much more would defeat a low aim.
_PEAK_RATIO_FOR_SPEED = 1.03


class RowCost(NamedTuple):
    """The memory and time of one call in one row. Bytes are on top of the call's inputs."""

    kept: int  # bytes held until its backward; negative if the input leaves the device
    forward: int  # the peak of its forward
    backward: int  # the peak of its backward
    seconds: float
    host: int = 0  # bytes of pinned host memory

    def checkpointed(self, forward_seconds: float) -> RowCost:
        """Return the cost if the saved tensors are dropped, and recomputed in the backward."""
        # The forward's peak comes again in the backward.
        backward = max(self.backward, self.forward)
        return RowCost(0, self.forward, backward, self.seconds + forward_seconds)

    def offloaded(self, input_bytes: int, rates: Rates, forward_seconds: float) -> RowCost:
        """Return the cost if the call's input, and all that the row keeps, wait on the host."""
        sent = self.kept + input_bytes
        # The copy to the host overlaps the next forward, and the copy back overlaps a backward.
        wait = max(sent / rates.link - forward_seconds, 0) + rates.launch
        # The call before is assumed to send as much. Its tensors are still on the device during
        # this call's forward, and are back during this call's backward.
        peaks = self.forward + sent, self.backward + sent
        return RowCost(-input_bytes, *peaks, self.seconds + wait, sent)


NO_COST = (RowCost(0, 0, 0, 0.0),)  # the costs of an item that stands for no call


class Outside(NamedTuple):
    """The memory of other code around a call, in bytes above its level when the call began."""

    held: int = 0  # when the next call begins
    forward: int = 0  # at most, between this call and the next
    backward: int = 0  # at most, between the next call's backward and this one's
    incoming: int = 0  # when this call's backward begins


class Item(NamedTuple):
    """One call in the knapsack. Calls with the same rows should share one `costs` object."""

    costs: Sequence[RowCost]
    outside: Outside = Outside()
    gradients: int = 0  # bytes of parameter gradients that exist when its backward begins
    is_retained: bool = False  # Its backward runs while the later calls still keep their tensors.
    input_bytes: int = 0  # nonzero if its input can be dropped and recomputed by the call before
    is_dropped: bool = False  # Its input has already been dropped.


class Selection(NamedTuple):
    """The result of `choose`: a row for each item, with the predicted peak and time."""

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
    """Return the fastest selection found that fits `room` bytes, or else the lowest-memory one.

    Rows are chosen for the lower peak `aim` if that is given, but inputs are dropped only to fit
    `room`. Offloaded rows may take `host_room` bytes of host memory in all.
    """
    aim = room if aim is None else min(aim, room)
    found = _run_search(_RowSearch(items, host_room), items, room, aim, may_drop_inputs)
    if not any(item.costs[row].host for item, row in zip(items, found.rows, strict=True)):
        return found
    # A few calls that send all they save may have taken the room of many that send only inputs.
    search = _RowSearch(items, host_room, sends_the_least=True)
    other = _run_search(search, items, room, aim, may_drop_inputs)
    return min(found, other, key=lambda each: (max(each.peak, aim), each.seconds))


def _run_search(
    search: _RowSearch, items: Sequence[Item], room: int, aim: int, may_drop_inputs: bool
) -> Selection:
    """Lower the peak to `aim`, drop inputs if it is still over `room`, then spend any slack."""
    search.lower_to(aim)
    if any(item.is_dropped for item in items) or (may_drop_inputs and max(search.needs()) > room):
        search.drop_inputs(search.lowest_reach(room) if may_drop_inputs else math.inf)
    lowest = max(search.needs())
    if search.has_moved:
        # A lower aim leaves room for what is unknown, and that may lie at any of the calls.
        most = max(aim, lowest, min(int(lowest * _PEAK_RATIO_FOR_SPEED), room))
        search.refill(aim if aim < room else most)
    needs = search.needs()
    peak, seconds = max(needs), seconds_of(items, search.rows, search.dropped)
    return Selection(
        search.rows, frozenset(search.dropped), peak, needs.index(peak), seconds, needs
    )


def seconds_of(items: Sequence[Item], rows: Sequence[int], dropped: Iterable[int]) -> float:
    """Return the total time of these rows, with the forwards that recompute dropped inputs."""
    seconds = sum(item.costs[row].seconds for item, row in zip(items, rows, strict=True))
    return seconds + sum(_forward_seconds(items[index - 1]) for index in dropped)


def _forward_seconds(item: Item) -> float:
    """Estimate the time of a call's forward.

    It is a third to a half of the call. The higher figure discourages dropping inputs.
    """
    return min(cost.seconds for cost in item.costs) / 2


def own_peak(item: Item, cost: RowCost) -> int:
    """Return the most that a call adds to what was allocated when it began."""
    outside = item.outside
    waiting = cost.kept + max(outside.forward, outside.backward + item.gradients)
    return max(cost.forward, waiting, _backward_peak(item, cost))


def _backward_peak(item: Item, cost: RowCost) -> int:
    """Return the most that a call's backward adds, or 0 if it has no backward."""
    return cost.backward and cost.backward + item.outside.incoming + item.gradients


class _RowSearch:
    """A greedy search that starts from the fastest rows and trades time for memory.

    With `sends_the_least`, a call may offload only in the row that takes the least host memory.
    """

    def __init__(
        self, items: Sequence[Item], host_room: int, sends_the_least: bool = False
    ) -> None:
        self._items, self._host_room, self._sends_the_least = items, host_room, sends_the_least
        self._held = [*accumulate((item.outside.held for item in items), initial=0)]
        self._freed = [0] * len(items)  # bytes that dropped inputs free during each item
        self._retained = [index for index, item in enumerate(items) if item.is_retained]
        fastest = {id(item.costs): item.costs for item in items}
        firsts = {key: _fastest(costs) for key, costs in fastest.items()}
        self.rows = [firsts[id(item.costs)] for item in items]
        self._kept, self._own, self._host = [0] * len(items), [0] * len(items), [0] * len(items)
        for index, row in enumerate(self.rows):
            self._set(index, row)
        # (item, row) pairs that were left. Lowering never returns to one, so it cannot cycle.
        self._abandoned: set[tuple[int, int]] = set()
        self.dropped: list[int] = []

    @property
    def has_moved(self) -> bool:
        return bool(self._abandoned)

    def _set(self, index: int, row: int) -> None:
        item = self._items[index]
        cost, self.rows[index] = item.costs[row], row
        self._kept[index], self._host[index] = cost.kept, cost.host
        self._own[index] = own_peak(item, cost)

    def _free_host(self) -> int:
        """Return the host bytes left. Calls that have already run may have taken more than all."""
        return max(self._host_room - sum(self._host), 0)

    def needs(self) -> list[int]:
        """Return the peak during each item under the current rows."""
        kept = [*accumulate(self._kept, initial=0)]
        parts = zip(kept, self._held, self._own, self._freed, strict=False)
        needs = [before + held + own - freed for before, held, own, freed in parts]
        for index in self._retained:
            item = self._items[index]
            backward = _backward_peak(item, item.costs[self.rows[index]])
            needs[index] = max(needs[index], kept[-1] + self._held[index] + backward)
        return needs

    def lower_to(self, aim: int) -> None:
        """Lower the highest peak in the cheapest way, until none is over `aim` or can fall."""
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
        """Change rows to lower the peak during item `worst`, and return whether any changed.

        The move with the fewest seconds for each byte wins. It is made for as many equal calls at
        once as the excess needs.
        """
        items, rows, excess, peak = self._items, self.rows, needs[worst] - aim, max(needs)
        alike: dict[tuple[int, int], list[int]] = {}
        for index in range(len(items) if items[worst].is_retained else worst):
            if index != worst:
                alike.setdefault((id(items[index].costs), rows[index]), []).append(index)
        best, lowest_price = None, math.inf
        host_room = self._free_host()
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
                    movers = [x for x in group if (x, row) not in self._abandoned]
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
            self._abandoned.add((index, rows[index]))
            self._set(index, best[1])
        return True

    def lowest_reach(self, room: int) -> int:
        """Return `room` if dropping inputs can reach it, and otherwise the lowest reachable peak.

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
        """Cut the calls into runs, in each of which only the first call keeps its input.

        A run's inputs are all recomputed before its last call's backward, so they save memory only
        for the runs after it. Each run can therefore be longer than the next.
        """
        self.dropped, self._freed = [], [0] * len(self._items)
        needs, freed, run = self.needs(), 0, 0
        highest_after = [*accumulate(reversed(needs[1:]), max, initial=0)][::-1]
        for index in reversed(range(len(needs) - 1)):
            if self._items[index + 1].is_dropped:  # A call that joins a run shares its peak.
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
        """Give each call, the last first, the fastest row that keeps all peaks under `ceiling`."""
        needs, later = self.needs(), math.inf
        retained = min((ceiling - needs[index] for index in self._retained), default=math.inf)
        for index in reversed(range(len(needs))):
            item, own, slack = self._items[index], self._own[index], ceiling - needs[index]
            now, host_room = item.costs[self.rows[index]], self._free_host()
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
    """Return the index of the fastest row, preferring any that needs no host memory."""
    return min(range(len(costs)), key=lambda row: (costs[row].host > 0, costs[row].seconds))
