"""Provide the callable that Dynamo gets for a graph, which hands each call to the controller."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from compile_budget.capture.frame import Capture
from compile_budget.capture.outputs import outputs_of
from compile_budget.capture.trace import Trace
from compile_budget.compat.autograd import are_saved_tensors_hooked, is_in_a_backward
from compile_budget.compat.dynamo import is_compiling
from compile_budget.compat.tracing import Tracing
from compile_budget.config.options import LARGEST_LIMIT, Options
from compile_budget.device.calibration import calibrate, is_calibrated
from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.ir.formulas import Size
from compile_budget.ir.hazards import Hazard
from compile_budget.ir.sizes import device_of
from compile_budget.pipeline.partitioner import Choose
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.quotas import StepLimit
from compile_budget.step import profile
from compile_budget.step.compiling import EXACT, compile_a_row, compile_for_its_limit
from compile_budget.step.controller import controller_of
from compile_budget.step.eager_row import (
    eager_runner,
    has_foreign_ops,
    has_unbacked_sizes,
    may_compile_later,
)
from compile_budget.step.limits import limit_of
from compile_budget.step.plan_table import PlanTable, Runner
from compile_budget.step.row_chooser import UnsuitablePlan
from compile_budget.step.running import Invocation
from compile_budget.step.starting import Start

logger = logging.getLogger(__name__)
_IN_A_BACKWARD = "the graph was called inside a backward, as under a reentrant checkpoint"


def table_of(
    module: fx.GraphModule, inputs: Sequence[Any], capture: Capture, options: Options
) -> PlanTable:
    """Return a plan table without rows for a traced graph. Call it inside a Dynamo backend."""
    trace = Trace(module, replace(capture, owners=[module]), Tracing.now(inputs))
    name, kind = options.name or capture.step_name, capture.signature.structure
    label = "a graph" if capture.is_part else "its graph"
    table = PlanTable(name, label, kind, options, device_of(inputs), trace)
    table.trains, table.gradient_bytes = _trains(module), capture.parameter_bytes
    return table


def _trains(module: fx.GraphModule) -> bool:
    results = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
    return any(getattr(x, "grad_fn", None) is not None for x in results)


class Tables:
    """The plan tables of one graph. It adds one for sizes that its compiled plans do not suit."""

    def __init__(self, first: PlanTable) -> None:
        self.first, self._all = first, [first]

    def call(self, args: Sequence[Any], run: Callable[[PlanTable, Size], Any]) -> Any:
        """Return `run(table, size)` for the first table whose plans suit the sizes of `args`."""
        assert self.first.trace is not None
        size = self.first.trace.size_of(args)
        while True:
            table = next((x for x in self._all if x.trace and x.trace.suits(size)), None)
            if table is None:
                table = self.first.for_another_trace(self.first.trace.retraced(size))
                table.retraces = len(self._all)
                self._all.append(table)
            try:
                return run(table, size)
            except UnsuitablePlan:
                logger.debug("%s's plans do not suit %s. It gets new ones.", table.label, size)


class CompiledGraph:
    """The callable for a graph that the user compiled. It is never split into blocks."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        capture: Capture,
        options: Options,
        step: StepLimit | None,
    ) -> None:
        self.table = table_of(module, inputs, capture, options)
        self.table.step, self._tables = step, Tables(self.table)
        self._owner = weakref.ref(capture.owners[0] if capture.owners else module)
        self._step_id = step.step_id if step else None
        self._pinned: Runner | None = None
        # The graph's limit is its own, and not a part of one on the whole step.
        self._has_own_limit = not (step or options.device_memory or profile.current.get())
        if not is_calibrated(device := self.table.device):
            with controller_of(device).compiling():
                calibrate(device, _room_under(options, device))

    def run_as_in_eager(self, inputs: Sequence[Any], hidden: int) -> None:
        """Keep eager's autograd behaviour, for a script that did not ask for a compile.

        The table gets an eager row where that is safe. The script never sees the last `hidden`
        outputs.
        """
        table, options = self.table, self.table.options
        assert table.trace is not None
        module, found = table.trace.module, outputs_of(table.trace.module)
        seen = len(module.graph.output_node().args[0]) - hidden  # type: ignore[arg-type]
        table.outputs = found._replace(intermediates=[x for x in found.intermediates if x < seen])
        has_patterns = options.save or options.recompute
        if has_patterns or has_unbacked_sizes(module) or not _has_tensors(inputs):
            return
        with controller_of(table.device).compiling():
            runner = eager_runner(table, inputs, allowance=0)
        estimate: Any = runner and runner.estimate
        if not runner or Hazard.COLLECTIVE in estimate.hazards:
            return
        table.replay = runner.replay = None if has_foreign_ops(table, estimate) else runner.replay
        is_plain = options.device_memory and not (profile.current.get() or _is_saving_hooked())
        if is_plain and may_compile_later(table, estimate):
            table.prefers_eager = bool(table.outputs.intermediates)
            table.add(runner)

    def compile_the_first(self, inputs: Sequence[Any], capture: Capture, choose: Choose) -> None:
        """Compile the first plan, as the graph's kind of limit asks. Call it inside the backend."""
        table, whole_step = self.table, profile.current.get()
        assert table.trace is not None
        controller, size = controller_of(table.device), table.trace.size_of(table.trace.inputs)
        if whole_step:
            self._step_id, whole_step.owners[table] = whole_step.step_id, capture.owners
            if any(size.node.hint < most for size, most in capture.declared_sizes):
                logger.warning("%s: %s", table.name, messages.BELOW_DECLARED)
        is_covered = table.step is None or table.step.covers(capture.signature)
        if _is_saving_hooked() and not self._has_own_limit:
            self._pin(size, inputs)
        elif whole_step:
            with controller.compiling():
                compile_a_row(
                    table, size, LARGEST_LIMIT, None, None, EXACT, whole_step.solvers, inputs
                )
        elif table.options.device_memory or not (
            is_covered and (table.trains or self._has_own_limit)
        ):
            controller.prepare(
                Invocation(table, size, inputs, table.kind), self._start_with(inputs)
            )
        else:
            with controller.compiling():
                compile_for_its_limit(table, inputs, capture, choose)

    def __call__(self, *args: Any) -> Any:
        table = self.table
        assert table.trace is not None
        if is_compiling():
            return (table.runners[0].function if table.runners else table.trace.module)(*args)  # type: ignore[misc]
        if not _is_saving_hooked():
            return self._tables.call(args, functools.partial(self._call, args))
        if is_in_a_backward() and self._has_own_limit:
            controller_of(table.device).step_log.not_followed(table, _IN_A_BACKWARD)
        runner = self._pinned or self._pin(table.trace.size_of(args))
        suits = table.trace.suits(table.trace.size_of(args))
        return (runner.function if suits else table.trace.in_eager)(*args)  # type: ignore[misc]

    def _call(self, args: Sequence[Any], table: PlanTable, size: Size) -> Any:
        invocation = Invocation(table, size, args, table.kind)
        return controller_of(table.device).call(invocation, self._start_with(args))

    def _start_with(self, args: Sequence[Any]) -> Callable[[], Start]:
        def start() -> Start:
            table, owner = self.table, self._owner()
            assert table.trace is not None
            capture = table.trace.capture
            inputs = [args[position] for position in (*capture.sizes, *capture.parameters)]
            known = table if owner is None else owner
            return Start(
                known, table.kind, table.name, table.options, self._step_id, inputs, table.trains
            )

        return start

    def _pin(self, size: Size, inputs: Sequence[Any] | None = None) -> Runner:
        """Fix and return the one runner for calls that bypass the controller.

        A checkpoint that runs uncompiled calls a graph twice, and must get the same code.
        """
        table, controller = self.table, controller_of(self.table.device)
        if not self._has_own_limit:
            if table.trains and table.options.device_memory:
                controller.step_log.warn_once(f"{table.name}: {messages.SAVED_BY_ANOTHER}")
            plain = Footprint(*[LARGEST_LIMIT] * 4)
            with controller.compiling():
                pick = (lambda _: plain) if table.trains else None
                compile_a_row(table, size, LARGEST_LIMIT, pick, None, "plain", inputs=inputs)
        self._pinned = table.runners[0 if self._has_own_limit else -1]
        return self._pinned


def _room_under(options: Options, device: Device) -> int:
    if (whole_step := profile.current.get()) and whole_step.peak_memory:
        return whole_step.peak_memory
    if options.device_memory:
        return limit_of(device).room_under(options)
    return options.peak_memory or LARGEST_LIMIT


def _has_tensors(inputs: Sequence[Any]) -> bool:
    return any(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs)


def _is_saving_hooked() -> bool:
    """Return whether other code controls what a call saves: hooks, or a reentrant checkpoint."""
    return is_in_a_backward() or are_saved_tensors_hooked()
