"""Decide the row of each call, compile the plans that this needs, and report what cannot fit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from compile_budget.config.options import AUTO
from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.errors import BudgetError, UsageError
from compile_budget.step import profile
from compile_budget.step.compiling import Pick, compile_a_row
from compile_budget.step.limits import limit_of
from compile_budget.step.micro_batch import GraphCall, MicroBatch
from compile_budget.step.observer import MIDWAY, is_new_midway
from compile_budget.step.plan_table import TableRow
from compile_budget.step.problem import Problem, Solution
from compile_budget.step.running import CallExecutor, Invocation
from compile_budget.step.selecting import (
    Selector,
    fixed_runner,
    may_compile_for_speed,
)
from compile_budget.step.shortfall import EAGER_ERROR_RATIO, Shortfall, shortfall_of
from compile_budget.step.starting import adopt_limit
from compile_budget.step.step_log import StepLog


class UnsuitablePlan(Exception):
    """The table's plans do not suit the call's sizes, so the caller must retry with a new trace."""


class RowChooser:
    """Holds the solution for the current micro-batch, and solves again when it is outdated."""

    def __init__(
        self,
        device: Device,
        step_log: StepLog,
        compiling: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """`compiling` takes a description, and returns the context in which a compile runs."""
        self._device, self._step_log, self._compiling = device, step_log, compiling
        self.solution: Solution | None = None  # Setting it to None has the next call solve anew.

    def compile_the_first(self, batch: MicroBatch, invocation: Invocation) -> None:
        """Compile a graph's first plan, unless the optimizer is sure not to fit."""
        if self.optimizer_shortfall(batch) and batch.options.on_miss == "error":
            return  # The call raises it, where Dynamo does not wrap the error.
        call = GraphCall(batch.next_site(invocation.place), invocation.table, invocation.size)
        compile_ = functools.partial(self._compile, batch, inputs=invocation.args)
        Selector(self._problem(batch, call, ()), call, compile_).compile_the_first()

    def row_for(
        self, batch: MicroBatch, runs: CallExecutor, call: GraphCall, alike: Sequence[str]
    ) -> TableRow:
        """Return the call's row, and make the earlier calls free what the solution counts on."""
        is_unrecorded = not (batch.options.device_memory or runs.measurement)
        if is_unrecorded and is_new_midway(batch, call):
            self._step_log.not_measured(batch, [call], MIDWAY)
        adopt_limit(batch, call)
        if not batch.has_a_limit or (profile.current.get() and not call.table.is_block):
            return TableRow(call.table.runners[0])
        if (runner := fixed_runner(batch, call)) and not self.solution:
            return TableRow(runner)
        place = len(batch.earlier) + len(batch.calls)
        if may_compile_for_speed(batch, call.table):
            self.solution = None
        while True:
            if not (self.solution and _solution_covers(self.solution, place, call)):
                self.solution = self._solved(batch, call, alike)
            if runs.apply_solution(self.solution, place) and (row := self.solution.rows[place]):
                return row
            self.solution = None

    def _problem(self, batch: MicroBatch, call: GraphCall, alike: Sequence[str]) -> Problem:
        calls = [*batch.earlier, *batch.calls, call, *batch.expected_after(call, alike)]
        return Problem(batch, calls, len(batch.earlier))

    def _solved(self, batch: MicroBatch, call: GraphCall, alike: Sequence[str]) -> Solution:
        """Choose rows for the whole micro-batch, compiling plans where needed.

        If the rows do not fit, try to enlarge the room, and then report the shortfall.
        """
        problem = self._problem(batch, call, alike)
        found = Selector(problem, call, functools.partial(self._compile, batch)).solution()
        is_first = batch.options.device_memory and not batch.calls
        if is_first and limit_of(self._device).reclaim_page_allowance(batch, found):
            return self._solved(batch, call, alike)
        if (
            batch.options.device_memory == AUTO
            and found.peak > problem.room
            and call.table.is_block
        ):
            missing = int(problem.peak_under_checkpointing() / EAGER_ERROR_RATIO) - batch.room.whole
            if limit_of(self._device).take_reserve(batch, missing):
                return self._solved(batch, call, alike)
        # Estimates err high, and must not refuse a batch that has been seen to fit.
        seen = batch.history.needs.get((batch.kind, len(problem.calls)), math.inf)
        is_in_doubt = found.peak > problem.room and seen > batch.room.whole
        if is_in_doubt and (shortfall := shortfall_of(problem, self._device)):
            if batch.options.device_memory and not self._step_log.was_reported(batch, shortfall):
                limit_of(self._device).recount(batch)
                shortfall = shortfall_of(problem, self._device)
            if shortfall:
                self.report_shortfall(batch, shortfall)
        if is_first:
            limit_of(self._device).ready_for(batch, found.peak, call.table.options)
        return found

    def _compile(
        self,
        batch: MicroBatch,
        call: GraphCall,
        pick: Pick | None,
        key: str,
        inputs: Sequence[Any] | None = None,
    ) -> None:
        """Compile one more plan. If the compiler fails, a table with an eager row keeps to that."""
        table, step_id = call.table, batch.step_id or self._step_log.step_id_under(batch.options)
        what = f"{table.name}: compiling plan {len(table.plans) + 1} of {table.label}"
        try:
            with self._compiling(what):
                record = compile_a_row(
                    table, call.size, batch.room.usable, pick, step_id, key, inputs=inputs
                )
        except Exception as error:
            is_ours = isinstance(error, (UsageError, BudgetError, torch.OutOfMemoryError))
            if is_ours or not any(runner.is_eager for runner in table.runners):
                raise
            table.can_compile = False
            cause = messages.not_compiled(table.label, messages.cause_of(error))
            return self._step_log.warn_once(f"{table.name}: {cause}")
        self._step_log.add(table.options, record)
        batch.is_replanned = True
        if table.trace and not table.trace.suits(call.size):
            raise UnsuitablePlan

    def optimizer_shortfall(self, batch: MicroBatch) -> Shortfall | None:
        """Return the shortfall if the optimizer's step cannot fit, even after an exact recount."""
        found = (
            limit_of(self._device).optimizer_shortfall(batch)
            if batch.options.device_memory
            else None
        )
        if found and not self._step_log.was_reported(batch, found):
            limit_of(self._device).recount(batch)
            return limit_of(self._device).optimizer_shortfall(batch)
        return found

    def report_shortfall(self, batch: MicroBatch, shortfall: Shortfall) -> None:
        if not self._step_log.was_reported(batch, shortfall):
            if batch.options.device_memory and batch.options.on_miss != "error":
                limit_of(self._device).release()
            self._step_log.report_shortfall(batch, shortfall)


def _solution_covers(solution: Solution, place: int, call: GraphCall) -> bool:
    """Return whether the solution has a compiled row for this very call at this place."""
    if place >= len(solution.calls) or solution.rows[place] is None:
        return False
    expected = solution.calls[place]
    is_as_free = call.is_chained or place not in solution.dropped
    return (
        expected.table is call.table
        and (expected.site, expected.size) == (call.site, call.size)
        and is_as_free
    )
