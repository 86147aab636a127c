"""Measure one micro-batch, and add the results to its history and its plan tables."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from compile_budget.compat.autograd import backward_node, last_to_run
from compile_budget.step.caller_usage import CallerUsage
from compile_budget.step.micro_batch import GraphCall, MicroBatch, handed_to, keys_of
from compile_budget.step.plan_table import Conditions, PlanTable
from compile_budget.step.readings import (
    BEFORE_THE_CALLS,
    CallReadings,
    Event,
    Reading,
    pauses_of,
    split,
    without_one_off_allocations,
)
from compile_budget.step.recorder import Recorder
from compile_budget.verify.prediction import Caller


class Measured(NamedTuple):
    """The measured peak of a micro-batch, or the reason why it could not be measured."""

    peak: int | None  # as the micro-batch's limit counts it
    inside: int | None = None  # of that, what the calls had allocated
    why_not: str | None = None
    is_new: bool = False  # One of its calls had a size that had not been measured.
    with_gradients: int = 0  # the peak including the gradients that the model had at the start


class Measurement:
    """One micro-batch's part of a recorder's readings."""

    def __init__(self, batch: MicroBatch, recorder: Recorder, level: int = 0) -> None:
        """`level` is the number of bytes, allocated before the start, that the limit counts."""
        self.batch, self.recorder, self._level = batch, recorder, level
        self._first, self._last = len(recorder.readings), 0
        self._caller_usage: dict[PlanTable, CallerUsage] = {}

    def mark(self, event: Event, call: int = -1) -> int:
        """Read the allocator and return the reading's index, or -1 once the batch has ended."""
        return -1 if self._last else self.recorder.mark(event, call)

    def end(self) -> None:
        self._last = self.mark(Event.END) + 1

    @contextmanager
    def separate_span(self, event: Event, call: int = -1) -> Iterator[None]:
        """Record what happens inside as neither a call's nor the script's. `event` says what."""
        self.mark(Event.INTERRUPTED)
        try:
            yield
        finally:
            self.mark(event, call)

    def follow(
        self, call: int, args: Sequence[Any], outputs: Any, nodes: Sequence[Any], first_node: int
    ) -> None:
        """Arrange to mark the end of a call's backward. `nodes` are its outputs' autograd nodes."""
        own, mark = self.batch.calls[call], functools.partial(self.mark, call=call)
        assert own.row is not None
        is_compiled = own.table.trace and not own.row.runner.is_eager
        if not is_compiled or (node := backward_node(outputs, args)) is None:
            finished = torch.compiler.disable(lambda *_: (mark(Event.FINISHED), None)[1])
            last_to_run(first_node, nodes).register_hook(finished)
            return
        trace, outcome = own.table.trace, own.row.runner.outcome
        parameters = trace.capture.parameters if trace else ()
        seen = self._caller_usage.setdefault(own.table, CallerUsage(parameters))
        seen.follow(node, call, outputs, outcome.returned if outcome else (), mark)

    def learn(self, is_provisional: bool, sees_the_start: bool = True) -> Measured:
        """Update the memory model and the tables from the readings, and return the peak.

        Call it once the recorder is closed. A provisional measurement may include allocations that
        happen only once, and is replaced by the next.
        """
        batch, raw = self.batch, self.recorder.readings
        batch.history.measuring_failed = not raw
        if not raw:
            return Measured(None, why_not=self.recorder.why_failed)
        readings = without_one_off_allocations(raw)
        start = readings[self._first - 1] if self._first else Reading(Event.END, -1, 0, 0)
        outputs = [call.output_bytes for call in batch.calls]
        found = split(readings[self._first : self._last], outputs, start)
        freeing = self._learn_callers(raw)
        self._learn_outside_memory(
            found.calls, freeing, start.gradients, is_provisional, sees_the_start
        )
        self._learn_excess(found.calls, freeing, is_provisional)
        batch.model.note_a_batch(batch.elements, is_provisional)
        batch.history.was_just_measured = True
        if batch.options.device_memory:
            return Measured(self.whole_peak(), found.inside)
        most = max(x.peak + max(batch.gradients - x.freed, 0) for x in readings)
        return Measured(most if self._level else found.peak, found.inside, with_gradients=most)

    def whole_peak(self) -> int:
        """Return all that was allocated at the peak, or 0 if the recording failed."""
        return max((self._level + x.peak - x.freed for x in self.recorder.readings), default=0)

    def _learn_callers(self, readings: Sequence[Reading]) -> Collection[int]:
        """Update each table's `Caller`, and return the calls whose gradients were freed early."""
        pauses, freeing = pauses_of(readings), set[int]()
        for table, seen in self._caller_usage.items():
            if (held := seen.held) is None:
                continue
            lifetimes, known = seen.hand_overs.lifetimes(pauses), table.caller
            freeing.update(lifetimes.calls)
            table.caller = Caller(
                () if table.is_block else tuple(sorted({*held, *known.held})),
                min(known.given, math.floor(100 * seen.given_share) / 100),
                max(known.freed, lifetimes.freed, key=len),
            )
            table.has_seen_its_caller = True
        return freeing

    def _learn_outside_memory(
        self,
        found: dict[int, CallReadings],
        freeing: Collection[int],
        gradients: int,
        is_provisional: bool,
        sees_the_start: bool,
    ) -> None:
        calls = self.batch.calls
        for index in reversed(range(BEFORE_THE_CALLS + (not sees_the_start), len(calls))):
            call, following = (
                calls[x] if 0 <= x < len(calls) else None for x in (index, index + 1)
            )
            own, size = found[index], (call or calls[0]).size.elements
            new, gradients = max(own.gradients - gradients, 0), max(own.gradients, gradients)
            keys = keys_of(call, following)
            facts = index in freeing, is_provisional, handed_to(following)
            self.batch.model.learn(keys, size, own, new, *facts)

    def _learn_excess(
        self, found: dict[int, CallReadings], freeing: Collection[int], is_provisional: bool
    ) -> None:
        """Record the memory that each runner took above its estimate, as inside a custom op."""
        groups: dict[tuple[Any, ...], list[tuple[int, ...]]] = defaultdict(list)
        for index, call in enumerate(self.batch.calls):
            groups[call.table, call.row and call.row.runner, call.size.elements].append(
                _excess_of(call, found[index], index in freeing)
            )
        for (table, runner, elements), excesses in groups.items():
            kept, forward, backward = zip(*excesses, strict=True)
            # What only a few calls keep is allocated only once, so the median leaves it out.
            point = statistics.median_low(kept), max(forward), max(backward)
            if is_provisional and runner.estimate:  # Its peaks include the autotuning of kernels.
                point = point[0] * (len(kept) > 2), 0, 0
            runner.excess.add(elements, point, is_provisional)
            table.forget()


def _excess_of(call: GraphCall, found: CallReadings, frees_gradients: bool) -> tuple[int, ...]:
    """Return how far a call's kept bytes and its two peaks were above their estimates."""
    assert call.row is not None
    estimated = call.table.estimated(call.row.runner, call.size, Conditions(frees_gradients))
    backward = found.backward or 0
    if call.row.runner.estimate is None and found.backward is None and call.waiting_reference:
        backward = 2 * found.kept  # No backward was seen, so guess a gradient for all it kept.
    measured = found.kept, found.forward, backward
    return tuple(
        max(real - foreseen, 0) for real, foreseen in zip(measured, estimated, strict=True)
    )
