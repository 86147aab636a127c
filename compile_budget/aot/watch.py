"""Notice at run time when a step is not the one that a `peak_memory` plan was made for."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.aot.dynamo import is_compiling
from compile_budget.aot.overwrites import backward_node
from compile_budget.aot.signature import batch_sizes, sizes_given
from compile_budget.aot.sizes import concrete


class DynamicSize(NamedTuple):
    position: int
    dimension: int
    planned: int


def dynamic_sizes(module: fx.GraphModule) -> list[DynamicSize]:
    return [
        DynamicSize(position, dimension, concrete(size))
        for position, sizes in batch_sizes(module).items()
        for dimension, size in enumerate(sizes)
        if isinstance(size, torch.SymInt)
    ]


@dataclass(eq=False)
class Watch:
    """What one graph expects of its step."""

    graph_id: str
    is_limited: bool
    step_id: str | None  # graphs of one planned step may be alive together
    part: object  # the static and dynamic forms of a graph share one
    most_live: int
    sizes: Sequence[DynamicSize]
    on_growth: Callable[[Watch, int, int], None]
    on_crowding: Callable[[Sequence[Watch]], None]
    told: set[str] = field(default_factory=set)

    def check(self, args: Sequence[Any], live: Sequence[Watch]) -> None:
        for position, dimension, planned in self.sizes:
            if (size := sizes_given(args[position])[dimension]) > planned:
                self.on_growth(self, planned, size)
        strangers = any(other.step_id is None or other.step_id != self.step_id for other in live)
        if strangers or sum(other.part == self.part for other in live) >= self.most_live:
            limited = [watch for watch in dict.fromkeys([self, *live]) if watch.is_limited]
            if limited:
                limited[0].on_crowding(limited)


class _Waiting(threading.local):
    """The autograd nodes of this thread's watched graphs whose backward has not yet run."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


_waiting = _Waiting()


def watched(compiled: Callable[..., Any], watch: Watch) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if is_compiling():
            return compiled(*args)
        waiting = _waiting.nodes
        # Inside a backward, this is a checkpoint's replay of a call that was already counted.
        if torch._C._current_graph_task_id() == -1:
            watch.check(args, list(waiting.values()))
        outputs = compiled(*args)
        if (node := backward_node(outputs, args)) is not None:
            waiting[node], reference = watch, weakref.ref(node)

            def stop_waiting(_: Any) -> None:
                waiting.pop(reference(), None)

            node.register_prehook(stop_waiting)
        return outputs

    return run
