"""Follow one real step: which graphs run, in what order, and what else takes memory."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from compile_budget.compat.autograd import (
    is_in_a_backward,
    told_of_optimizers,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.device import device_at
from compile_budget.device.census import census, parameters_among
from compile_budget.device.meter import Meter
from compile_budget.errors import UsageError
from compile_budget.planning.intervals import Event, Mark
from compile_budget.runtime.profiled_graph import ProfiledGraph, merge_dynamic_forms
from compile_budget.runtime.sightings import followed_call

_current: ContextVar[Profile | None] = ContextVar("compile_budget_profile", default=None)


def current_profile() -> Profile | None:
    return _current.get()


class Profile:
    def __init__(self, solvers: Sequence[str] = (), has_outlooks: bool = False) -> None:
        """Without `solvers`, each graph offers the plans of the one that it was compiled with."""
        self.solvers, self.has_outlooks = solvers, has_outlooks
        self.graphs: list[ProfiledGraph] = []
        self.marks: list[Mark] = []
        self.readings: dict[torch.device, list[tuple[int, int]]] = {}
        gc.collect()  # Garbage has no gradients that this step would make again.
        self._meter, self._leftovers = Meter(), Leftovers()
        self._is_running = False

    def run(self, step: Callable[[], Any]) -> Any:
        if current_profile() is not None:
            raise UsageError("plan_step is already running. Call it once, around the whole step.")
        torch._dynamo.reset()
        gc.collect()  # Garbage that is freed during the step would hide what the step allocates.
        token = _current.set(self)
        try:
            with told_of_optimizers(self._around_an_optimizer), self._meter.running():
                self._is_running = True
                result = step()
                self.mark(Event.END)
        finally:
            self._is_running = False
            _current.reset(token)
            torch._dynamo.reset()
        for device, readings in self._meter.readings.items():
            pairs = zip(readings, self._leftovers.corrections(device, len(readings)), strict=True)
            self.readings[device] = [(a + x, b + y) for (a, b), (x, y) in pairs]
        self.graphs, self.marks = merge_dynamic_forms(self.graphs, self.marks)
        return result

    def mark(self, event: Event, graph: int = -1, call: int = -1) -> int:
        """Its index."""
        if self._is_running and self._meter.sees_this_thread():
            self.marks.append(Mark(event, graph, call))
            self._meter.mark()
            self._leftovers.mark()
        return len(self.marks) - 1

    def _around_an_optimizer(self, has_ended: bool, _: object) -> None:
        end = Event.UPDATED if is_in_a_backward() else Event.OPTIMIZED
        self.mark(end if has_ended else Event.OPTIMIZER)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self.mark(Event.COMPILE)
        try:
            yield
        finally:
            self.mark(Event.COMPILED)

    def observed(self, compiled: Callable[..., Any], graph: ProfiledGraph) -> Callable[..., Any]:
        index = len(self.graphs)
        self.graphs.append(graph)

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if is_compiling():
                return compiled(*args)
            mark = functools.partial(self.mark, graph=index, call=len(self.marks))
            graph.count_call(args)
            return followed_call(compiled, args, graph, mark)

        return run


@dataclass
class _Leftover:
    parameter: nn.Parameter
    gradient: weakref.ref[torch.Tensor]
    version: int
    device: torch.device
    bytes: int
    marks: int = 0  # how many it was still in place at

    @property
    def is_in_place(self) -> bool:
        return self.parameter.grad is not None and self.parameter.grad is self.gradient()

    @property
    def is_touched(self) -> bool:
        gradient = self.parameter.grad
        return gradient is None or not self.is_in_place or gradient._version != self.version


class Leftovers:
    """Gradients that earlier steps left, which this step would otherwise have had to allocate."""

    def __init__(self) -> None:
        # Those outside every compiled graph count too.
        parameters = parameters_among(census())
        pairs = [(p, p.grad) for p in parameters if p.is_leaf and p.grad is not None]
        local = [(p, grad, getattr(grad, "_local_tensor", grad)) for p, grad in pairs]
        self._all = [
            _Leftover(p, weakref.ref(grad), grad._version, shard.device, shard.nbytes)
            for p, grad, shard in local
            if shard.layout is torch.strided
        ]
        # The profiler may or may not report freeing them, so on a CPU they are not freed yet.
        self._held = [grad for _, grad in pairs if grad.is_cpu]

    def mark(self) -> None:
        for leftover in self._all:
            leftover.marks += leftover.is_in_place

    def corrections(self, device: torch.device, marks: int) -> list[tuple[int, int]]:
        """What to add to the peak and the level at each mark. Other models add nothing."""
        ours = [each for each in self._all if each.device == device and each.is_touched]
        is_host = device_at(device).is_host
        levels = [
            sum(each.bytes for each in ours if not is_host or each.marks > mark)
            for mark in range(-1, marks)
        ]
        return list(pairwise(levels))
