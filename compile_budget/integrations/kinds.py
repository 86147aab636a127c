"""Trace and run the blocks of one kind, which are those that can share compiled code.

Each trace has a plan table of the ways to run it. Calls that match no trace run in eager, and have
a table of their own.
"""

from __future__ import annotations

import functools
import itertools
import logging
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from compile_budget.capture.frame import capture_of
from compile_budget.capture.outputs import outputs_of
from compile_budget.compat.distributed import collectives_so_far
from compile_budget.compat.dynamo import (
    BLOCK_SETTINGS,
    failing_guard,
    has_compiled_code,
    without_dynamos_advice,
)
from compile_budget.compat.private import (
    dynamo_config,
    maybe_mark_dynamic,
    run_compiled_only,
    tree_leaves,
)
from compile_budget.config.options import Options
from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.integrations import untraced
from compile_budget.ir.formulas import Size
from compile_budget.ir.hazards import Hazard
from compile_budget.ir.sizes import gradient_bytes
from compile_budget.runtime.watched import Checksum
from compile_budget.scratch.workspace import MAX_PLANNING_TRIAL_BYTES
from compile_budget.step import profile
from compile_budget.step.controller import controller_of
from compile_budget.step.dispatch import Tables, table_of
from compile_budget.step.eager_row import (
    eager_runner,
    has_foreign_ops,
    has_unbacked_sizes,
    may_compile_later,
    small_buffers,
)
from compile_budget.step.plan_table import PlanTable, Runner
from compile_budget.step.recompute import Replay, Saved
from compile_budget.step.row_chooser import UnsuitablePlan
from compile_budget.step.running import Invocation
from compile_budget.step.starting import Start

logger = logging.getLogger(__name__)
# Training, evaluation, a last smaller batch and one without padding each need a trace, so the first
# six are taken on demand. A further one must be needed to fit, or pay for itself: untraced calls
# must have lost the seconds that a trace is assumed to cost. The maximum ends the tracing of a
# block whose guards keep failing. Higher counts spend time on tracing, and lower ones in eager.
_TRACES_ON_DEMAND, _MAX_TRACES, _ASSUMED_TRACE_SECONDS = 6, 32, 20.0
_NOT_TRACED = object()
_kind_numbers = itertools.count()


class BlockCall(NamedTuple):
    """One call of a block by its model, without the arguments."""

    model: nn.Module
    block: nn.Module
    forward: Callable[..., Any]
    name: str
    start: Callable[[], Start]
    alike: Sequence[str] = ()  # the names of the later blocks of its kind
    has_a_length: bool = False  # The batch has a sequence length, which may vary.
    may_be_chained: bool = False  # It may be run again to recompute the next block's input.
    is_checkpointed: bool = False  # by the script
    is_in_a_checkpoint: bool = False  # That checkpoint must not see what the block saves.
    skips_tracing: bool = False  # It trains nothing and plainly fits, so a trace would not pay.
    source: str | None = None  # for generated code, the script's line that stands for it
    activation: torch.Tensor | None = None  # its first floating-point argument


class _TracingState(threading.local):
    """The block call that this thread is running, and the contexts of its trace."""

    call: BlockCall | None = None
    tracing: ExitStack | None = None  # It is closed as soon as the traced graph starts to run.


_current = _TracingState()


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the block while Dynamo traces. Run uncompiled, it only returns `_NOT_TRACED`."""
    return self.forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else _NOT_TRACED


class _BlockTrace(NamedTuple):
    """One trace: a copy of `_forward`, and a wrapper that runs its code but never compiles.

    Each trace has its own function, or a later and more general one would take all calls.
    """

    function: Any
    cached: Callable[..., Any]


@dataclass(eq=False)
class BlockKind:
    """The traces and plan tables that all blocks of one kind share."""

    name: str  # of the model
    label: str  # of the kind, such as its class name
    count: int  # of its blocks in the model
    options: Options
    device: Device
    has_patterns: bool = False  # `save` or `recompute` names a part of it.
    _number: int = field(default_factory=lambda: next(_kind_numbers))
    _traces: list[_BlockTrace] = field(default_factory=list)
    _untraced: dict[bool, PlanTable] = field(default_factory=dict)  # by whether gradients are on
    _why_untraceable: dict[bool, str] = field(default_factory=dict)
    _wants_a_trace: bool = False
    _has_collectives: bool = False

    def call(self, call: BlockCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a block through a trace, or else untraced, and return its output."""
        tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        activation = next((x for x in tensors if x.is_floating_point()), None)
        before, _current.call = _current.call, call._replace(activation=activation)
        try:
            while (result := self._run_traced(args, kwargs)) is _NOT_TRACED:
                try:
                    return self._run_untraced(call._replace(activation=activation), args, kwargs)
                except UnsuitablePlan:
                    self._wants_a_trace = True
            return result
        finally:
            _current.call = before

    def _run_traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the call through a matching trace, or a new one if due. Else return `_NOT_TRACED`."""
        call = _current.call
        assert call is not None
        trains = torch.is_grad_enabled()
        if trains in self._why_untraceable and not self._traces:
            return _NOT_TRACED
        given = call.activation
        is_first = self.count > 1 and args and args[0] is given and not given.requires_grad
        if trains and is_first and any(x.requires_grad for x in call.block.parameters()):
            # The first block can then share the others' trace, at the cost of one unused gradient.
            args = args[0].detach().requires_grad_(), *args[1:]
            _current.call = call._replace(activation=args[0])
        for trace in self._traces:
            if (result := trace.cached(call.block, *args, **kwargs)) is not _NOT_TRACED:
                return result
        self._traces = [x for x in self._traces if has_compiled_code(x.function.__code__)]
        is_due = self._wants_a_trace or (
            len(self._traces) < _TRACES_ON_DEMAND and not call.skips_tracing
        )
        if not (
            is_due or call.skips_tracing or trains in {*self._untraced, *self._why_untraceable}
        ):
            variables = {"self": call.block, "args": tuple(args), "kwargs": dict(kwargs)}
            guard = failing_guard(self._traces[-1].function.__code__, variables)
            self._log_why_untraced(messages.guard_keeps_failing(guard))
        if not (is_due and self._may_be_traced(trains)):
            return _NOT_TRACED
        self._wants_a_trace = False
        return self._trace(call, args, kwargs)

    def _may_be_traced(self, trains: bool) -> bool:
        return trains not in self._why_untraceable and len(self._traces) < _MAX_TRACES

    def _trace(self, call: BlockCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace the block as one graph and run it. Return `_NOT_TRACED` if it cannot be traced."""
        # Dynamo remembers by a function's name which of its sizes have changed.
        code = _forward.__code__.replace(co_name=f"block_{self._number}")
        function = types.FunctionType(code, globals())
        self._traces.append(_BlockTrace(function, run_compiled_only(function)))
        compiled = torch.compile(function, backend=self.compile, fullgraph=True)
        values = tree_leaves((args, kwargs)) if call.has_a_length else ()
        _current.tracing = tracing = ExitStack()
        try:
            what = f"{self.name}: tracing {self.label}"
            tracing.enter_context(controller_of(self.device).compiling(what, is_brief=True))
            tracing.enter_context(dynamo_config.patch(BLOCK_SETTINGS))
            tracing.enter_context(with_dynamic_lengths(values))
            tracing.enter_context(without_dynamos_advice())
            return compiled(call.block, *args, **kwargs)
        except Exception as error:
            # If tracing failed, the block runs untraced, and raises again if the error is its own.
            if _current.tracing is not tracing:
                raise
            logger.debug("Tracing %s failed.", self.label, exc_info=True)
            self._traces.pop()
            self._why_untraceable[torch.is_grad_enabled()] = messages.with_its_line(error)
        finally:
            _current.tracing = None
            tracing.close()
        self._log_why_untraced(self._why_untraceable[torch.is_grad_enabled()])
        return _NOT_TRACED

    def _log_why_untraced(self, cause: str) -> None:
        text = f"{self.name}: {messages.not_traced(self.label, cause, self.has_patterns)}"
        logger.log(logging.WARNING if self.has_patterns else logging.INFO, "%s", text)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Serve as a block's Dynamo backend: return a callable that runs it under the controller.

        Nothing is compiled yet, as running in eager, with or without a checkpoint, may be enough.
        """
        call = _current.call
        assert call is not None
        if has_unbacked_sizes(module):
            raise NotImplementedError("a size or a number in it depends on the data")
        for node in module.graph.nodes if call.source else ():
            node.meta |= {"stack_trace": call.source, "nn_module_stack": {}}
        capture = capture_of(module, inputs, "a block returns what it computes", call.model)
        capture = replace(
            capture,
            name=self.label,
            step_name=self.name,
            names=replace(capture.names, root_path=call.name),
            likely_calls=self.count,
            is_part=True,
            is_block=True,
        )
        table = replace(
            table_of(module, inputs, capture, self.options),
            label=self.label,
            kind=self,
            is_block=True,
        )
        needs_a_trial = self._add_eager_row(table, module, inputs, call)
        tables = Tables(table)

        def run(*args: Any) -> Any:
            nonlocal needs_a_trial
            now = _current.call
            assert now is not None
            if tracing := _current.tracing:
                _current.tracing = None
                tracing.close()
            inspect = functools.partial(_verify_replay, table) if needs_a_trial else None
            needs_a_trial = False

            def in_table(table: PlanTable, size: Size) -> Any:
                return self._run_in_controller(
                    Invocation(table, size, args, None, inspect=inspect), now
                )

            return tables.call(args, in_table)

        return run

    def _add_eager_row(
        self, table: PlanTable, module: fx.GraphModule, inputs: Sequence[Any], call: BlockCall
    ) -> bool:
        """Add the row that runs the graph in eager. Return whether a replay must be tested first.

        That is so if the graph has ops that may give other results when they run again.
        """
        table.outputs = outputs_of(module)
        table.replay = None if self.has_patterns else Replay(small_buffers(table, inputs))
        if (runner := eager_runner(table, inputs, self._trial_bytes(call))) is None:
            return True
        estimate: Any = runner.estimate
        table.can_compile = may_compile_later(table, estimate)
        table.prefers_eager = bool(table.outputs.intermediates)
        if not (self.has_patterns and table.can_compile):
            table.replay = runner.replay
            table.add(runner)
        if Hazard.COLLECTIVE in estimate.hazards:
            self._has_collectives = True
            _match_other_ranks(table, call)
        return has_foreign_ops(table, estimate) and not self._has_collectives

    def _trial_bytes(self, call: BlockCall) -> int:
        """Return the bytes that a trial run of a kernel may allocate.

        The call itself is sure to need twice its input, so a trial of that size is safe.
        """
        return min(
            2 * call.activation.nbytes if call.activation is not None else 0,
            MAX_PLANNING_TRIAL_BYTES,
        )

    def _run_untraced(self, call: BlockCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the block's own `forward` under the controller, and inspect the first such call."""
        trains = torch.is_grad_enabled()
        is_first = trains not in self._untraced
        table = self._untraced[trains] = self._untraced.get(trains) or self._untraced_table(call)
        table.ask_for_a_trace = _ask_for_a_trace if self._may_be_traced(trains) else None
        # Trace once untraced calls have lost as much as that costs, and double the wait each time.
        if table.lost_seconds > table.patience * _ASSUMED_TRACE_SECONDS:
            table.lost_seconds, table.patience, self._wants_a_trace = 0.0, 2 * table.patience, True
        invocation = untraced.invocation_of(
            table, call.block, call.forward, args, kwargs, call.activation
        )
        if is_first:
            collectives = collectives_so_far()
            buffers = [(x, Checksum(x)) for x in untraced.large_buffers(call.block) if trains]

            def inspect(saved: Saved) -> None:
                untraced.guess_its_costs(table, invocation.size, saved, call.block, call.activation)
                self._has_collectives |= collectives_so_far() != collectives
                if self._has_collectives:
                    _match_other_ranks(table, call)
                elif not all(before.matches(buffer) for buffer, before in buffers):
                    _never_replay(table)
                elif not untraced.has_inner_hooks(call.block):  # Those would see the extra call.
                    _verify_replay(table, saved)

            invocation = invocation._replace(inspect=inspect)
        return self._run_in_controller(invocation, call)

    def _untraced_table(self, call: BlockCall) -> PlanTable:
        trains = torch.is_grad_enabled()
        table = PlanTable(self.name, self.label, self, self.options, self.device, is_block=True)
        table.trains, table.gradient_bytes = trains, gradient_bytes(call.block.parameters())
        is_saved = self.has_patterns and self.options.save
        table.add(Runner(None, None, None if is_saved else Replay(stops_early=True), is_eager=True))
        return table

    def _run_in_controller(self, invocation: Invocation, call: BlockCall) -> Any:
        """Complete the invocation from `call`, and have the device's controller run it."""
        if whole_step := profile.current.get():
            whole_step.owners[invocation.table] = [call.model]
        places = (place for place, x in enumerate(invocation.args) if x is call.activation)
        invocation = invocation._replace(
            place=call.name,
            module=call.name,
            alike=call.alike,
            activation=next(places, None) if call.activation is not None else None,
            may_be_chained=call.may_be_chained,
            must_be_held=call.is_in_a_checkpoint,
        )
        return controller_of(self.device).call(invocation, call.start)


def _ask_for_a_trace() -> None:
    raise UnsuitablePlan


def _verify_replay(table: PlanTable, saved: Saved) -> None:
    """Replay the forward once, and forbid recomputing it unless the results are the same.

    A block with a generator or other state of its own would otherwise get wrong gradients.
    """
    if not (saved.can_replay and saved.repeats_itself()):
        _never_replay(table)


def _never_replay(table: PlanTable) -> None:
    logger.warning("%s: %s", table.name, messages.not_repeatable(table.label))
    table.replay_as(None)


def _match_other_ranks(table: PlanTable, call: BlockCall) -> None:
    """Recompute a block that has collectives only if the script checkpoints it, and then in full.

    Each rank chooses its rows alone, but all must run the same collectives.
    """
    replay = table.runners[0].replay if table.runners and call.is_checkpointed else None
    table.must_checkpoint, table.can_compile = replay is not None, not table.runners
    table.replay_as(replay and replay._replace(stops_early=False))


@contextmanager
def with_dynamic_lengths(values: Sequence[Any]) -> Iterator[None]:
    """Mark the dimensions of these tensors that may be a sequence length as dynamic, temporarily.

    Otherwise Dynamo would first trace the block for this one length.
    """
    tensors = [x for x in values if type(x) is torch.Tensor and x.layout is torch.strided]
    lengths = (max(x.shape[:-1]) for x in tensors if x.is_floating_point() and x.ndim == 3)
    flat = (len(x) for x in tensors if x.is_floating_point() and x.ndim == 2)
    # Shifted labels are shorter by one. Without any length, the huge default marks nothing.
    shortest = min(lengths, default=next(flat, 1 << 60)) - 1
    before = [dict(vars(x)) for x in tensors]
    for tensor in tensors:
        has_a_width = tensor.is_floating_point() and tensor.ndim <= 3
        for axis, size in enumerate(tensor.shape[:-1] if has_a_width else tensor.shape):
            if size >= max(shortest, 2):  # Dynamo always specializes sizes 0 and 1.
                maybe_mark_dynamic(tensor, axis)
    try:
        yield
    finally:
        for tensor, attributes in zip(tensors, before, strict=True):
            vars(tensor).clear()
            vars(tensor).update(attributes)
