"""Hold each running step against what its graphs were planned for, and against their limit."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compile_budget.capture.signature import sizes_given
from compile_budget.compat.autograd import backward_node, is_in_a_backward, wrap_backward
from compile_budget.compat.dynamo import is_compiling
from compile_budget.device import device_at
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import step_row
from compile_budget.diagnostics.reporting import complain, log_doubt
from compile_budget.ir.sizes import concrete
from compile_budget.log import Row
from compile_budget.partition.choice import Request
from compile_budget.runtime.window import (
    IN_A_BACKWARD,
    Measurement,
    Span,
    Window,
    exact_window,
    open_window,
)
from compile_budget.state import state

# A higher peak than the one that the user was told of is news again.
_NEWS = 1.1


class Call(NamedTuple):
    monitor: Monitor
    sizes: tuple[int, ...]  # the dynamic ones
    shapes: Sequence[tuple[int, ...]]


class Monitor:
    """What one graph expects of its step. The compiled code holds it, so it holds no model."""

    def __init__(self, request: Request, graph: Row, device: torch.device) -> None:
        self.name, self.options, self.quota = request.name, request.options, request.quota
        self.graph_id, self.device = graph["graph_id"], device_at(device)
        self.predicted = graph.get("predicted_peak_bytes")
        self.step_id = request.step_id  # graphs of one planned step may be alive together
        self.is_checked = bool(self.options.peak_memory or state.planned_steps)
        self.told = {"graphs"} if request.doubt else set()
        # The user knows of any peak up to this.
        self.told_peak = (
            (self.predicted or 0) * (not self.step_id) if request.step_fits else math.inf
        )
        self.measured: dict[tuple[int, ...], int] = {}  # the highest peak, by the dynamic sizes
        self.backwards, self._is_wrapped = 0, False
        self._batch = [*request.capture.sizes]
        self._dynamic = [
            (position, dimension, concrete(size))
            for position, sizes in request.capture.sizes.items()
            for dimension, size in enumerate(sizes)
            if isinstance(size, torch.SymInt)
        ]

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if is_compiling():
                return compiled(*args)
            window = self._before(args)
            try:
                outputs = compiled(*args)
            except BaseException:
                if window:
                    window.close("the forward failed")
                raise
            self._after(backward_node(outputs, args), window)
            return outputs

        return run

    def is_smaller_than_planned(self, sizes: Sequence[int]) -> bool:
        planned = [size for *_, size in self._dynamic]
        return planned != [*sizes] and all(map(operator.le, sizes, planned))

    def _before(self, args: Sequence[Any]) -> Window | None:
        sizes = tuple(sizes_given(args[position])[axis] for position, axis, _ in self._dynamic)
        call = Call(self, sizes, [sizes_given(args[position]) for position in self._batch])
        window = open_window()
        if is_in_a_backward():  # A checkpoint replays a call that was already counted.
            if not (window or sizes in self.measured):
                _log([call], Measurement(None, why_not=IN_A_BACKWARD))
        else:
            live = [*state.thread.waiting.values()]
            if self.is_checked:
                self._check(sizes, [each for each in live if each.is_checked])
            if window and (window.has_turned or not live):
                window.close()
            window = open_window() or self._opened(call, is_first=not live)
            if window:
                window.calls.append(call)
            state.thread.wants_a_whole_step |= bool(
                window and not window.is_exact and live and self._is_new(call)
            )
        if window:
            window.mark(Span.OUTSIDE)
        return window

    def _is_new(self, call: Call) -> bool:
        is_of_use = self.options.peak_memory or self.options.log_dir
        return bool(is_of_use) and call.sizes not in self.measured

    def _opened(self, call: Call, is_first: bool) -> Window | None:
        thread = state.thread
        thread.window = None
        if self._is_new(call) or (is_first and thread.wants_a_whole_step):
            found = exact_window(self.device, _judge)
            if isinstance(found, Window):
                thread.window, thread.wants_a_whole_step = found, not is_first
                return found
            _log([call], Measurement(None, why_not=found))
        if self.device.keeps_statistics and (self.options.peak_memory or self.options.log_dir):
            thread.window = Window(self.device, _judge)
        return thread.window

    def _after(self, node: Any, window: Window | None) -> None:
        if window:
            window.mark(Span.INSIDE)
        if node is None or not (window or self.is_checked):
            return
        waiting = state.thread.waiting
        waiting[node] = self
        node.register_prehook(functools.partial(_turn, waiting, weakref.ref(node), window))
        if window and window.is_exact:
            window.follow(node)
            node.budget_window = window
            if not self._is_wrapped:
                wrap_backward(node, _marked_backward)
                self._is_wrapped = True

    def _check(self, sizes: Sequence[int], live: Sequence[Monitor]) -> None:
        for size, (*_, planned) in zip(sizes, self._dynamic, strict=True):
            if size > planned and self.options.peak_memory:
                _departs("size", [self], messages.outgrown(planned, size, self.step_id is not None))
        strangers = any(other.step_id is None or other.step_id != self.step_id for other in live)
        # The static and dynamic forms of a graph share one quota.
        most_live = self.quota.most_live if self.quota else 1
        if strangers or sum(other.quota == self.quota for other in live) >= most_live:
            limited = [each for each in dict.fromkeys([self, *live]) if each.options.peak_memory]
            is_planned = any(each.step_id is not None for each in limited)
            if limited:
                _departs("graphs", limited, messages.OTHER_STEP if is_planned else messages.SEVERAL)


@torch.compiler.disable
def _turn(waiting: Any, reference: Any, window: Window | None, _: Any) -> None:
    if monitor := waiting.pop(reference(), None):
        monitor.backwards += 1
    if window and window.is_open:
        window.turn()


def _marked_backward(backward: Any, node: Any, inputs: list[Any]) -> Any:
    gradients = backward(node, inputs)
    if window := getattr(node, "budget_window", None):
        window.mark(Span.INSIDE)
    return gradients


def _judge(window: Window, found: Measurement) -> None:
    calls: Sequence[Call] = window.calls
    monitors = [*dict.fromkeys(call.monitor for call in calls)]
    limited = [each for each in monitors if each.options.peak_memory]
    first = min(limited, key=lambda each: each.options.peak_memory or 0, default=monitors[0])
    peak, limit = found.peak, first.options.peak_memory
    if peak is None:
        return _log(calls, found)
    is_over = peak > (limit or peak)
    if is_over and not first.device.is_host and any(each.backwards <= 1 for each in monitors):
        return _log(calls, found._replace(why_not=messages.FIRST_STEP))
    highest = first.measured.get(calls[0].sizes, 0)
    if window.is_exact or peak > highest:
        _log(calls, found, first)
    # An error is raised again at the next step, so that step must be measured too.
    if window.is_exact and not (is_over and first.options.on_miss == "error"):
        for call in calls:
            call.monitor.measured.setdefault(call.sizes, peak)
    elif calls[0].sizes in first.measured:
        first.measured[calls[0].sizes] = max(peak, highest)
    if limit and is_over and (peak > first.told_peak or first.options.on_miss == "error"):
        is_smaller = len(calls) == 1 and first.is_smaller_than_planned(calls[0].sizes)
        is_planned = first.step_id is not None
        message = messages.measured_over(peak, found.inside, limit, is_planned, is_smaller)
        _overrule([each for each in limited if peak > each.told_peak], message)
        for each in limited:
            each.told_peak = _NEWS * peak
        complain(first.options, first.name, message)


def _log(calls: Sequence[Call], found: Measurement, first: Monitor | None = None) -> None:
    first, note = first or calls[0].monitor, found.why_not
    if note in first.told:
        return
    first.told.update([note] if note else [])
    peak, inside, limit = found.peak, found.inside, first.options.peak_memory
    row = step_row(first.name, first.options, first.device.place, first.step_id) | {
        "graph_ids": [*dict.fromkeys(call.monitor.graph_id for call in calls)],
        "shapes": ", ".join("x".join(map(str, shape)) for shape in calls[0].shapes),
        "predicted_peak_bytes": first.predicted if len(calls) == 1 else None,
        "peak_bytes": peak,
        "inside_bytes": inside,
        "outside_bytes": None if peak is None or inside is None else peak - inside,
        "fits": None if note or peak is None or limit is None else peak <= limit,
        "note": f"Not measured: {note}." if peak is None else note,
    }
    state.measured_rows.add(first.options.log_dir, row, is_urgent=row["fits"] is False)


def _overrule(monitors: Sequence[Monitor], message: str) -> None:
    """The log then no longer says that these graphs fit."""
    for first in monitors[:1]:
        graph_ids = [each.graph_id for each in monitors]
        log_doubt(first.name, first.options, first.device.place, graph_ids, message)


def _departs(topic: str, monitors: Sequence[Monitor], message: str) -> None:
    first, fresh = monitors[0], [each for each in monitors if topic not in each.told]
    for each in fresh:
        each.told.add(topic)
    _overrule(fresh, message)
    state.thread.wants_a_whole_step |= bool(fresh)
    if len(fresh) == len(monitors) or first.options.on_miss == "error":
        complain(first.options, first.name, message)
