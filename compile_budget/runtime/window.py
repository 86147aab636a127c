"""Measure one real step, from its first compiled call to the end of its backward."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from compile_budget.compat.autograd import after_this_backward, is_in_a_backward, told_of
from compile_budget.compat.dynamo import is_compiling
from compile_budget.device.meter import Reading, add_mark, is_profiled, memory_events, readings_of
from compile_budget.device.protocol import Device
from compile_budget.state import state

UNDER_A_PROFILER = "a profiler was running"
IN_A_BACKWARD = "the graph was called inside a backward, as under a reentrant checkpoint"
_NO_BACKWARD = "no backward followed in the same thread"


class Span(Enum):
    """What ran since the mark before."""

    OUTSIDE = auto()
    INSIDE = auto()
    COMPILE = auto()


class Measurement(NamedTuple):
    peak: int | None  # above the level at the start
    inside: int | None = None  # of that, what our graphs had allocated and not freed
    why_not: str | None = None


class Window:
    """It reads the allocator's own statistics, which is free, but shows only a new highest peak."""

    is_exact = False

    def __init__(self, device: Device, done: Callable[[Window, Measurement], None]) -> None:
        self.device, self._done = device, done
        self.calls: list[Any] = []
        self.has_turned = False  # a backward of one of its calls has begun
        self.is_open = True
        self._before = device.statistics()

    def mark(self, span: Span) -> None:
        if span is Span.COMPILE:
            self.is_open = False  # What a compile allocates cannot be told from the step's own.

    def follow(self, node: Any) -> None:
        pass

    def turn(self) -> None:
        if not self.has_turned:
            after_this_backward(self.close)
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
        self._spans: list[Span] = []
        self._thread, self._alive, self._is_blind = threading.current_thread(), 0, False
        with ExitStack() as stack:
            stack.callback(state.profiling.release)
            stack.enter_context(told_of(self._backward_ended, self.make_way))
            self._events = stack.enter_context(memory_events())
            self._stack = stack.pop_all()

    def mark(self, span: Span) -> None:
        if self.is_open and is_profiled():
            self._spans.append(span)
            add_mark()
        else:
            self._is_blind = True

    def follow(self, node: Any) -> None:
        self._alive += 1
        weakref.finalize(node, self._released).atexit = False

    def turn(self) -> None:
        self.has_turned = True
        self.mark(Span.OUTSIDE)

    def make_way(self) -> None:
        self.close(UNDER_A_PROFILER)

    def close(self, why_not: str | None = None) -> None:
        # The profiler belongs to the thread's state, which a backward sets aside while it runs.
        if not self.is_open or threading.current_thread() is not self._thread or is_in_a_backward():
            return
        self.mark(Span.OUTSIDE)
        self.is_open = False
        self._stack.close()
        why_not = why_not or (_NO_BACKWARD if self._is_blind or not self.has_turned else None)
        size_of = self.device.event_bytes()
        if why_not or size_of is None:
            self._done(self, Measurement(None, why_not=why_not or "several cards were in use"))
        else:
            self._done(self, _peak_of(self._spans, readings_of(self._events, size_of)))

    def _backward_ended(self, has_succeeded: bool) -> None:
        if self.has_turned:
            self.close(None if has_succeeded else "the backward failed")

    def _released(self) -> None:
        self._alive -= 1
        # After a backward, closing may raise a miss, which a finalizer would lose.
        if not (self._alive or self.has_turned or is_compiling()):
            self.close()


def _peak_of(spans: Sequence[Span], readings: Sequence[Reading]) -> Measurement:
    most = inside_then = ours = zero = before = 0
    for span, (peak, level) in zip(spans, readings, strict=True):
        if span is Span.COMPILE:
            zero += level - before
        elif peak - zero > most:
            most, inside_then = peak - zero, ours + (peak - before) * (span is Span.INSIDE)
        ours += (level - before) * (span is Span.INSIDE)
        before = level
    return Measurement(most, min(max(inside_then, 0), most))


def exact_window(device: Device, done: Callable[[Window, Measurement], None]) -> Window | str:
    """Or why there can be none."""
    if is_profiled():
        return UNDER_A_PROFILER
    if device.event_bytes() is None:
        return f"allocations on {device.place} cannot be followed"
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
            window.mark(Span.COMPILE)
