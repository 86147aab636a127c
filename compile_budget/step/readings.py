"""Split the allocator's readings during a micro-batch between its calls and the code outside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from compile_budget.step.choose import Outside

BEFORE_THE_CALLS = -1  # stands for a call in the marks of what precedes the first one


class Event(Enum):
    """The point in a micro-batch at which the allocator is read."""

    FORWARD = auto()  # a call's forward begins
    RETURNED = auto()  # a call's forward ends
    BACKWARD = auto()  # a call's backward begins
    RETAINED_BACKWARD = auto()  # the same under retain_graph, which frees nothing that was saved
    FINISHED = auto()  # a call's backward ends
    PAUSED = auto()  # a stage of a backward handed its gradients over
    RESUMED = auto()
    # This starts a span that is neither a call's nor the script's. One of the next four ends it.
    INTERRUPTED = auto()
    MOVED = auto()  # what a call keeps was dropped, sent to the host or brought back
    COMPILED = auto()
    OPTIMIZED = auto()
    UPDATED = auto()  # an optimizer's step inside a backward: its temporaries count, its state not
    END = auto()


class Reading(NamedTuple):
    """The allocator's figures at one mark, in bytes above the level at which recording began."""

    event: Event
    call: int
    peak: int  # since the mark before
    level: int
    gradients: int = 0  # of parameters, allocated since the recording began and still there
    freed: int = 0  # of what was there when it began. `peak` and `level` leave that out.


@dataclass
class CallReadings:
    """The measured memory of one call. The first three fields are as in `RowCost`."""

    kept: int = 0
    forward: int = 0
    backward: int | None = None
    outside: Outside = Outside()  # noqa: RUF009
    gradients: int = 0  # bytes of those that existed when its backward began
    is_retained: bool = False


class Split(NamedTuple):
    """A micro-batch's measured peak, and what each of its calls took."""

    peak: int  # without compiles and optimizers' steps
    inside: int  # of that peak, what the calls had allocated
    calls: dict[int, CallReadings]


def without_one_off_allocations(readings: Sequence[Reading]) -> list[Reading]:
    """Return the readings as if there had been no compile and no new optimizer state."""
    found, zero, before = [], 0, 0
    for reading in readings:
        rise, before = reading.level - before, reading.level
        is_one_off = reading.event in (Event.COMPILED, Event.OPTIMIZED)
        zero += rise if is_one_off else max(rise, 0) * (reading.event is Event.UPDATED)
        peak = reading.level if is_one_off else reading.peak
        found.append(reading._replace(peak=peak - zero, level=reading.level - zero))
    return found


def split(readings: Sequence[Reading], outputs: Sequence[int], start: Reading) -> Split:
    """Return what each call and the code around it took.

    `outputs` has, for each call, the bytes that it returned. They count as outside. `start` is
    the reading with which the micro-batch began.
    """
    return _Splitter(outputs, start).run(readings)


class _Splitter:
    """Walks through the readings, and assigns each change to a call or to the code outside."""

    def __init__(self, outputs: Sequence[int], start: Reading) -> None:
        self._outputs, self._start = outputs, start
        self._calls = {BEFORE_THE_CALLS: CallReadings()}
        self._began = {BEFORE_THE_CALLS: 0}  # what lay outside when each call began
        self._keeping: dict[int, int] = {}  # by waiting call
        self._latest = BEFORE_THE_CALLS  # the last call whose forward has run
        self._running: tuple[int, int] | None = None  # a call, and the level without it
        self._backward_has_begun = False
        # The highest level since the last start or end of a call. None while it has only fallen
        # from the end of a backward, whose gradients autograd has yet to take.
        self._highest: int | None = start.level

    def run(self, readings: Sequence[Reading]) -> Split:
        before, most, inside = self._start.level, self._start.level, 0
        for reading in readings:
            event, _, peak, level, *_ = reading
            if peak > most:
                running = peak - self._running[1] if self._running else 0
                most, inside = peak, sum(self._keeping.values()) + running
            if event is Event.MOVED:
                self._moved(reading.call, level - before)
            elif self._highest is not None or peak > before:
                self._highest = max(peak, self._highest or peak)
            self._follow(reading, level)
            before = level
        return Split(most, min(max(inside, 0), most), self._calls)

    def _moved(self, call: int, change: int) -> None:
        self._keeping[call] = self._keeping.get(call, 0) + change
        if self._running:
            self._running = self._running[0], self._running[1] + change
        if self._highest is not None:
            self._highest += change

    def _follow(self, reading: Reading, level: int) -> None:
        event, call = reading.event, reading.call
        highest = level if self._highest is None else self._highest
        ours = sum(self._keeping.values()) + reading.gradients
        if event is Event.FORWARD:
            self._between_forwards(highest - ours, level - ours)
            self._calls[call], self._began[call] = CallReadings(), level - ours
            self._latest, self._running = call, (call, level)
        elif event is Event.RETURNED and self._running:
            own, base = self._calls[call], self._running[1]
            own.forward, own.kept = highest - base, level - base - self._outputs[call]
            self._keeping[call], self._running = own.kept, None
        elif event in (Event.BACKWARD, Event.RETAINED_BACKWARD) and call in self._calls:
            self._before_a_backward(call, highest - ours, level - ours, reading)
            is_retained = event is Event.RETAINED_BACKWARD
            self._calls[call].is_retained |= is_retained
            self._running = call, level - (0 if is_retained else self._keeping.pop(call, 0))
        elif event is Event.FINISHED and self._running and self._running[0] == call:
            own = self._calls[call]
            own.backward, self._running = max(highest - self._running[1], own.backward or 0), None
        elif event is Event.END and self._backward_has_begun:
            self._before_a_backward(BEFORE_THE_CALLS, highest - ours, level - ours, reading)
        elif event is Event.END:
            self._between_forwards(highest - ours, level - ours)
        else:
            return
        self._highest = None if event is Event.FINISHED else level

    def _between_forwards(self, highest: int, level: int) -> None:
        own, began = self._calls[self._latest], self._began[self._latest]
        own.outside = own.outside._replace(held=level - began, forward=highest - began)

    def _before_a_backward(self, call: int, highest: int, level: int, reading: Reading) -> None:
        waiting = [x for x, kept in self._keeping.items() if x > call and kept > 0]
        if call != BEFORE_THE_CALLS and waiting:
            self._calls[call].is_retained = True
        if not self._backward_has_begun and call != self._latest:
            self._between_forwards(highest, level)
            highest = level
        own, began, self._backward_has_begun = self._calls[call], self._began[call], True
        own.outside = own.outside._replace(
            backward=max(highest - began, own.outside.backward if own.backward else -began),
            incoming=max(level - began, own.outside.incoming if own.backward else -began),
        )
        own.gradients = reading.gradients


class StageReading(NamedTuple):
    """What autograd and the hooks did with a stage's gradients, an optimizer's new state aside."""

    freed: int
    scratch: int


def pauses_of(readings: Sequence[Reading]) -> dict[int, StageReading]:
    """Return the pauses of staged backwards, by the index of the reading with which each began."""
    pauses = {}
    start = first = most = state = before = 0
    for index, (event, _, peak, level, *_) in enumerate(readings):
        state += max(level - before, 0) * (event is Event.UPDATED)
        most, before = max(most, peak - state), level
        if event is Event.PAUSED:
            start, first, most, state = index, level, level, 0
        elif event is Event.RESUMED:
            pauses[start] = StageReading(first + state - level, most - first)
    return pauses
