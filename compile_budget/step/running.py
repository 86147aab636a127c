"""Run the calls of one micro-batch, each in the row that it was given."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter

from compile_budget.compat.autograd import (
    backward_number,
    is_autograd_compiled,
    next_node_number,
    nodes_since,
    retains_the_graph,
    storage_key,
)
from compile_budget.compat.private import tree_leaves
from compile_budget.ir.formulas import Size
from compile_budget.step.as_in_eager import EagerBackward
from compile_budget.step.measuring import Measurement
from compile_budget.step.micro_batch import GraphCall, MicroBatch, Waiting
from compile_budget.step.plan_table import PlanTable, TableRow
from compile_budget.step.problem import Solution
from compile_budget.step.readings import Event
from compile_budget.step.recompute import Replay, Saved
from compile_budget.step.refusal import is_torchs


class Invocation(NamedTuple):
    """One call as its caller makes it."""

    table: PlanTable
    size: Size
    args: Sequence[Any]
    place: Hashable
    module: str = ""
    alike: Sequence[str] = ()  # the later blocks of its kind
    activation: int | None = None  # the position of the input that runs through the blocks
    may_be_chained: bool = False  # Its parameters are there even when it is not its turn.
    must_be_held: bool = False  # It is inside a checkpoint, which is not to see what it saves.
    # For a block without a trace: its first run, any later one, and what those are inside.
    first_run: Callable[[], Any] | None = None
    function: Callable[..., Any] | None = None
    snapshot: Any = None
    inspect: Callable[[Saved], None] | None = None  # It is called once the forward has run.


class RanOut(Exception):
    """A call ran out of memory, and has left no trace. Its cause is the allocator's error."""


class _Output(NamedTuple):
    position: int
    version: int
    memory: StorageWeakRef  # which keeps its key from being used again


class Runs:
    def __init__(
        self,
        batch: MicroBatch,
        measurement: Measurement | None,
        turned: Callable[[MicroBatch], None],
        released: Callable[[MicroBatch], None],
    ) -> None:
        self._batch, self.measurement = batch, measurement
        self._turned, self._released = turned, released
        self._outputs: dict[int, _Output] = {}  # of the last call, if it can make them again
        self._followed: Solution | None = None
        self._leaving: dict[int, GraphCall] = {}  # offloaded, but still on the device
        self.has_gradients = self.is_running = False
        self.is_recorded = measurement is not None

    def call_for(self, invocation: Invocation) -> GraphCall:
        site, position = self._batch.next_site(invocation.place), invocation.activation
        call = GraphCall(site, invocation.table, invocation.size, invocation.module)
        if position is not None and (key := storage_key(given := invocation.args[position])):
            call.input_position, call.input_bytes = position, given.untyped_storage().nbytes()
            if (made := self._outputs.get(key)) and made.version == given._version:
                call.is_chained, call.source_position = True, made.position
        return call

    def _moving(self, index: int) -> AbstractContextManager[None]:
        return self.measurement.aside(Event.MOVED, index) if self.measurement else nullcontext()

    def _aside(self) -> AbstractContextManager[None]:
        return self.measurement.aside(Event.COMPILED) if self.measurement else nullcontext()

    def _mark(self, event: Event, index: int) -> None:
        if self.measurement:
            self.measurement.mark(event, index)

    def give_back(self, solution: Solution, place: int) -> bool:
        """Make the calls before this place keep no more than the solution counts on.

        Return False if one of them cannot, and the solution must be found again.
        """
        batch, first = self._batch, len(self._batch.earlier)
        # Those before the last two were dealt with, unless the solution is new.
        since = max(place - 2, 0) if solution is self._followed else 0
        self._followed = solution
        for other, call in enumerate([*batch.earlier, *batch.calls][since:], since):
            row = solution.rows[other]
            if row and row != call.row and not self._change(call, other - first, row):
                return False
            if other in solution.dropped and not self._drop_input(other - first):
                return False
        self._let_go(place - first - 1 if self._leaving and solution.may_overlap(place) else None)
        return True

    def _let_go(self, but: int | None = None) -> None:
        """Free what has been sent to the host, as far as nothing else holds it."""
        for index, call in [*self._leaving.items()]:
            if index != but:
                with self._moving(index):
                    if not (saved := call.saved) or saved.let_go():
                        del self._leaving[index]

    def _change(self, call: GraphCall, index: int, row: TableRow) -> bool:
        saved = call.saved
        if saved is None or not (saved.can_replay and row.runner.replay):
            call.saved_reference = None
            return False
        with self._moving(index):
            if row.is_checkpointed and not saved.is_dropped:
                saved.drop()
            if row.is_offloaded:
                source = self._batch.calls[index - 1].saved if index > 0 else None
                given = None if call.site in self._batch.history.sharing else call.input_position
                saved.offload(given, call.table.options.host_memory, source)
                self._leaving[index] = call
        call.row, call.kept = row, 0
        return True

    def _drop_input(self, index: int) -> bool:
        call = self._batch.calls[index]
        saved, source = call.saved, self._batch.calls[index - 1].saved
        if saved and source and not call.input_is_dropped:
            with self._moving(index):
                is_freed = saved.drop_input(call.input_position, source, call.source_position)
            call.input_is_dropped = call.input_was_dropped = is_freed
        if not call.input_is_dropped:
            self._batch.history.unchained.add(call.site)
        return call.input_is_dropped

    def run(self, call: GraphCall, row: TableRow, invocation: Invocation, is_held: bool) -> Any:
        """With `is_held`, its saved tensors can be given up later even if this row keeps them."""
        batch, runner, args = self._batch, row.runner, invocation.args
        function, index = invocation.function or runner.function, len(batch.calls)
        assert function is not None
        if index == 0 or not batch.history.recent:
            batch.history.note_parameters(args)
        is_held = is_held or row != TableRow(runner) or invocation.inspect is not None
        is_held = is_held or bool(runner.is_eager and runner.replay and runner.replay.changing)
        is_held = bool(is_held and runner.replay and not is_autograd_compiled())
        batch.calls.append(call)
        batch.occurrences[call.site.place] += 1
        batch.runs_new_code |= not (runner.has_run or runner.is_eager)
        call.row, runner.has_run, self.is_running = TableRow(runner), True, True
        table, trains = call.table, torch.is_grad_enabled()
        is_unasked = table.outputs and not (runner.is_eager or is_autograd_compiled())
        as_in_eager = EagerBackward(table, args, self._aside) if is_unasked and trains else None
        first_node = next_node_number()
        run = invocation.first_run or functools.partial(function, *args)
        self._mark(Event.FORWARD, index)
        try:
            is_held = (is_held or invocation.must_be_held) and trains
            replay = runner.replay or (table.replay if table.outputs else None)
            before = None
            if is_held or (replay and (batch.options.device_memory or as_in_eager)):
                known = (replay or Replay())._replace(snapshot=invocation.snapshot)
                before = Saved(function, args, known, table.device)
            saved = before if is_held else None
            try:
                outputs = saved.run(run) if saved else run()
            except torch.OutOfMemoryError as error:
                can_undo = before and replay and table.trace
                is_safe = table.is_pure or (can_undo and _overwrites_no_activation(replay, args))
                if not (is_safe and batch.options.device_memory and is_torchs(error)):
                    raise
                self._undo(call, before, args)
                raise RanOut from error
            tensors = self._note_outputs(call, invocation, outputs, saved)
            self._mark(Event.RETURNED, index)
            if nodes := nodes_since(first_node, (x.grad_fn for x in tensors)):
                self._await_the_backward(index, nodes)
                if as_in_eager:
                    as_in_eager.follow(args, outputs, before if replay else None)
                if self.measurement:
                    self.measurement.follow(index, args, outputs, nodes, first_node)
            if saved and invocation.inspect:
                with self._aside():
                    invocation.inspect(saved)
            if nodes and batch.has_a_limit:
                call.kept = call.table.kept_by(runner, call.size)
            if saved and nodes and runner.replay:
                call.saved_reference = weakref.ref(saved)
                row = row._replace(is_checkpointed=True) if call.table.must_checkpoint else row
                if row != call.row:
                    self._change(call, index, row)
        finally:
            self.is_running = False
        return outputs

    def _undo(self, call: GraphCall, before: Any, args: Sequence[Any]) -> None:
        if before:
            before.undo(args)
        self._batch.calls.pop()
        self._batch.occurrences[call.site.place] -= 1
        call.row = None
        if self.measurement:
            self.measurement.recorder.give_up("it ran out of memory")

    def give_back_all(self) -> None:
        """Make every waiting call drop what it can make again."""
        batch = self._batch
        for index, call in enumerate([*batch.earlier, *batch.calls], -len(batch.earlier)):
            if (
                call.row
                and call.is_waiting
                and not (call.row.is_checkpointed or call.row.is_offloaded)
            ):
                self._change(call, index, call.row._replace(is_checkpointed=True))

    def _note_outputs(
        self, call: GraphCall, invocation: Invocation, outputs: Any, saved: Saved | None
    ) -> list[torch.Tensor]:
        leaves = [(i, x) for i, x in enumerate(tree_leaves(outputs)) if isinstance(x, torch.Tensor)]
        is_source = saved and invocation.may_be_chained and not call.table.must_checkpoint
        self._outputs = {}
        if is_source or self.measurement:
            given = {0, *map(storage_key, invocation.args)}
            made = {key: (i, x) for i, x in leaves if (key := storage_key(x)) not in given}
            sizes = (x.untyped_storage().nbytes() for _, x in made.values())
            call.output_bytes = sum(map(call.table.device.rounded, sizes))
            for key, (i, x) in made.items() if is_source else ():
                self._outputs[key] = _Output(i, x._version, StorageWeakRef(x.untyped_storage()))
        return [x for _, x in leaves]

    def _await_the_backward(self, index: int, nodes: Sequence[Any]) -> None:
        waiting, self.has_gradients = Waiting(), True
        self._batch.calls[index].waiting_reference = weakref.ref(waiting)
        for node in nodes:
            node.register_prehook(functools.partial(_boundary, self, index, waiting))
        if self.is_recorded:
            weakref.finalize(waiting, self._released, self._batch).atexit = False

    def boundary(self, index: int) -> None:
        """Begin a call's backward, and bring back what it needs."""
        calls = self._batch.calls
        self._turned(self._batch)
        self._let_go()
        self._batch.history.sharing.update(x.site for x in self._leaving.values())
        self._leaving.clear()
        if torch.is_grad_enabled():  # It is to be differentiated again, which a plan cannot be.
            calls[index].table.keep_to_eager()
        first = index
        while calls[first].input_is_dropped:
            first -= 1
        for other in range(first, index + 1):
            call = calls[other]
            is_absent = call.input_is_dropped or (call.row and call.row.is_offloaded)
            if is_absent and (saved := call.saved):
                with self._moving(other):
                    saved.restore_inputs()
            call.input_is_dropped = False
        before = calls[index - 1]
        is_away = index and before.row and before.row.is_offloaded
        solution, place = self._followed, len(self._batch.earlier) + index
        if is_away and solution and solution.may_overlap(place) and (saved := before.saved):
            with self._moving(index - 1):
                saved.prefetch()
        self._mark(Event.RETAINED_BACKWARD if retains_the_graph() else Event.BACKWARD, index)


def _overwrites_no_activation(replay: Any, args: Sequence[Any]) -> bool:
    changing = (args[position] for position in replay.changing)
    return not any(x.requires_grad or isinstance(x, Parameter) for x in changing)


@torch.compiler.disable
def _boundary(runs: Runs, index: int, waiting: Waiting, _: Any) -> None:
    """Each of a call's outputs has this hook, and only the first in each backward counts."""
    if waiting.backward != (number := backward_number()):
        waiting.backward = number
        runs.boundary(index)
