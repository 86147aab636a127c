"""Measure one real step, from its first compiled call to the end of its backward."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from compile_budget.compat.autograd import (
    after_this_backward,
    is_in_a_backward,
    retains_the_graph,
    told_of,
    told_of_optimizers,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.device.meter import (
    Reading,
    add_mark,
    changes_between_marks,
    is_profiled,
    memory_events,
)
from compile_budget.device.protocol import Device
from compile_budget.runtime.inherited import Inherited
from compile_budget.state import state

UNDER_A_PROFILER = "a profiler was running"
IN_A_BACKWARD = "the graph was called inside a backward, as under a reentrant checkpoint"
SEVERAL_CARDS = "several cards were in use"
_NO_BACKWARD = "no backward followed in the same thread"


class Span(Enum):
    """What ran since the mark before."""

    OUTSIDE = auto()
    INSIDE = auto()
    LEFT_OUT = auto()  # a compile, or an optimizer's step
    UPDATE = auto()  # an optimizer's step inside a backward: its temporaries count, its state not


class Measurement(NamedTuple):
    peak: int | None  # above the level at the start
    inside: int | None = None  # of that, what our graphs had allocated and not freed
    why_not: str | None = None
    beside: int | None = None  # earlier gradients that the peak leaves out


class Window:
    """It reads the allocator's own statistics, which is free, but shows only a new highest peak."""

    is_exact = False

    def __init__(self, device: Device, done: Callable[[Window, Measurement], None]) -> None:
        self.device, self._done = device, done
        self.calls: list[Any] = []
        self.has_turned = False  # a backward of one of its calls has begun
        self.is_open = True
        self.is_whole = True  # it opened at the step's first call
        self._before = device.statistics()

    def mark(self, span: Span) -> None:
        if span is Span.LEFT_OUT:
            self.is_open = False  # What a compile allocates cannot be told from the step's own.

    def follow(self, node: Any) -> None:
        pass

    def turn(self) -> None:
        if not self.has_turned:
            # Behind the callbacks that are queued later, such as DDP's, since it may raise.
            after_this_backward(lambda: after_this_backward(self.close))
        self.has_turned = True

    def make_way(self) -> None:
        """For a profiler that is about to start in this thread."""

    def close(self, why_not: str | None = None) -> None:
        was_open, self.is_open = self.is_open, False
        before, after = self._before, self.device.statistics()
        if was_open and self.has_turned and before and after and after.peak > before.peak:
            self._done(self, Measurement(after.peak - before.level))


class ExactWindow(Window):
    """It follows every allocation, with a profiler that gives way to any other."""

    is_exact = True

    def __init__(self, device: Device, done: Callable[[Window, Measurement], None]) -> None:
        super().__init__(device, done)
        self.thread, self.inherited = threading.current_thread(), Inherited(device)
        self._spans: list[Span] = []
        self._changes: list[list[int]] = []  # in each span
        self._alive, self._told = 0, -1
        self._is_blind = self._is_retained = False
        self._start()

    def _start(self) -> None:
        """The caller has acquired `state.profiling`."""
        with ExitStack() as stack:
            stack.callback(state.profiling.release)
            stack.callback(setattr, state, "profiled", None)
            stack.enter_context(told_of(self._backward_ended, self.make_way))
            stack.enter_context(told_of_optimizers(self._around_an_optimizer))
            self._events = stack.enter_context(memory_events())
            self._stack = stack.pop_all()
        self.is_open, self._is_in_its_backward, state.profiled = True, False, self

    def mark(self, span: Span) -> None:
        if self.is_open and is_profiled():
            self._spans.append(span)
            self.inherited.mark()
            add_mark()
        else:
            self._is_blind = True

    def follow(self, node: Any) -> None:
        self._alive += 1
        weakref.finalize(node, self._released).atexit = False

    def turn(self) -> None:
        self.has_turned = self._is_in_its_backward = True
        self._is_retained = retains_the_graph()
        self.mark(Span.OUTSIDE)

    def make_way(self) -> None:
        self.close(UNDER_A_PROFILER)

    def close(self, why_not: str | None = None) -> None:
        # The profiler belongs to the thread's state, which a backward sets aside while it runs.
        is_anothers = self.thread.is_alive() and threading.current_thread() is not self.thread
        if not self.is_open or is_anothers or is_in_a_backward():
            return
        self.mark(Span.OUTSIDE)
        self.is_open = False
        self._stack.close()
        try:
            if self._is_in_its_backward or not self.has_turned:
                self._report(why_not)
        finally:
            if not (self._is_in_its_backward and self._is_retained):
                self.inherited = Inherited(self.device)

    def _report(self, why_not: str | None) -> None:
        why_not = why_not or (_NO_BACKWARD if self._is_blind or not self.has_turned else None)
        size_of = self.device.event_bytes()
        if why_not or size_of is None:
            self._is_retained = False
            return self._done(self, Measurement(None, why_not=why_not or SEVERAL_CARDS))
        self._changes += changes_between_marks(self._events, size_of)
        found = _peak_of(self._spans, [*self.inherited.readings(self._changes)])
        if (found.peak or 0) > self._told:
            self._told = found.peak or 0
            self._done(self, found._replace(beside=sum(self.inherited.beside.values())))

    def _backward_ended(self, has_succeeded: bool) -> None:
        if self._is_in_its_backward:
            self.close(None if has_succeeded else "the backward failed")
            # The step goes on if another backward follows.
            if self._is_retained and not self.is_open and state.profiling.acquire(blocking=False):
                self._start()

    def _around_an_optimizer(self, has_ended: bool, _: object) -> None:
        if threading.current_thread() is self.thread or is_in_a_backward():
            step = Span.UPDATE if is_in_a_backward() else Span.LEFT_OUT
            self.mark(step if has_ended else Span.OUTSIDE)

    def _released(self) -> None:
        self._alive -= 1
        # After a backward, closing may raise a miss, which a finalizer would lose.
        if not (self._alive or self._is_in_its_backward or is_compiling()):
            self.close()


def _peak_of(spans: Sequence[Span], readings: Sequence[Reading]) -> Measurement:
    most = inside_then = ours = zero = before = 0
    for span, (peak, level) in zip(spans, readings, strict=True):
        zero += max(level - before, 0) * (span is Span.UPDATE)
        if span is Span.LEFT_OUT:
            zero += level - before
        elif peak - zero > most:
            most, inside_then = peak - zero, ours + (peak - before) * (span is Span.INSIDE)
        ours += (level - before) * (span is Span.INSIDE)
        before = level
    return Measurement(most, min(max(inside_then, 0), most))


def exact_window(device: Device, done: Callable[[Window, Measurement], None]) -> ExactWindow | str:
    """Or why there can be none."""
    if is_profiled():
        return UNDER_A_PROFILER
    if device.event_bytes() is None:
        return f"allocations on {device.place} cannot be followed"
    if (other := state.profiled) and not other.thread.is_alive():
        other.close()
    gc.collect()  # Garbage that is freed during the step would hide what the step allocates.
    if not state.profiling.acquire(blocking=False):
        return "a step in another thread was being measured"
    return ExactWindow(device, done)


def open_window() -> Window | None:
    window = state.thread.window
    return window if window and window.is_open else None


@contextmanager
def left_out() -> Iterator[None]:
    """A compile in the middle of a step."""
    if window := open_window():
        window.mark(Span.OUTSIDE)
    try:
        yield
    finally:
        if window:
            window.mark(Span.LEFT_OUT)
