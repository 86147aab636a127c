"""Notice at run time when a step is not the one that a `peak_memory` plan was made for."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compile_budget.capture.signature import sizes_given
from compile_budget.compat.autograd import backward_node
from compile_budget.compat.dynamo import is_compiling
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import step_row
from compile_budget.diagnostics.reporting import complain
from compile_budget.ir.sizes import concrete
from compile_budget.log import append, new_id
from compile_budget.partition.choice import Request
from compile_budget.state import state


class Monitor:
    """What one graph expects of its step. The compiled code holds it, so it holds no model."""

    def __init__(self, request: Request, graph_id: str, device: torch.device) -> None:
        self.name, self.options, self.quota = request.name, request.options, request.quota
        self.graph_id, self.device = graph_id, device
        self.step_id = request.step_id  # graphs of one planned step may be alive together
        self.told = {"graphs"} if request.doubt else set()
        self._planned_sizes = [
            (position, dimension, concrete(size))
            for position, sizes in request.capture.sizes.items()
            for dimension, size in enumerate(sizes)
            if isinstance(size, torch.SymInt) and self.options.peak_memory
        ]

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if is_compiling():
                return compiled(*args)
            waiting = state.thread.waiting
            # Inside a backward, this is a checkpoint's replay of a call that was already counted.
            if torch._C._current_graph_task_id() == -1:
                self._check(args, list(waiting.values()))
            outputs = compiled(*args)
            if (node := backward_node(outputs, args)) is not None:
                waiting[node], reference = self, weakref.ref(node)

                def stop_waiting(_: Any) -> None:
                    waiting.pop(reference(), None)

                node.register_prehook(stop_waiting)
            return outputs

        return run

    def _check(self, args: Sequence[Any], live: Sequence[Monitor]) -> None:
        for position, dimension, planned in self._planned_sizes:
            if (size := sizes_given(args[position])[dimension]) > planned:
                _departs("size", [self], messages.outgrown(planned, size, self.step_id is not None))
        strangers = any(other.step_id is None or other.step_id != self.step_id for other in live)
        # The static and dynamic forms of a graph share one quota.
        most_live = self.quota.most_live if self.quota else 1
        if strangers or sum(other.quota == self.quota for other in live) >= most_live:
            limited = [each for each in dict.fromkeys([self, *live]) if each.options.peak_memory]
            is_planned = any(each.step_id is not None for each in limited)
            if limited:
                _departs("graphs", limited, messages.OTHER_STEP if is_planned else messages.SEVERAL)


def _departs(topic: str, monitors: Sequence[Monitor], message: str) -> None:
    first, fresh = monitors[0], [each for each in monitors if topic not in each.told]
    for each in fresh:
        each.told.add(topic)
    if fresh:
        row = step_row(first.name, first.options, first.device, new_id())
        row |= {"fits": False, "graph_ids": [each.graph_id for each in fresh], "note": message}
        append(first.options.log_dir, {"steps": [row]})
    if len(fresh) == len(monitors) or first.options.on_miss == "error":
        complain(first.options, first.name, message)
