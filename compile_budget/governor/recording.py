"""Follow every allocation of one lap, or of one optimizer's step."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.compat.autograd import is_in_a_backward, told_of
from compile_budget.device.meter import (
    Reading,
    add_mark,
    changes_between_marks,
    is_profiled,
    memory_events,
)
from compile_budget.device.protocol import Device
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.optimizers import local
from compile_budget.planning.intervals import Event, Mark
from compile_budget.runtime.window import SEVERAL_CARDS, UNDER_A_PROFILER, open_window
from compile_budget.state import state

_ELSEWHERE = "a part of the step ran in another thread"


class Recording:
    """If it cannot follow the allocator, it still has the marks, and `why_blind` says why."""

    def __init__(
        self, device: Device, holdings: Holdings, backward_ended: Callable[[bool], None]
    ) -> None:
        self._device, self._holdings = device, holdings
        self.marks: list[Mark] = []
        self.first_level, self.first_gradients = holdings.level(), holdings.gradients()
        self.gradients: list[int] = []  # their bytes at each mark
        self.why_blind: str | None = None
        self.is_open, self._thread = True, threading.current_thread()
        self._size_of, self._profiler, self._hooks = device.event_bytes(), ExitStack(), ExitStack()
        self._events: list[object] = []
        # Whether a CPU reports a free depends on when it was allocated. So gradients from before
        # are freed between two marks of their own, and what is reported there is replaced.
        trained = holdings.trained if device.is_host else []
        self._inherited = [(x, x.grad) for x in trained if x.grad is not None]
        self._freed: dict[int, int] = {}  # by the index of the next mark

        self._hooks.enter_context(told_of(backward_ended, self.make_way))
        if window := open_window():  # of a step under another limit, which never ended
            window.make_way()
        if self._size_of is None:
            self.why_blind = SEVERAL_CARDS
        elif is_profiled() or not state.profiling.acquire(blocking=False):
            self.why_blind = UNDER_A_PROFILER
        else:
            self._profiler.callback(state.profiling.release)
            self._events = self._profiler.enter_context(memory_events())
            state.thread.recording = self

    def mark(self, event: Event, graph: int = -1, call: int = -1) -> int:
        """Its index."""
        if self.is_open and not self.why_blind and not is_profiled():
            if event is Event.RELEASED:  # The collector may run in any thread.
                return len(self.marks) - 1
            self.why_blind = _ELSEWHERE
        if self.is_open:
            self._free_inherited()
            self.marks.append(Mark(event, graph, call))
            is_inside = event in (Event.PAUSED, Event.RESUMED, Event.OPTIMIZER, Event.UPDATED)
            known = self.gradients[-1:] if is_inside else []
            self.gradients += known or [self._holdings.gradients()]
            if not self.why_blind:
                add_mark()
        return len(self.marks) - 1

    def make_way(self) -> None:
        if threading.current_thread() is self._thread and not is_in_a_backward():
            self.why_blind = self.why_blind or UNDER_A_PROFILER
            self._stop_profiler()

    @property
    def can_close(self) -> bool:
        """The profiler belongs to the thread's state, which a backward sets aside while it runs."""
        is_anothers = self._thread.is_alive() and threading.current_thread() is not self._thread
        return not (is_anothers or is_in_a_backward())

    def close(self) -> Sequence[Reading]:
        """For each mark, the bytes above the level at the start. Zeros if it was blind."""
        self.mark(Event.END)
        self.is_open, self._inherited = False, []
        self._stop_profiler()
        self._hooks.close()
        if self.why_blind or self._size_of is None:
            return [Reading(0, 0)] * len(self.marks)
        spans, readings = iter(changes_between_marks(self._events, self._size_of)), [Reading(0, 0)]
        for index in range(len(self.marks)):
            changes = next(spans)
            if index in self._freed:
                next(spans)
                changes += [-self._freed[index], *next(spans)]
            levels = [*accumulate(changes, initial=readings[-1].level)]
            readings.append(Reading(max(levels), levels[-1]))
        return readings[1:]

    def _stop_profiler(self) -> None:
        if state.thread.recording is self:
            state.thread.recording = None
        self._profiler.close()

    def _free_inherited(self) -> None:
        gone = [local(old) for parameter, old in self._inherited if parameter.grad is not old]
        if not gone:
            return
        self._inherited = [pair for pair in self._inherited if pair[0].grad is pair[1]]
        if not self.why_blind:
            sizes = {
                StorageWeakRef(x.untyped_storage()): x.untyped_storage().nbytes()
                for x in gone
                if x.layout is torch.strided
            }
            add_mark()
            gone.clear()
            add_mark()
            self._freed[len(self.marks)] = sum(size for x, size in sizes.items() if x.expired())
