"""Measure a step by reading the allocator at each mark. All measuring goes through here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate

import torch

from compile_budget.compat.autograd import is_in_a_backward, is_only_holder
from compile_budget.compat.hooks import BackwardEvent, on_backward, on_profiler_start
from compile_budget.device.meter import add_mark, changes_between_marks, is_profiled, memory_events
from compile_budget.device.protocol import Device
from compile_budget.state import state
from compile_budget.step.readings import Event, Reading

UNDER_A_PROFILER = "a profiler was running"
_UNKNOWN_DEVICE = "its allocator cannot be followed"
NO_BACKWARD = "no backward followed in the same thread"
_ANOTHER_THREAD = "a step in another thread was being measured"
_TOO_LONG = "it made too many calls"
# Forwards that never get a backward must not fill the memory with readings. A call takes only a few
# marks, so this allows thousands of calls in one micro-batch.
_MOST_MARKS = 1 << 16


class Recorder:
    """Follows every allocation on a device, with a profiler that gives way to any other.

    If it cannot follow them, `why_failed` says why. With `resets_statistics` it reads and resets a
    GPU's own counters instead. It does so too where the profiler cannot tell GPUs apart.
    """

    def __init__(
        self,
        device: Device,
        gradients: Callable[[], Iterable[torch.Tensor]],
        outputs: Iterable[torch.Tensor] = (),
        backward_ended: Callable[[bool], None] = lambda _: None,
        resets_statistics: bool = False,
    ) -> None:
        """Start to record. `gradients` returns the parameters' gradients that exist at the time.

        `outputs` are those of the step before, which this one may free. `backward_ended` is told
        whether each backward succeeded.
        """
        self._device, self._gradients, self._thread = device, gradients, threading.current_thread()
        self.why_failed: str | None = None
        self.readings: list[Reading] = []
        self._is_open, self._stack, self._profiler = True, ExitStack(), ExitStack()
        # Whether a CPU reports a free depends on when it was allocated. So these are held, and
        # freed between two marks of their own, and what is reported there is left out.
        self._old_gradients = _storages(gradients(), device)
        self._inherited = self._old_gradients | _storages(outputs, device)
        self._freed, self._gaps = 0, set[int]()
        self._size_of, self._events = device.event_bytes(), list[object]()
        self._first_level: int | None = None
        self._backward_ended = backward_ended
        self._stack.enter_context(on_backward(self._around_a_backward))
        if (resets_statistics or not self._size_of) and (found := device.statistics()):
            device.reset_statistics()
            self._first_level = found.level
        else:
            self._stack.enter_context(on_profiler_start(self.make_way))
            self.why_failed = self._start_the_profiler()

    def _around_a_backward(self, backward: BackwardEvent) -> None:
        if backward.has_ended:
            self._backward_ended(backward.error is None)

    def _start_the_profiler(self) -> str | None:
        """Start the profiler and return None, or return why it cannot start."""
        if self._size_of is None:
            return _UNKNOWN_DEVICE
        if is_profiled():
            return UNDER_A_PROFILER
        if (other := state.recorder) and not other._thread.is_alive():
            other.close()
        if not state.profiling.acquire(blocking=False):
            return _ANOTHER_THREAD
        self._profiler.callback(state.profiling.release)
        self._profiler.callback(setattr, state, "recorder", None)
        self._events = self._profiler.enter_context(memory_events())
        state.recorder = self
        return None

    def make_way(self) -> None:
        """Stop recording, because another profiler is about to start in this thread."""
        if threading.current_thread() is self._thread and not is_in_a_backward():
            self.why_failed = self.why_failed or UNDER_A_PROFILER
            self._profiler.close()

    def give_up(self, why: str) -> None:
        self.why_failed = self.why_failed or why

    def mark(self, event: Event, call: int = -1) -> int:
        """Take a reading for this event, and return its index."""
        if self._is_open and not self.why_failed:
            if self._first_level is None and not is_profiled():
                self.why_failed = NO_BACKWARD
            elif len(self.readings) > _MOST_MARKS:
                self.why_failed = _TOO_LONG
            else:
                self._read(event, call)
        if self.why_failed:
            self._inherited = self._old_gradients = {}
        return len(self.readings) - 1

    def _read(self, event: Event, call: int) -> None:
        is_inside = event in (Event.PAUSED, Event.RESUMED, Event.INTERRUPTED, Event.UPDATED)
        new_gradients = self.readings[-1].gradients if self.readings else 0
        if not (is_inside or event in (Event.FINISHED, Event.MOVED)):
            now = _storages(self._gradients(), self._device)
            new_gradients = sum(
                self._bytes(x) for key, x in now.items() if key not in self._old_gradients
            )
            del now
        peak = level = 0
        if self._first_level is None:
            add_mark()
        elif found := self._device.statistics():
            peak, level = (x - self._first_level + self._freed for x in found)
        self.readings.append(Reading(event, call, peak, level, new_gradients, self._freed))
        if gone := [key for key, storage in self._inherited.items() if is_only_holder(storage)]:
            for key in gone:
                self._old_gradients.pop(key, None)
                self._freed += self._bytes(self._inherited.pop(key))
            self._gaps.add(len(self.readings))
        if self._first_level is not None:
            self._device.reset_statistics()
        elif gone:
            add_mark()

    def _bytes(self, storage: torch.UntypedStorage) -> int:
        return self._device.rounded(storage.nbytes())

    @property
    def can_close(self) -> bool:
        """Return whether `close` may be called here.

        The profiler belongs to its thread's state, which a backward sets aside while it runs.
        """
        is_anothers = self._thread.is_alive() and threading.current_thread() is not self._thread
        return not (is_anothers or is_in_a_backward())

    def close(self) -> Sequence[Reading]:
        """Stop recording and return the readings, which are empty if the recording failed."""
        was_open, self._is_open = self._is_open, False
        self._inherited = self._old_gradients = {}
        self._profiler.close()
        self._stack.close()
        if self.why_failed:
            self.readings = []
        elif was_open and self._first_level is None and self._size_of:
            spans, level = iter(changes_between_marks(self._events, self._size_of)), 0
            for index, reading in enumerate(self.readings):
                if index in self._gaps:
                    next(spans)
                levels = [*accumulate(next(spans, ()), initial=level)]
                level = levels[-1]
                self.readings[index] = reading._replace(peak=max(levels), level=level)
        return self.readings


def _storages(tensors: Iterable[torch.Tensor], device: Device) -> dict[int, torch.UntypedStorage]:
    plain = (x for x in tensors if type(x) is torch.Tensor and x.layout is torch.strided)
    storages = (x.untyped_storage() for x in plain if x.device == device.place)
    return {storage._cdata: storage for storage in storages}
