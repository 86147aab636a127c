"""Hold each running step against what its graphs were planned for, and against their limit."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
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
    ExactWindow,
    Measurement,
    Span,
    Window,
    exact_window,
    open_window,
)
from compile_budget.state import state

# A higher peak than the one that the user was told of is news again.
_NEWS = 1.1
# A shape that was first seen in the middle of a step may come again within this many.
_STEPS_TO_WAIT = 8
_MOST_TRIES = 3
_MIDWAY = "the new shape came in the middle of a step, so the next steps are measured"


class Call(NamedTuple):
    monitor: Monitor
    sizes: tuple[int, ...]  # the dynamic ones
    shapes: Sequence[tuple[int, ...]]
    accumulates: bool  # into gradients that the limit counts

    @property
    def kind(self) -> Hashable:
        return self.sizes, self.accumulates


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
        self.measured: dict[Hashable, int] = {}  # the highest peak, by the kind of call
        self.tries: Counter[Hashable] = Counter()  # that gave no figure for a whole step
        self._trained: list[int] | None = None  # positions among the arguments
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
            state.thread.outputs = [weakref.ref(x) for x in outputs if type(x) is torch.Tensor]
            return outputs

        return run

    def is_smaller_than_planned(self, sizes: Sequence[int]) -> bool:
        planned = [size for *_, size in self._dynamic]
        return planned != [*sizes] and all(map(operator.le, sizes, planned))

    @property
    def _is_of_use(self) -> bool:
        return bool(self.options.peak_memory or self.options.log_dir)

    def _call_of(self, args: Sequence[Any]) -> Call:
        if self._trained is None:
            parameters = (i for i, x in enumerate(args) if isinstance(x, torch.nn.Parameter))
            self._trained = [i for i in parameters if args[i].requires_grad]
        is_planned = self.step_id is not None
        return Call(
            self,
            tuple(sizes_given(args[position])[axis] for position, axis, _ in self._dynamic),
            [sizes_given(args[position]) for position in self._batch],
            is_planned and any(args[i].grad is not None for i in self._trained[:1]),
        )

    def _before(self, args: Sequence[Any]) -> Window | None:
        call, window, thread = self._call_of(args), open_window(), state.thread
        is_new = self._is_of_use and call.kind not in self.measured
        if is_in_a_backward():  # A checkpoint replays a call that was already counted.
            if is_new and not window:
                _log([call], Measurement(None, why_not=IN_A_BACKWARD))
        else:
            live = [*thread.waiting.values()]
            if self.is_checked:
                self._check(call.sizes, [each for each in live if each.is_checked])
            is_first = not (live and thread.is_in_a_forward)
            if window and (window.has_turned or not live):
                window.close()
            if window := open_window() or self._opened(call, is_new, is_first):
                window.calls.append(call)
            if is_new and not is_first and not (window and window.is_exact and window.is_whole):
                thread.steps_to_measure = _STEPS_TO_WAIT
                _log([call], Measurement(None, why_not=_MIDWAY))
            if isinstance(window, ExactWindow):
                for position in self._trained or ():
                    window.inherited.add_gradient(args[position], self.step_id is not None)
        if window:
            window.mark(Span.OUTSIDE)
        return window

    def _opened(self, call: Call, is_new: bool, is_first: bool) -> Window | None:
        thread, window = state.thread, None
        if is_new or (is_first and thread.steps_to_measure):
            thread.steps_to_measure = max(thread.steps_to_measure - is_first, 0)
            if isinstance(found := exact_window(self.device, _judge), str):
                _log([call], Measurement(None, why_not=found))
            else:
                window, found.is_whole = found, is_first
                for output in thread.outputs if is_first else ():
                    found.inherited.add_output(output())
        is_free = self.device.keeps_statistics and self._is_of_use
        thread.window = window or (Window(self.device, _judge) if is_free else None)
        return thread.window

    def _after(self, node: Any, window: Window | None) -> None:
        if window:
            window.mark(Span.INSIDE)
        if node is None or not (window or self.is_checked or self._is_of_use):
            return
        thread = state.thread
        thread.waiting[node], thread.is_in_a_forward = self, True
        node.register_prehook(functools.partial(_turn, vars(thread), weakref.ref(node), window))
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
def _turn(thread: dict[str, Any], reference: Any, window: Window | None, _: Any) -> None:
    """`thread` is the state of the forward's thread. A card's backward runs in another."""
    thread["is_in_a_forward"] = False
    if monitor := thread["waiting"].pop(reference(), None):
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
    is_over = peak is not None and peak > (limit or peak)
    is_first_step = first.device.label not in state.warm_devices
    if peak is None or not (is_over or window.is_whole):
        for call in calls:
            call.monitor.tries[call.kind] += 1
            if call.monitor.tries[call.kind] == _MOST_TRIES:
                call.monitor.measured.setdefault(call.kind, 0)
        return _log(calls, found) if peak is None else None
    state.warm_devices.add(first.device.label)
    if is_over and not first.device.is_host and (is_first_step or _may_be_tuning(calls, found)):
        return _log(calls, found._replace(why_not=messages.FIRST_STEP))
    if peak > first.measured.get(calls[0].kind, 0) or any(map(_is_unmeasured, calls)):
        _log(calls, found, first)
    for call in calls:
        if is_over and first.options.on_miss == "error":  # The next such step must raise too.
            call.monitor.measured.pop(call.kind, None)
        elif window.is_exact or not _is_unmeasured(call):
            call.monitor.measured[call.kind] = max(peak, call.monitor.measured.get(call.kind, 0))
    if limit and is_over and (peak > first.told_peak or first.options.on_miss == "error"):
        is_smaller = len(calls) == 1 and first.is_smaller_than_planned(calls[0].sizes)
        is_planned = first.step_id is not None
        message = messages.measured_over(peak, found.inside, limit, is_planned, is_smaller)
        _overrule([each for each in limited if peak > each.told_peak], message)
        for each in limited:
            each.told_peak = _NEWS * peak
        complain(first.options, first.name, message)


def _is_unmeasured(call: Call) -> bool:
    return call.kind not in call.monitor.measured


def _may_be_tuning(calls: Sequence[Call], found: Measurement) -> bool:
    """Whether a new graph's trials of its kernels can explain a step over the limit."""
    monitors = [call.monitor for call in calls]
    if not any(each.backwards <= 1 and each.options.compiler == "inductor" for each in monitors):
        return False
    outside = 0 if found.inside is None else (found.peak or 0) - found.inside
    return all(outside <= (each.options.peak_memory or outside) for each in monitors)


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
    state.thread.steps_to_measure += bool(fresh)
    if len(fresh) == len(monitors) or first.options.on_miss == "error":
        complain(first.options, first.name, message)
