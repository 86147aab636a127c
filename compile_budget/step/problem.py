"""State a micro-batch as a knapsack problem for `choose`, with past and expected calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from compile_budget.planning.margins import HEADROOM
from compile_budget.planning.spread import BACKWARD, FORWARD, HANDING, KEPT, Intervals
from compile_budget.step.choose import (
    NO_COST,
    Item,
    Outside,
    RowCost,
    Selection,
    choose,
    own_peak,
    seconds_of,
)
from compile_budget.step.memory_model import OutsideMemory
from compile_budget.step.micro_batch import GraphCall, MicroBatch, Room, handed_to, keys_of
from compile_budget.step.plan_table import Conditions, PlanTable, RowSet, Runner, TableRow

# The shares of the room that rows aim for until a step has been measured, when anything may lie
# outside its calls. Blocks keep next to nothing, as checkpointing would. A graph that the user
# compiled has no row that is as cheap, so it gets half.
_UNMEASURED_BLOCKS, _UNMEASURED_GRAPHS = 1 / 16, 1 / 2
# Above this share of the room, an unmeasured step compiles a lower plan. A smaller share delays
# more first steps by a compile, and a larger one leaves less for the unknown memory outside.
_UNMEASURED_SAFE_ROOM_SHARE = 3 / 4
# The guess for the memory after the last block, in multiples of that block's input. An eager norm
# over it, in float32, takes about this many.
_INPUTS_AFTER_LAST_BLOCK = 8
# The peak and time of a plan that has not been compiled, as multiples of the best row's. The peak
# is optimistic, so that a compile that might fit is tried. The time is a little worse, so that an
# existing row wins if it fits.
_HOPED_PEAK_RATIO, _HOPED_TIME_RATIO = 1 / 4, 1.05
_WIDEST_DTYPE_BYTES = 8  # of int64 token ids
# FLOPs within this ratio are equal. Rows planned for other sizes are scaled, and so differ a
# little.
_SAME_FLOPS_RATIO = 1.001
# With a repeated FLOP at this multiple of its time in float32, rows are chosen by FLOPs alone.
_REPEATED_FLOP_WEIGHT = 100


class Need(NamedTuple):
    """The parts of a micro-batch's peak, in bytes."""

    gradients: int = 0
    activations: int = 0
    temporaries: int = 0
    outside: int = 0


class Solution(NamedTuple):
    """A row for each call of a micro-batch, with the predicted peak and time."""

    calls: Sequence[GraphCall]
    rows: Sequence[TableRow | None]  # None stands for a plan that has not been compiled yet.
    dropped: Collection[int]  # the places of the calls whose input is dropped
    items: Sequence[Item]  # one more than the calls: the first is for what precedes them
    selection: Selection

    @property
    def peak(self) -> int:
        return self.selection.peak

    @property
    def seconds(self) -> float:
        return self.selection.seconds

    @property
    def repeated_flops(self) -> float:
        return sum(self.repeated_by(place) for place in range(len(self.calls)))

    def repeated_by(self, place: int) -> float:
        """Return the FLOPs that a call repeats, also to recompute the next call's input."""
        if (row := self.rows[place]) is None:
            return 0.0
        _, repeated, forward = self.calls[place].flops_in(row)
        return repeated + forward * (place + 1 in self.dropped)

    @property
    def excess_flops(self) -> float:
        """Return how many more FLOPs it repeats than gradient checkpointing would."""
        allowed = sum(call.checkpoint_flops for call in self.calls)
        return max(self.repeated_flops - allowed * _SAME_FLOPS_RATIO, 0) if allowed else 0.0

    def cost_at(self, place: int) -> RowCost:
        return self.items[place + 1].costs[self.selection.rows[place + 1]]

    def may_overlap(self, place: int) -> bool:
        """Return whether the call before may copy to and from the host while this one runs."""
        if not 0 < place < len(self.calls):
            return False
        # This call's cost has room for a copy as large as its own.
        more = self.cost_at(place - 1).host - self.cost_at(place).host
        return more <= 0 or self.selection.needs[place + 1] + more <= self.peak

    @property
    def binding(self) -> PlanTable | None:
        """Return the table of the call during which the peak is reached."""
        return self.calls[self.selection.at - 1].table if self.selection.at else None

    def need(self) -> Need:
        """Split the predicted peak into its parts."""
        at, item = self.selection.at, self.items[self.selection.at]
        cost, before = item.costs[self.selection.rows[at]], range(max(at - 1, 0))
        own, kept = own_peak(item, cost), max(cost.kept, 0)
        is_backward = own == cost.backward + item.outside.incoming + item.gradients > 0
        running = cost.backward if is_backward else cost.forward if own == cost.forward else kept
        trace = self.calls[at - 1].table.trace if at else None
        own_gradients = (
            min(trace.capture.parameter_bytes, running - kept) if is_backward and trace else 0
        )
        gradients = item.gradients * (own != cost.forward) + max(own_gradients, 0)
        temporaries = max(running - kept - max(own_gradients, 0), 0)
        # At the peak, the dropped inputs of the current run have been recomputed.
        first = max((x for x in range(at) if x not in self.dropped), default=0)
        waiting = (x for x in before if x not in self.dropped or x > first)
        saved = kept + sum(self.cost_at(x).kept + self.calls[x].input_bytes for x in waiting)
        activations = min(max(saved, 0), max(self.peak - gradients - temporaries, 0))
        outside = max(self.peak - gradients - temporaries - activations, 0)
        return Need(gradients, activations, temporaries, outside)


@dataclass(frozen=True)
class Problem:
    """The calls of one micro-batch and its room, for which `solve` chooses rows."""

    batch: MicroBatch
    calls: Sequence[GraphCall]  # Those with a row have run.
    earlier: int = 0  # how many of them are from earlier micro-batches
    is_lower_bound: bool = False  # It counts only what is certain to be needed.
    is_hypothetical: bool = False  # The batch is hypothetical, and would get plans of its own.
    # The rows that a call may take. If it has none of them, it may take any.
    allows: Callable[[GraphCall, TableRow], bool] | None = None
    host_memory: int = 0  # in place of the option, to find out whether that would be enough

    @property
    def room(self) -> int:
        """Return the peak that the rows must fit under."""
        usable = self.batch.room.usable
        return int(usable * HEADROOM) if self.batch.options.device_memory else usable

    @property
    def _largest_possible_peak(self) -> int:
        """Return the peak above which a step is sure not to fit."""
        whole, device = self.batch.room.whole, self.calls[0].table.device
        has_gaps = bool(self.batch.options.device_memory)
        return whole - device.least_unusable_bytes(max(whole, 0)) * has_gaps

    @property
    def safe_room(self) -> int:
        """Return the peak above which a lower plan is worth its compile."""
        return self.room if self.batch.model else int(self.room * _UNMEASURED_SAFE_ROOM_SHARE)

    @property
    def aim(self) -> int:
        """Return the peak that rows are chosen for. It is below the room until one is measured."""
        if self.batch.model:
            return self.room
        has_blocks = self.calls[-1].table.is_block and not self.batch.history.measuring_failed
        return int(self.room * (_UNMEASURED_BLOCKS if has_blocks else _UNMEASURED_GRAPHS))

    def lowest_peak(self) -> int:
        """Return the lowest peak of a whole micro-batch like this one that drops no input."""
        cramped = replace(self.scaled(), batch=replace(self.batch, room=Room(0, 0)))
        return cramped.solve(may_drop_inputs=False).peak

    def at_least(self) -> Problem:
        """Return the problem that counts only what is certain to be needed."""
        calls = [
            x.expected_again(x.table.scaled(x.size, x.least_share)) if x.least_share < 1 else x
            for x in self.calls
        ]
        return replace(self, calls=calls, is_lower_bound=True)

    def peak_under_checkpointing(self) -> int:
        """Return the lowest peak with eager rows alone, wherever a call has them."""
        return replace(
            self, allows=lambda _, row: row.runner.is_eager, is_lower_bound=False
        ).lowest_peak()

    def tables_that_may_go_lower(self) -> set[PlanTable]:
        """Return the tables of the calls yet to run for which a new plan might need less memory."""
        return {x.table for x in self.calls if x.row is None and x.table.may_go_lower(x.size)}

    def scaled(self, factor: float = 1.0, calls: Sequence[GraphCall] = ()) -> Problem:
        """Return a problem with these calls, or its own, `factor` times as large and not run."""
        given = calls or self.calls[self.earlier :]
        again = [x.expected_again(x.table.scaled(x.size, factor)) for x in given]
        return replace(self, calls=again, earlier=0)

    def solve(
        self,
        more: Mapping[PlanTable, Runner] | None = None,
        hoped: Collection[PlanTable] = (),
        may_drop_inputs: bool = True,
    ) -> Solution:
        """Return the fastest rows found that fit the room, or else the lowest-memory ones.

        `more` are candidate plans to treat as compiled. Each table in `hoped` gets an optimistic
        row for a lower plan that it could still compile. Rows that repeat no more FLOPs than
        checkpointing are preferred.
        """
        known: dict[Hashable, RowSet] = {}
        offered, (start, *around) = [], self.outside_memory
        items = [Item(NO_COST, start.outside, start.gradients)]
        for place, (call, each) in enumerate(zip(self.calls, around, strict=True)):
            conditions = self._conditions(call, each)
            key = call.table, call.size, conditions, call.row, call.row and _state_of(call)
            if key not in known:
                known[key] = self._rows(call, conditions, (more or {}).get(call.table), hoped)
            offered.append(known[key].rows)
            droppable = call.input_bytes * self._is_droppable(place)
            is_dropped = call.input_is_dropped and call.is_waiting
            facts = each.outside, each.gradients, each.is_retained, droppable, is_dropped
            items.append(Item(known[key].costs, *facts))
        found = self._solved(items, items, offered, may_drop_inputs)
        if not found.excess_flops or found.peak > self.room:
            return found
        priced = _priced_by_flops(items, self.calls, offered)
        other = self._solved(items, priced, offered, may_drop_inputs)
        return found if other.excess_flops or other.peak > max(self.aim, found.peak) else other

    def _solved(
        self, items: list[Item], priced: list[Item], offered: Sequence[Any], may_drop_inputs: bool
    ) -> Solution:
        """Run `choose` on `priced`, which are the items with the times that rows are ranked by."""
        room, aim = (
            (self._largest_possible_peak,) * 2 if self.is_lower_bound else (self.room, self.aim)
        )
        host_room = self.host_memory or self.batch.options.host_memory
        selection = choose(priced, room, aim, host_room, may_drop_inputs)
        if priced is not items:
            seconds = seconds_of(items, selection.rows, selection.dropped)
            selection = selection._replace(seconds=seconds)
        rows = [own[row] for own, row in zip(offered, selection.rows[1:], strict=True)]
        return Solution(self.calls, rows, {x - 1 for x in selection.dropped}, items, selection)

    def _conditions(self, call: GraphCall, around: OutsideMemory) -> Conditions:
        table = call.table
        host_memory = self.host_memory or table.options.host_memory
        has_host = table.is_block and host_memory and table.device.link
        # Offloading frees neither an input that other code holds nor one that is already dropped.
        input_stays = call.site in self.batch.history.sharing or call.input_is_dropped
        facts = self.is_hypothetical, self.is_lower_bound, input_stays
        return Conditions(around.frees_gradients, call.input_bytes if has_host else 0, *facts)

    def _rows(
        self,
        call: GraphCall,
        conditions: Conditions,
        more: Runner | None,
        hoped: Collection[PlanTable],
    ) -> RowSet:
        """Return the rows open to a call. One that has run can only stay as it is or keep less."""
        if call.row is None:
            rows, costs = found = call.table.rows_at(call.size, conditions, more)
            if (allows := self.allows) and any(allows(call, row) for row in rows):
                return found.where(lambda row, _: allows(call, row))
            if call.table.is_pure and not (self.batch.history.recent or self.is_hypothetical):
                # It may be one of many calls, and cannot free what it keeps later.
                return found.where(lambda _, cost: cost.kept <= costs[0].kept)
            if call.table not in hoped:
                return found
            *_, forward, backward, seconds, _ = map(min, zip(*costs or NO_COST, strict=True))
            forward, backward = int(forward * _HOPED_PEAK_RATIO), int(backward * _HOPED_PEAK_RATIO)
            new = [RowCost(0, forward, backward, seconds * _HOPED_TIME_RATIO)]
            if sent := conditions.input_bytes * (not conditions.shares_its_input):
                new.append(
                    RowCost(-sent, forward, backward, new[0].seconds * _HOPED_TIME_RATIO, sent)
                )
            uncompiled: list[Any] = [None] * len(new)
            return RowSet([*rows, *uncompiled], [*costs, *new])
        is_waiting, can_change = _state_of(call)
        pairs = [
            (row, cost._replace(forward=0) if is_waiting else NO_COST[0])
            for row, cost in zip(*call.table.rows_at(call.size, conditions), strict=True)
            if row == call.row or (can_change and _can_become(call.row, row))
        ]
        pairs = pairs or [(call.row, RowCost(call.kept * is_waiting, 0, 0, 0.0))]
        return RowSet([row for row, _ in pairs], [cost for _, cost in pairs])

    def _is_droppable(self, place: int) -> bool:
        """Return whether the call's input may be dropped and recomputed by the call before.

        The last call's may not: its caller holds an input until the next call has begun.
        """
        call = self.calls[place]
        is_inner = self.earlier < place < len(self.calls) - 1
        return is_inner and call.is_chained and call.site not in self.batch.history.unchained

    @cached_property
    def outside_memory(self) -> list[OutsideMemory]:
        """Return the outside memory before the first call and around each, with gradient totals."""
        batch, own = self.batch, self.calls[self.earlier :]
        neighbours = [*zip([None, *own], [*own, None], strict=True)]
        fresh = batch.history.models[False] if batch.accumulates else None
        found, gradients, last = [], 0, {x.site.place: x for x in own}
        for call, following in reversed(neighbours):
            keys, size = keys_of(call, following), (call or own[0]).size.elements
            each = batch.model.around(keys, size, self.is_lower_bound, handed_to(following))
            if each is None:  # A block that is called again adds to the same gradients.
                is_last = following is None or last[following.site.place] is following
                each = self._guess(call, following)
                each = each._replace(gradients=each.gradients * is_last)
            if self.is_lower_bound and not batch.options.device_memory:
                each = each._replace(outside=Outside())  # Only a measured step reports that.
            gradients += each.gradients
            if batch.accumulates and batch.counts_gradients:
                # A block that the last micro-batch skipped has no gradients yet.
                without = batch.missing_gradients and fresh and fresh.around(keys, size, True)
                gradients += without.gradients if without and not self.is_lower_bound else 0
                gradients = min(gradients, batch.missing_gradients)
            found.append(each._replace(gradients=gradients))
        return [found[-1], *[OutsideMemory(Outside(), 0)] * self.earlier, *found[-2::-1]]

    def _guess(self, call: GraphCall | None, following: GraphCall | None) -> OutsideMemory:
        """Guess the outside memory around a call that has never been measured."""
        if call is None:  # An input that is larger than the batch was computed from it.
            allocated = following.input_bytes if following and self.batch.trains else 0
            return OutsideMemory(
                Outside(allocated * (allocated > _WIDEST_DTYPE_BYTES * self.batch.elements)), 0
            )
        table, size = call.table, call.input_bytes * self.batch.trains
        frees = not table.is_block and (self.batch.accumulates or self.batch.has_hooks)
        is_kept = table.is_block and not (self.batch.accumulates or self.batch.has_hooks)
        gradients = following.table.gradient_bytes if is_kept and following else 0
        is_last = following is None and call.is_chained and not self.is_lower_bound
        after = size * (_INPUTS_AFTER_LAST_BLOCK if is_last else 1)
        held = following.input_bytes * self.batch.trains if following else 0
        return OutsideMemory(Outside(held, after, after, size), gradients, frees_gradients=frees)

    def intervals(self, places: Mapping[Hashable, int]) -> Intervals:
        """Return the memory at each phase as a linear function of the graphs' footprints.

        Each kind of graph has one plan for all its calls. `places` numbers the kinds.
        """
        start, *around = self.outside_memory
        waiting, held = np.zeros((len(places), 4), np.int64), start.outside.held
        found = [(max(start.outside.forward, start.outside.backward + start.gradients), waiting)]
        retained = []
        for call, each in zip(self.calls, around, strict=True):
            outside, own = each.outside, np.zeros((4, *waiting.shape), np.int64)
            own[range(4), places[call.table.kind], range(4)] = 1
            kept, forward, backward = call.table.excess_at(call.size)
            found.append((held + forward, waiting + own[FORWARD]))
            base = held + outside.incoming + each.gradients + backward
            running = own[HANDING if each.frees_gradients else BACKWARD]
            retained += [(base, running)] * each.is_retained
            found.append((base, waiting + running))
            waiting, held = waiting + own[KEPT], held + kept
            found.append((held + max(outside.forward, outside.backward + each.gradients), waiting))
            held += outside.held
        found += [(base, waiting + running) for base, running in retained]
        return Intervals(np.array([x for x, _ in found]), np.array([x for _, x in found]))


def _priced_by_flops(
    items: Sequence[Item], calls: Sequence[GraphCall], offered: Sequence[Any]
) -> list[Item]:
    """Return the items with a penalty for repeated FLOPs added to each row's time."""
    priced: dict[int, list[RowCost]] = {}
    for item, call, rows in zip(items[1:], calls, offered, strict=True):
        if id(item.costs) not in priced:
            price = _REPEATED_FLOP_WEIGHT / call.table.device.rates.flops
            flops = (call.flops_in(row)[1] if row else call.checkpoint_flops for row in rows)
            pairs = zip(item.costs, flops, strict=True)
            priced[id(item.costs)] = [x._replace(seconds=x.seconds + price * y) for x, y in pairs]
    return [items[0], *(item._replace(costs=priced[id(item.costs)]) for item in items[1:])]


def _state_of(call: GraphCall) -> tuple[bool, bool]:
    """Return whether a call that has run waits for its backward, and whether it can keep less."""
    return call.is_waiting, call.is_waiting and call.saved is not None


def _can_become(row: TableRow, other: TableRow) -> bool:
    """Return whether a call that has run in `row` can still change to `other`."""
    is_less = other.is_checkpointed >= row.is_checkpointed and not row.is_offloaded
    return other.runner is row.runner and is_less
