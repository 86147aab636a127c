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
from compile_budget.step.refusal import is_allocator_oom


class Invocation(NamedTuple):
    """One call of a block or a graph, as its caller hands it to the controller."""

    table: PlanTable
    size: Size
    args: Sequence[Any]
    place: Hashable  # a block's name, or a graph's kind
    module: str = ""
    alike: Sequence[str] = ()  # the later blocks of its kind
    activation: int | None = None  # the position of the input that runs through the blocks
    # It can be replayed for the next call's input: no hook has to gather its parameters first.
    may_be_chained: bool = False
    must_be_held: bool = False  # It is inside a checkpoint, which must not see what it saves.
    # For a block without a trace: its first run, any replay, and `Replay.snapshot`.
    first_run: Callable[[], Any] | None = None
    function: Callable[..., Any] | None = None
    snapshot: Any = None
    inspect: Callable[[Saved], None] | None = None  # It is called once the forward has run.


class RetryableOutOfMemory(Exception):
    """A call ran out of memory and has been undone. Its cause is the allocator's error."""


class _Output(NamedTuple):
    """An output of the last call, by which the next call's input is recognised."""

    position: int
    version: int
    memory: StorageWeakRef  # It keeps the storage's key from being reused.


class CallExecutor:
    """Runs the calls of one micro-batch, and drops, offloads and restores what they keep.

    An `index` counts the micro-batch's own calls. A `place` in a solution also counts the waiting
    calls of earlier micro-batches, which come first.
    """

    def __init__(
        self,
        batch: MicroBatch,
        measurement: Measurement | None,
        backward_began: Callable[[MicroBatch], None],
        graph_freed: Callable[[MicroBatch], None],
    ) -> None:
        """`backward_began` and `graph_freed` are called as a call's backward starts or is freed."""
        self._batch, self.measurement = batch, measurement
        self._backward_began, self._on_graph_freed = backward_began, graph_freed
        self._outputs: dict[int, _Output] = {}  # of the last call, if it can recompute them
        self._applied: Solution | None = None
        self._offloading: dict[int, GraphCall] = {}  # offloaded, but still on the device
        self.has_gradients = self.is_running = False
        self.is_recorded = measurement is not None

    def call_for(self, invocation: Invocation) -> GraphCall:
        """Return the record for a call about to run, noting if its input is the last's output."""
        site, position = self._batch.next_site(invocation.place), invocation.activation
        call = GraphCall(site, invocation.table, invocation.size, invocation.module)
        given: Any = None if position is None else invocation.args[position]
        # A weight stays on the device, also where a block takes it as its input.
        if (
            position is not None
            and not isinstance(given, Parameter)
            and (key := storage_key(given))
        ):
            call.input_position, call.input_bytes = position, given.untyped_storage().nbytes()
            if (output := self._outputs.get(key)) and output.version == given._version:
                call.is_chained, call.source_position = True, output.position
        return call

    def _moving(self, index: int) -> AbstractContextManager[None]:
        return (
            self.measurement.separate_span(Event.MOVED, index)
            if self.measurement
            else nullcontext()
        )

    def _unmeasured(self) -> AbstractContextManager[None]:
        return self.measurement.separate_span(Event.COMPILED) if self.measurement else nullcontext()

    def _mark(self, event: Event, index: int) -> None:
        if self.measurement:
            self.measurement.mark(event, index)

    def apply_solution(self, solution: Solution, place: int) -> bool:
        """Make the calls before this place keep no more than the solution counts on.

        Return False if one of them cannot. The problem must then be solved again.
        """
        batch, first = self._batch, len(self._batch.earlier)
        # Those before the last two were dealt with, unless the solution is new.
        since = max(place - 2, 0) if solution is self._applied else 0
        self._applied = solution
        for other, call in enumerate([*batch.earlier, *batch.calls][since:], since):
            row = solution.rows[other]
            if row and row != call.row and not self._change_row(call, other - first, row):
                return False
            # An earlier micro-batch's inputs stay as they are, dropped or not.
            if other in solution.dropped and other >= first and not self._drop_input(other - first):
                return False
        self._free_offloaded(
            place - first - 1 if self._offloading and solution.may_overlap(place) else None
        )
        return True

    def _free_offloaded(self, but: int | None = None) -> None:
        """Free what has been offloaded, unless other code holds it or it is call `but`'s."""
        for index, call in [*self._offloading.items()]:
            if index != but:
                with self._moving(index):
                    if not (saved := call.saved) or saved.free_offloaded():
                        del self._offloading[index]

    def _change_row(self, call: GraphCall, index: int, row: TableRow) -> bool:
        """Drop or offload what a call has saved, as `row` says, and return whether it could."""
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
                self._offloading[index] = call
        call.row, call.kept = row, 0
        return True

    def _drop_input(self, index: int) -> bool:
        """Drop a call's input and return whether that freed it. If not, it is never tried again."""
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
        """Run the call in this row, and return its outputs.

        With `is_held`, its saved tensors can be given up later even if this row keeps them. Raise
        `RetryableOutOfMemory` if it ran out of memory and could be undone.
        """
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
        mimics_eager = table.outputs and not (runner.is_eager or is_autograd_compiled())
        as_in_eager = (
            EagerBackward(table, args, self._unmeasured) if mimics_eager and trains else None
        )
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
                if not (is_safe and batch.options.device_memory and is_allocator_oom(error)):
                    raise
                self._undo(call, before, args)
                raise RetryableOutOfMemory from error
            tensors = self._note_outputs(call, invocation, outputs, saved)
            self._mark(Event.RETURNED, index)
            if nodes := nodes_since(first_node, (x.grad_fn for x in tensors)):
                self._hook_the_backward(index, nodes)
                if as_in_eager:
                    as_in_eager.follow(args, outputs, before if replay else None)
                if self.measurement:
                    self.measurement.follow(index, args, outputs, nodes, first_node)
            if saved and invocation.inspect:
                with self._unmeasured():
                    invocation.inspect(saved)
            if nodes and batch.has_a_limit:
                call.kept = call.table.kept_by(runner, call.size)
            if saved and nodes and runner.replay:
                call.saved_reference = weakref.ref(saved)
                row = row._replace(is_checkpointed=True) if call.table.must_checkpoint else row
                if row != call.row:
                    self._change_row(call, index, row)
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

    def drop_all_saved(self) -> None:
        """Make every waiting call that is not offloaded drop what it can recompute."""
        batch = self._batch
        for index, call in enumerate([*batch.earlier, *batch.calls], -len(batch.earlier)):
            if (
                call.row
                and call.is_waiting
                and not (call.row.is_checkpointed or call.row.is_offloaded)
            ):
                self._change_row(call, index, call.row._replace(is_checkpointed=True))

    def _note_outputs(
        self, call: GraphCall, invocation: Invocation, outputs: Any, saved: Saved | None
    ) -> list[torch.Tensor]:
        """Note the outputs that the call allocated, and return all tensors among its outputs."""
        leaves = [(i, x) for i, x in enumerate(tree_leaves(outputs)) if isinstance(x, torch.Tensor)]
        is_source = saved and invocation.may_be_chained and not call.table.must_checkpoint
        self._outputs = {}
        if is_source or self.measurement:
            given = {0, *map(storage_key, invocation.args)}
            allocated = {key: (i, x) for i, x in leaves if (key := storage_key(x)) not in given}
            sizes = (x.untyped_storage().nbytes() for _, x in allocated.values())
            call.output_bytes = sum(map(call.table.device.rounded, sizes))
            for key, (i, x) in allocated.items() if is_source else ():
                self._outputs[key] = _Output(i, x._version, StorageWeakRef(x.untyped_storage()))
        return [x for _, x in leaves]

    def _hook_the_backward(self, index: int, nodes: Sequence[Any]) -> None:
        waiting, self.has_gradients = Waiting(), True
        self._batch.calls[index].waiting_reference = weakref.ref(waiting)
        for node in nodes:
            node.register_prehook(functools.partial(_backward_prehook, self, index, waiting))
        if self.is_recorded:
            weakref.finalize(waiting, self._on_graph_freed, self._batch).atexit = False

    def begin_backward(self, index: int) -> None:
        """Begin a call's backward, and bring back what it needs."""
        calls = self._batch.calls
        self._backward_began(self._batch)
        self._free_offloaded()
        self._batch.history.sharing.update(x.site for x in self._offloading.values())
        self._offloading.clear()
        if torch.is_grad_enabled():  # A double backward may follow, which a plan cannot serve.
            calls[index].table.prefer_eager()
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
        is_on_host = index and before.row and before.row.is_offloaded
        solution, place = self._applied, len(self._batch.earlier) + index
        if is_on_host and solution and solution.may_overlap(place) and (saved := before.saved):
            with self._moving(index - 1):
                saved.prefetch()
        self._mark(Event.RETAINED_BACKWARD if retains_the_graph() else Event.BACKWARD, index)


def _overwrites_no_activation(replay: Any, args: Sequence[Any]) -> bool:
    changing = (args[position] for position in replay.changing)
    return not any(x.requires_grad or isinstance(x, Parameter) for x in changing)


@torch.compiler.disable
def _backward_prehook(runs: CallExecutor, index: int, waiting: Waiting, _: Any) -> None:
    """Begin a call's backward. Each of its outputs has this hook, and only the first counts."""
    if waiting.backward != (number := backward_number()):
        waiting.backward = number
        runs.begin_backward(index)
