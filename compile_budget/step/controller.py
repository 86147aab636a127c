"""The one owner of a step's state: the start of a micro-batch, each call, and the end."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.autograd import (
    after_this_backward,
    is_in_a_backward,
    retains_the_graph,
    told_of_optimizers,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.config.options import Options
from compile_budget.device.meter import Statistics, is_profiled
from compile_budget.device.protocol import Device
from compile_budget.state import state
from compile_budget.step import profile
from compile_budget.step.compiling import Pick, compile_a_row
from compile_budget.step.journal import Journal
from compile_budget.step.limits import DeviceLimit, limit_of
from compile_budget.step.measuring import Measured, Measurement
from compile_budget.step.micro_batch import GraphCall, History, MicroBatch, Room, Shapes
from compile_budget.step.optimizers import local
from compile_budget.step.plan_table import TableRow
from compile_budget.step.problem import Problem, Solution
from compile_budget.step.progress import showing
from compile_budget.step.readings import Event
from compile_budget.step.recorder import NO_BACKWARD, Recorder
from compile_budget.step.running import Invocation, Runs
from compile_budget.step.selecting import Selector, lost_seconds, may_be_due
from compile_budget.step.shortfall import Shortfall, shortfall_of

_MOST_TRIES = 3  # to measure one kind of micro-batch
# A shape that was first seen in the middle of a step may come again within this many.
_STEPS_TO_WAIT = 8
_MIDWAY = "the new shape came in the middle of a step, so the next steps are measured"
# Under this share of the room, a step fits even if it makes several times its usual calls. Its
# calls then need not be able to give memory back, and run without hooks on their saved tensors.
_PLAINLY_FITS = 1 / 4


class Start(NamedTuple):
    """What a micro-batch begins with."""

    owner: object  # the model, or else what stands for the `torch.compile` call
    key: Hashable  # which of the owner's kinds of micro-batch it is
    name: str
    options: Options
    step_id: str | None
    inputs: Sequence[Any]
    trains: bool


class UnsuitablePlan(Exception):
    """The plan that was just compiled assumes smaller sizes than those of the call."""


def controller_of(device: Device) -> Controller:
    key = threading.get_ident(), device.place
    if key not in state.running:
        state.running[key] = Controller(device)
    return state.running[key]  # type: ignore[return-value]


class Controller:
    """It serves one device in one thread, under any kind of limit."""

    def __init__(self, device: Device) -> None:
        self.device, self.journal = device, Journal(device)
        self._histories = WeakIdKeyDictionary()
        self._batch: MicroBatch | None = None
        self._runs: Runs | None = None  # of that micro-batch
        self._solution: Solution | None = None
        self._waiting: list[GraphCall] = []  # from earlier micro-batches
        self._outputs: Sequence[weakref.ref[torch.Tensor]] = ()  # of the last call
        self._statistics: Statistics | None = None  # at the micro-batch's start
        self._has_run_a_step = False
        self._recording = ExitStack()

    def flush(self) -> None:
        if self._batch and self._batch.is_over:
            self.finish()
        self.journal.flush()

    def close(self) -> None:
        if self._batch:
            self._batch.has_failed |= not self._batch.is_over
            self.finish()
        self.journal.flush()

    @contextmanager
    def running(self, start: Callable[[], Start]) -> Iterator[MicroBatch]:
        """Around the call of an adopted model, so that what precedes its blocks is seen too."""
        batch = self._open(start)
        batch.is_in_the_model = True
        try:
            yield batch
        except BaseException:
            batch.has_failed = True
            raise
        finally:
            batch.is_in_the_model = False
            if batch is self._batch and (batch.has_failed or batch.is_over):
                self.finish()

    def call(self, invocation: Invocation, start: Callable[[], Start]) -> Any:
        """Choose a row for one call, and run it."""
        batch = self._open(start)
        runs = self._runs
        assert runs is not None
        try:
            call = runs.call_for(invocation)
            row = self._row_for(batch, call, invocation.alike)
            peak = self._solution.peak if self._solution else batch.room.usable
            may_give_back = not batch.model or peak > _PLAINLY_FITS * batch.room.usable
            outputs = runs.run(call, row, invocation, may_give_back and batch.has_a_limit)
        except UnsuitablePlan:
            raise
        except BaseException:
            batch.has_failed = True
            self.finish()
            raise
        if call.row != row:
            self._solution = None
        self._outputs = [weakref.ref(x) for x in tree_leaves(outputs) if type(x) is torch.Tensor]
        if batch.is_over:
            self.finish(may_raise=True)
        return outputs

    def prepare(self, invocation: Invocation, start: Callable[[], Start]) -> None:
        """Compile a graph's first plan while Dynamo waits, which may have to start again."""
        if self._batch and self._batch.is_over:
            self.finish()
        batch = self._batch or self._new_batch(start())
        if self._optimizer_shortfall(batch) and batch.options.on_miss == "error":
            return  # The call raises it, where Dynamo does not wrap the error.
        call = GraphCall(batch.next_site(invocation.place), invocation.table, invocation.size)
        compile_ = functools.partial(self._compile, batch, inputs=invocation.args)
        Selector(self._problem(batch, call, ()), call, compile_).compile_the_first()

    @contextmanager
    def compiling(self, what: str = "", is_brief: bool = False) -> Iterator[None]:
        """Inside, allocations are not the step's, and the user is shown `what` is going on."""
        with self._aside(Event.COMPILED), showing(what, is_brief) if what else nullcontext():
            yield

    def _aside(self, event: Event) -> AbstractContextManager[None]:
        measurement = self._runs and self._runs.measurement
        return measurement.aside(event) if measurement else nullcontext()

    def _open(self, start: Callable[[], Start]) -> MicroBatch:
        if self._batch and self._batch.is_over:
            self.finish(may_raise=True)
        if self._batch is None:
            batch = self._new_batch(start())
            if shortfall := self._optimizer_shortfall(batch):
                self._fall_short(batch, shortfall)
            self._batch, self._solution = batch, None
            self._runs = Runs(batch, self._measurement_of(batch), self._turned, self._released)
            self._waiting = []
        elif self._batch.has_turned and not self._batch.is_in_the_model:
            self._batch.has_failed = True  # Another thread's profiler cannot be stopped from here.
        return self._batch

    def _new_batch(self, start: Start) -> MicroBatch:
        options, histories = start.options, self._histories.setdefault(start.owner, {})
        key = start.key, start.step_id or (options.peak_memory, options.device_memory, options.name)
        if key not in histories:
            histories[key] = History()
        history = histories[key]
        if not history.count or history.has_news:
            history.note_parameters(
                start.owner.parameters() if isinstance(start.owner, nn.Module) else ()
            )
            history.note_parameters(start.inputs)
            if options.device_memory:
                self._limit().resident.note([start.owner, *start.inputs])
        given = [
            x
            for x in start.inputs
            if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter)
        ]
        shapes: Shapes = tuple(tuple(x.shape) for x in given if not x.is_nested)
        trained = [x for x in history.trained if x.requires_grad]
        batch = MicroBatch(
            start.name,
            options,
            start.step_id,
            history,
            shapes,
            elements=max(sum(x.numel() for x in given), 1),
            has_a_length=any(x.ndim == 2 + x.is_floating_point() for x in given),
            trains=start.trains,
            earlier=[call for call in self._waiting if call.is_waiting],
            gradients=sum(x.nbytes for x in history.gradients() if x.layout is torch.strided),
            missing_gradients=sum(local(x).nbytes for x in trained if x.grad is None),
            has_hooks=any(x._post_accumulate_grad_hooks for x in trained),
        )
        self._find_room(batch)
        return batch

    def _limit(self) -> DeviceLimit:
        return limit_of(self.device)

    def _find_room(self, batch: MicroBatch) -> None:
        if batch.options.device_memory:
            self._limit().find_room(batch)
        else:
            room = (batch.options.peak_memory or 0) - batch.gradients * batch.counts_gradients
            batch.room = Room(room, room)

    def _measurement_of(self, batch: MicroBatch) -> Measurement | None:
        options, history, whole_step = batch.options, batch.history, profile.current.get()
        self._statistics = None
        if whole_step and self.device.place in whole_step.recorders:
            self._recording.enter_context(told_of_optimizers(self._around_an_optimizer))
            whole_step.measurements.append(
                Measurement(batch, whole_step.recorders[self.device.place])
            )
            return whole_step.measurements[-1]
        if options.device_memory:
            is_due = not batch.model.is_measured_near(batch.elements)
            is_due &= not (history.is_blind and is_profiled())
            self._limit().before_an_update = self._before_an_update
        elif batch.trains and (options.peak_memory or options.log_dir):
            is_due, self._statistics = batch.kind not in history.measured, self.device.statistics()
        else:
            return None
        if not (history.to_measure or is_due) or history.tries[batch.kind] >= _MOST_TRIES:
            return None
        history.to_measure = max(history.to_measure - 1, 0)
        level = batch.gradients * batch.counts_gradients
        if options.device_memory:
            level = self._limit().resident.level()
        else:
            gc.collect()  # Garbage that is freed during the step would hide what it allocates.
            self._recording.enter_context(told_of_optimizers(self._around_an_optimizer))
        outputs = [x for reference in self._outputs if (x := reference()) is not None]
        recorder = Recorder(self.device, history.gradients, outputs, self._backward_ended)
        self._recording.callback(recorder.close)
        return Measurement(batch, recorder, level)

    def _row_for(self, batch: MicroBatch, call: GraphCall, alike: Sequence[str]) -> TableRow:
        if batch.options.device_memory is None and self._runs and not self._runs.measurement:
            self._note_a_new_size(batch, call)
        if row := self._promised(batch, call):
            return row
        place = len(batch.earlier) + len(batch.calls)
        if may_be_due(batch, call.table):
            self._solution = None
        while True:
            if not (self._solution and _foresees(self._solution, place, call)):
                self._solution = self._solved(batch, call, alike)
            assert self._runs is not None
            if self._runs.give_back(self._solution, place) and (row := self._solution.rows[place]):
                return row
            self._solution = None

    def _note_a_new_size(self, batch: MicroBatch, call: GraphCall) -> None:
        is_of_use = (
            batch.trains and call.table.trains and (batch.has_a_limit or batch.options.log_dir)
        )
        if is_of_use and batch.calls and call.size not in call.table.measured_sizes:
            if not batch.history.to_measure and not batch.history.tries[call.size]:
                batch.history.tries[call.size] += 1
                self.journal.not_measured(batch, [call], _MIDWAY)
                batch.history.to_measure = _STEPS_TO_WAIT

    def _promised(self, batch: MicroBatch, call: GraphCall) -> TableRow | None:
        """Return the row that needs no choice, if there is one."""
        table, history = call.table, batch.history
        if not batch.has_a_limit and (table.options.peak_memory or table.options.device_memory):
            batch.options, batch.step_id = table.options, table.step and table.step.step_id
            batch.is_as_promised = not batch.calls
            self._find_room(batch)
        if not batch.has_a_limit or (profile.current.get() and not table.is_block):
            return TableRow(table.runners[0])
        if (promise := table.promise) is None or not promise.covers(call.size):
            return None
        others = (x.table.promise for x in batch.calls if x.table.trains)
        is_one_step = all(x and x.step == promise.step for x in others)
        calls = sum(x.table.kind == table.kind and x.is_waiting for x in batch.calls)
        batch.is_as_promised &= is_one_step and calls < promise.most_calls
        if promise.runner.is_lowest:  # The user has been told what it takes.
            history.told_peak = max(history.told_peak, promise.told_peak)
        has_missed = history.has_missed and not (table.step and table.step.is_on_trial)
        is_kept = batch.is_as_promised and history.keeps_promises and not has_missed
        return TableRow(promise.runner) if is_kept and not self._solution else None

    def _problem(self, batch: MicroBatch, call: GraphCall, alike: Sequence[str]) -> Problem:
        calls = [*batch.earlier, *batch.calls, call, *batch.expected_after(call, alike)]
        return Problem(batch, calls, len(batch.earlier))

    def _solved(self, batch: MicroBatch, call: GraphCall, alike: Sequence[str]) -> Solution:
        problem = self._problem(batch, call, alike)
        found = Selector(problem, call, functools.partial(self._compile, batch)).solution()
        if found.peak > problem.room and (shortfall := shortfall_of(problem, self.device)):
            if batch.options.device_memory and not self.journal.was_told(batch, shortfall):
                self._limit().recount(batch)
                shortfall = shortfall_of(problem, self.device)
            if shortfall:
                self._fall_short(batch, shortfall)
        if batch.options.device_memory and not batch.calls:
            self._limit().ready_for(batch, found.peak, call.table.options)
        return found

    def _compile(
        self,
        batch: MicroBatch,
        call: GraphCall,
        pick: Pick | None,
        key: str,
        inputs: Sequence[Any] | None = None,
    ) -> None:
        table, step_id = call.table, batch.step_id or self.journal.step_id_under(batch.options)
        with self.compiling(
            f"{table.name}: compiling plan {len(table.plans) + 1} of {table.label}"
        ):
            record = compile_a_row(
                table, call.size, batch.room.usable, pick, step_id, key, inputs=inputs
            )
        self.journal.add(table.options, record)
        batch.is_replanned = True
        if table.trace and not table.trace.suits(call.size):
            raise UnsuitablePlan

    def _optimizer_shortfall(self, batch: MicroBatch) -> Shortfall | None:
        found = self._limit().optimizer_shortfall(batch) if batch.options.device_memory else None
        if found and not self.journal.was_told(batch, found):
            self._limit().recount(batch)
            return self._limit().optimizer_shortfall(batch)
        return found

    def _fall_short(self, batch: MicroBatch, shortfall: Shortfall) -> None:
        if not self.journal.was_told(batch, shortfall):
            if batch.options.device_memory and batch.options.on_miss != "error":
                self._limit().release()
            self.journal.fall_short(batch, shortfall)

    def _turned(self, batch: MicroBatch) -> None:
        """It is called in the backward's thread, at the start of each call's."""
        is_measured = self._runs and self._runs.measurement
        has_compiled = batch.runs_new_code and not batch.calls[0].table.is_block
        if not batch.has_turned and is_measured and has_compiled:
            gc.collect()  # What a trace holds would be taken for what the caller holds.
        if not batch.has_turned and self._statistics and not is_measured:
            # Behind the callbacks that are queued later, such as DDP's, since it may raise.
            ended = functools.partial(self._finish_after_a_backward, batch)
            after_this_backward(lambda: after_this_backward(ended))
        batch.has_turned, batch.is_retained = True, retains_the_graph()

    def _finish_after_a_backward(self, batch: MicroBatch) -> None:
        if batch is self._batch and not batch.is_retained:
            self.finish(may_raise=True)

    def _backward_ended(self, has_succeeded: bool) -> None:
        if (batch := self._batch) and batch.has_turned and not batch.is_in_the_model:
            batch.has_failed |= not has_succeeded
            if batch.has_failed or not batch.is_retained:
                self.finish(may_raise=has_succeeded)

    def _released(self, batch: MicroBatch) -> None:
        """A forward that gets no backward must not leave the profiler on."""
        is_alive = any(x.waiting_reference and x.waiting_reference() for x in batch.calls)
        is_busy = batch.is_in_the_model or is_compiling() or (self._runs and self._runs.is_running)
        if batch is self._batch and not (is_alive or is_busy or profile.current.get()):
            self.finish()

    def _around_an_optimizer(self, has_ended: bool, _: Optimizer) -> None:
        if self._runs and (measurement := self._runs.measurement):
            end = Event.UPDATED if is_in_a_backward() else Event.OPTIMIZED
            measurement.mark(end if has_ended else Event.INTERRUPTED)

    def _before_an_update(self, has_ended: bool, optimizer: Optimizer) -> bool:
        """Return whether the optimizer steps in the middle of a micro-batch."""
        if is_in_a_backward() or (self._batch and not self._batch.is_over):
            self._around_an_optimizer(has_ended, optimizer)
            return True
        self.finish()
        return False

    def finish(self, may_raise: bool = False) -> None:
        """End the micro-batch. With `may_raise`, a miss under on_miss="error" is raised."""
        batch, runs = self._batch, self._runs
        if batch is None or runs is None:
            return
        if (measurement := runs.measurement) and not measurement.recorder.can_close:
            return
        self._batch = self._runs = None
        if measurement:
            measurement.end()
        self._recording.close()
        self._waiting = [x for x in (*batch.earlier, *batch.calls) if x.is_waiting]
        if measurement and not (batch.calls or batch.trains):  # or each would be measured again
            batch.model.note_a_batch(batch.elements, is_provisional=False)
        if not batch.calls or (batch.has_failed and not measurement):
            return
        history, solution = batch.history, self._solution
        is_whole = not batch.has_failed and (batch.has_turned or not runs.has_gradients)
        was_known, history.has_news = bool(batch.model), False
        history.count += 1
        if is_whole:
            history.recent.append(batch.calls)
            history.keeps_promises = batch.is_as_promised
            for table, seconds in lost_seconds(solution).items() if solution else ():
                table.lost_seconds += seconds
        if profile.current.get() and measurement:
            return
        is_first_run = not self.device.is_host and (batch.runs_new_code or not self._has_run_a_step)
        history.is_first_on_the_device = not self._has_run_a_step
        self._has_run_a_step |= is_whole and batch.has_turned
        measured = self._measured(batch, measurement, is_whole, is_first_run)
        is_settled = was_known and not (batch.is_replanned or batch.runs_new_code or is_first_run)
        if batch.is_replanned or (batch.options.device_memory and measurement and not is_settled):
            history.to_measure = max(history.to_measure, is_whole and not history.is_blind)
        if batch.is_replanned and not batch.calls[0].table.is_block:
            gc.collect()  # A trace holds the tensors that it was made from.
        if batch.options.device_memory:
            self._limit().after(batch, self.journal)
            self.journal.device_step(batch, solution, measured, is_settled)
        elif measured:
            self.journal.measured_step(batch, measured, is_first_run, may_raise)
        self.journal.calls(batch)

    def _measured(
        self, batch: MicroBatch, measurement: Measurement | None, is_whole: bool, is_first_run: bool
    ) -> Measured | None:
        if measurement and is_whole and not measurement.recorder.why_blind:
            is_new = any(call.size not in call.table.measured_sizes for call in batch.calls)
            for call in batch.calls:
                call.table.measured_sizes.add(call.size)
            sees_the_start = not batch.step_id or batch.calls[0].table.is_block
            return measurement.learn(is_first_run, sees_the_start)._replace(is_new=is_new)
        if measurement:
            why_blind = measurement.recorder.why_blind
            batch.history.tries[batch.kind] += 1
            batch.history.is_blind = batch.history.has_news = is_whole
            failure = "the forward or the backward failed" if batch.has_failed else NO_BACKWARD
            return Measured(None, why_not=why_blind or failure)
        before, after = self._statistics, self._statistics and self.device.statistics()
        if before and after and is_whole and after.peak > before.peak:
            return Measured(after.peak - before.level + batch.gradients * batch.counts_gradients)
        return None


def _foresees(solution: Solution, place: int, call: GraphCall) -> bool:
    if place >= len(solution.calls) or solution.rows[place] is None:
        return False
    expected = solution.calls[place]
    is_as_free = call.is_chained or place not in solution.dropped
    return (
        expected.table is call.table
        and (expected.site, expected.size) == (call.site, call.size)
        and is_as_free
    )
