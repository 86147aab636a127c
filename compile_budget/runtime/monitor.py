"""Watch each call of a graph: is it what was planned, and is its step to be measured?"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from compile_budget.capture.signature import sizes_given
from compile_budget.compat.autograd import backward_node, is_in_a_backward, wrap_backward
from compile_budget.compat.dynamo import is_compiling
from compile_budget.device import device_at
from compile_budget.diagnostics import messages
from compile_budget.log import Row
from compile_budget.partition.choice import Request
from compile_budget.runtime.judging import Call, departs, judge, log_step
from compile_budget.runtime.stages import chain_of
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

# A shape that was first seen in the middle of a step may come again within this many.
_STEPS_TO_WAIT = 8
_MIDWAY = "the new shape came in the middle of a step, so the next steps are measured"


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
        self.starts_late = request.capture.starts_late
        self._batch = [*request.capture.sizes]
        self._dynamic = request.capture.dynamic_sizes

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

    def is_larger_than_planned(self, sizes: Sequence[int]) -> bool:
        return any(size > planned for size, (*_, planned) in zip(sizes, self._dynamic, strict=True))

    @property
    def _is_of_use(self) -> bool:
        return bool(self.options.peak_memory or self.options.log_dir)

    def _call_of(self, args: Sequence[Any]) -> Call:
        if self._trained is None:
            parameters = (i for i, x in enumerate(args) if isinstance(x, torch.nn.Parameter))
            self._trained = [i for i in parameters if args[i].requires_grad]
        return Call(
            self,
            tuple(sizes_given(args[position])[axis] for position, axis, _ in self._dynamic),
            [sizes_given(args[position]) for position in self._batch],
            any(args[i].grad is not None for i in self._trained[:1]),
            any(args[i]._post_accumulate_grad_hooks for i in self._trained[:1]),
        )

    def _before(self, args: Sequence[Any]) -> Window | None:
        call, window, thread = self._call_of(args), open_window(), state.thread
        is_new = self._is_of_use and call.kind not in self.measured
        if is_in_a_backward():  # A checkpoint replays a call that was already counted.
            if is_new and not window:
                log_step([call], Measurement(None, why_not=IN_A_BACKWARD))
        else:
            live = Counter(thread.waiting.values())
            if self.is_checked:
                self._check(call.sizes, {each: n for each, n in live.items() if each.is_checked})
            is_first = not (live and thread.is_in_a_forward)
            if window and (window.has_turned or not live):
                window.close()
            if window := open_window() or self._opened(call, is_new, is_first):
                window.calls.append(call)
            if is_new and not is_first and not (window and window.is_exact and window.is_whole):
                thread.steps_to_measure = _STEPS_TO_WAIT
                log_step([call], Measurement(None, why_not=_MIDWAY))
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
            if isinstance(found := exact_window(self.device, judge), str):
                log_step([call], Measurement(None, why_not=found))
            else:
                window, found.is_whole = found, is_first
                for output in thread.outputs if is_first else ():
                    found.inherited.add_output(output())
        is_free = self.device.keeps_statistics and self._is_of_use
        thread.window = window or (Window(self.device, judge) if is_free else None)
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
            if chain := chain_of(node):
                chain.watchers.append(lambda *_: window.mark(Span.INSIDE))
            if not self._is_wrapped:
                wrap_backward(node, _marked_backward)
                self._is_wrapped = True

    def _check(self, sizes: Sequence[int], live: Mapping[Monitor, int]) -> None:
        for size, (*_, planned) in zip(sizes, self._dynamic, strict=True):
            if size > planned and self.options.peak_memory:
                departs("size", [self], messages.outgrown(planned, size, self.step_id is not None))
        strangers = any(other.step_id is None or other.step_id != self.step_id for other in live)
        # The static and dynamic forms of a graph share one quota.
        most_live = self.quota.most_live if self.quota else 1
        calls = sum(n for other, n in live.items() if other is self or other.quota == self.quota)
        if strangers or calls >= most_live:
            limited = [each for each in dict.fromkeys([self, *live]) if each.options.peak_memory]
            is_planned = any(each.step_id is not None for each in limited)
            if limited:
                departs("graphs", limited, messages.OTHER_STEP if is_planned else messages.SEVERAL)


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
