"""The "budgeted" backend of `torch.compile`, and the machinery behind `enable`.

Both resolve the options and hand each Dynamo graph to `Backend`. `enable` does so by taking the
place of the "inductor" backend.
"""

from __future__ import annotations

import atexit
import logging
import multiprocessing
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from compile_budget.capture.frame import Capture, capture_of, models_in_graph, running_models
from compile_budget.capture.signature import fingerprint_of
from compile_budget.capture.tails import NONE_ASKED_FOR, defer_outputs
from compile_budget.codegen.compilers import Compiled, inductor_option_names, torch_budget
from compile_budget.compat.dynamo import is_inductor, replace_inductor, settings_of, settled
from compile_budget.compat.frames import Skipped, listening
from compile_budget.compat.user_checkpoints import has_own_chunks, tracing_user_checkpoints
from compile_budget.config.options import Options
from compile_budget.config.settings import SAVED_SETTINGS, Identity, Settings
from compile_budget.device.meter import gpus
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record
from compile_budget.diagnostics.reporting import complain, is_first_report, log_doubt
from compile_budget.errors import BudgetError, UsageError
from compile_budget.integrations.adoption import (
    adopt_models,
    cover_evaluations,
    has_adopted,
    is_implicit_compile,
)
from compile_budget.integrations.kinds import BlockKind
from compile_budget.integrations.model import affordable_logits
from compile_budget.ir.sizes import device_of
from compile_budget.partition.choice import Request
from compile_budget.pipeline import plain
from compile_budget.pipeline.attempts import compile_until_it_fits
from compile_budget.pipeline.partitioner import Choose
from compile_budget.planning.quotas import StepLimit
from compile_budget.runtime.lazy_guard import filled_afterwards
from compile_budget.runtime.lazy_tails import with_lazy_outputs
from compile_budget.state import state
from compile_budget.step import profile
from compile_budget.step.dispatch import CompiledGraph
from compile_budget.step.limits import limit_of
from compile_budget.step.plan_table import PlanTable

logger = logging.getLogger(__name__)


def __getattr__(name: str) -> Any:
    """Return the backend when `torch.compile(backend="budgeted")` looks up its entry point.

    Code that it compiles needs our Dynamo hooks from then on, so they are never removed.
    """
    if name != "budgeted":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _hooks.are_permanent = True
    _hooks.install()
    return _budgeted


def _budgeted(module: fx.GraphModule, inputs: Sequence[Any], **arguments: Any) -> Compiled:
    return compile_with(settled(arguments, _resolve_arguments), module, inputs)


# A pickled model then refers to the entry point, so loading it installs the hooks.
_budgeted.__name__ = _budgeted.__qualname__ = "budgeted"


def _resolve_arguments(arguments: Mapping[str, Any]) -> Settings:
    """Return the settings of a `torch.compile` call. Released pickles name this function."""
    if SAVED_SETTINGS in arguments:
        return Settings.from_data(arguments[SAVED_SETTINGS])
    given = {key: value for key, value in arguments.items() if key != "options"}
    return resolve_settings(given | dict(arguments.get("options") or {}))


def resolve_settings(given: Mapping[str, Any]) -> Settings:
    """Return the settings from these options, the environment and `compile_budget.toml`."""
    return Settings.gather(given, inductor_option_names(), torch_budget())


def compile_with(settings: Settings, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    """Compile a Dynamo graph with the options that `settings` has for the graph's model."""
    options, tuned = settings_for(models_in_graph() if settings.entries else [], settings)
    return Backend(options, tuned=tuned)(module, inputs)


def settings_for(
    models: Sequence[nn.Module], settings: Settings
) -> tuple[Options, StepLimit | None]:
    """Return the options and any tuned step limit for these models, given outermost first.

    A note or warning about the tuned file is logged once for each model.
    """
    found = settings.for_model(_identities(models))
    for level, text in ((logging.INFO, found.note), (logging.WARNING, found.warning)):
        if text and is_first_report(models, text):
            logger.log(level, "%s", text)
    return found.options, found.tuned


@dataclass(eq=False)
class Backend:
    """A Dynamo backend with fixed options, which keeps the plan table of each graph it compiles."""

    options: Options
    tuned: StepLimit | None = None
    choose: Choose = plain.choose
    tables: list[PlanTable] = field(default_factory=list)

    @property
    def records(self) -> list[Record]:
        """Return the log's rows of each graph's last plan."""
        return [record for table in self.tables for record in table.records]

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        deferred = NONE_ASKED_FOR
        if self.options.lazy_outputs:
            deferred = defer_outputs(module, _max_non_lazy_elements(self.options, inputs))
        capture = capture_of(module, inputs, deferred.note)
        if deferred.obstacle and is_first_report(capture.owners, deferred.obstacle):
            name = self.options.name or capture.name
            level = logging.INFO if self.options.device_memory else logging.WARNING  # on by default
            logger.log(level, "%s: %s", name, messages.not_lazy(deferred.obstacle))
        hidden = sum(tail.results for tail in deferred.tails.values())
        compiled = self._compile_planned(module, inputs, capture, hidden)
        if deferred.tails:
            return with_lazy_outputs(compiled, deferred.tails, is_implicit_compile())
        return compiled

    def _compile_planned(
        self, module: fx.GraphModule, inputs: Sequence[Any], capture: Capture, hidden: int
    ) -> Compiled:
        """Return the graph's planned callable. The script never sees its last `hidden` outputs."""
        options = self.options
        step = None if profile.current.get() else _planned_step(capture, options) or self.tuned
        if step:
            options = options.limited_to(step.peak_memory)
        elif options.device_memory and _is_bookkeeping(capture, inputs):
            unlimited = replace(options, device_memory=None, activation_memory_budget=1.0)
            return compile_until_it_fits(
                module, inputs, Request(unlimited, capture), self.choose
            ).compiled
        graph = CompiledGraph(module, inputs, capture, options, step)
        if is_implicit_compile():
            graph.run_as_in_eager(inputs, hidden)
        if not graph.table.runners:
            graph.compile_the_first(inputs, capture, self.choose)
        # Record it only after compiling, during which Dynamo may restart with another graph.
        self.tables.append(graph.table)
        if step and graph.table.trains and not step.covers(capture.signature):
            is_larger = step.quota_for(capture.signature) is not None
            warning = messages.step_changed(is_larger, is_tuned=step is self.tuned)
            if is_first_report(capture.owners, warning):
                logger.warning("%s: %s", graph.table.name, warning)
        if options.device_memory and graph.table.trains:
            cover_evaluations(options)
        return lambda *args: graph(*args)


def _max_non_lazy_elements(options: Options, inputs: Sequence[Any]) -> int:
    """Return the number of elements up to which an output is not lazy, as there is room for it."""
    if not options.device_memory or profile.current.get():
        return 0
    return affordable_logits(limit_of(device_of(inputs)).room_under(options))


def _planned_step(capture: Capture, options: Options) -> StepLimit | None:
    """Return the step limit that `plan_step` found for this graph under these options, if any."""
    plans = [state.planned_steps[owner] for owner in capture.owners if owner in state.planned_steps]
    # Dynamo shares code between models of one class, so a graph that is compiled for another
    # instance also runs for the planned one.
    plans += [plan for plan in state.planned_steps.values() if plan[1].quota_for(capture.signature)]
    return next((step for profiled, step in plans if options in profiled), None)


def _is_bookkeeping(capture: Capture, inputs: Sequence[Any]) -> bool:
    """Return whether a graph runs on the CPU beside a model on a GPU, as a counter update does."""
    is_on_a_gpu = torch.cuda.is_initialized() and any(map(torch.cuda.memory_allocated, gpus()))
    return device_of(inputs).is_host and is_on_a_gpu and not capture.parameters


class _DynamoListener:
    """Answers Dynamo's hooks for compiles that have a limit, and reports frames left uncompiled.

    It implements the listener protocols of `compat/frames.py` and `compat/user_checkpoints.py`.
    """

    def may_compile_again(self, backend: Any, code: CodeType, guard: str | None) -> bool:
        if _limit_options_of(backend) is None or (guard and is_implicit_compile()):
            return False
        if guard and is_first_report([backend], ("again", code)):
            logger.warning("%s", messages.compiled_again_and_again(code, guard))
        return True

    def goes_on_after(self, error: Exception, code: CodeType) -> bool:
        cause = getattr(error, "inner_exception", error)
        if not is_implicit_compile() or isinstance(
            cause, (UsageError, BudgetError, torch.OutOfMemoryError)
        ):
            return False
        logger.debug("Compiling %s failed.", code.co_name, exc_info=True)
        frame = Skipped(code, messages.cause_of(cause))
        logger.warning("%s", messages.left_uncompiled(frame, "device_memory"))
        return True

    def is_left_alone(self, backend: Any, code: CodeType) -> bool:
        return has_own_chunks(code) and self.governs(backend)

    def governs(self, backend: Any) -> bool:
        """Return whether this backend traces a block, or compiles under `device_memory`."""
        if isinstance(getattr(getattr(backend, "compiler_fn", None), "__self__", None), BlockKind):
            return True
        found = _limit_options_of(backend)
        return bool(found and found[0].device_memory)

    def found_checkpoint(self, backend: Any, chunked: str | None) -> None:
        if is_first_report(running_models()[:1] or [backend], ("recipe", chunked)):
            logger.info("%s", messages.own_chunks(chunked) if chunked else messages.OWN_CHECKPOINTS)

    def skipped(self, backend: Any, frame: Skipped) -> None:
        # Under `plan_step`, what runs uncompiled is measured.
        if profile.current.get() or not (found := _limit_options_of(backend)):
            return
        # It is under `device_memory` too, so only a frame that Dynamo gives up on gets a warning.
        if found[0].device_memory:
            if frame.limit and is_first_report([backend], frame.code):
                logger.warning("%s", messages.left_uncompiled(frame, "device_memory"))
            return
        (options, is_planned), models = found, running_models()
        # Dynamo gives up permanently, so it matters under `no_grad` too if training runs this code.
        may_train = torch.is_grad_enabled() or not is_inductor(backend) or _is_trained(models)
        if (is_planned and not frame.limit) or not may_train:
            return
        message = messages.left_uncompiled(frame)
        name = options.name or (type(models[0]).__name__ if models else frame.code.co_name)
        if is_first_report([backend], ("uncompiled", frame.limit)):
            tensors = (parameter for model in models for parameter in model.parameters())
            log_doubt(name, options, device_of(tensors).place, [], message)
        elif options.on_miss != "error":
            return
        complain(options, name, message)


def _limit_options_of(backend: Any) -> tuple[Options, bool] | None:
    """Return a `torch.compile` call's options, and whether their limit is for a planned step.

    Return None if the call is not ours, or has neither `peak_memory` nor `device_memory`.
    """
    if getattr(backend, "compiler_fn", None) is _budgeted:
        settings = settings_of(backend, _resolve_arguments)
    elif state.enabled and is_inductor(backend):
        settings = resolve_settings(state.enabled.given)
    else:
        return None
    models = running_models()
    options, step = settings.for_model(_identities(models if settings.entries else []))[:2]
    for owner in (*models, backend):
        if options in (planned := state.planned_steps.get(owner, ((), None)))[0]:
            step = planned[1]
    if step:
        options = options.limited_to(step.peak_memory)
    return (options, step is not None) if options.peak_memory or options.device_memory else None


def _is_trained(models: Sequence[nn.Module]) -> bool:
    return any(parameter.requires_grad for model in models for parameter in model.parameters())


def _identities(models: Sequence[nn.Module]) -> list[Identity]:
    return [Identity(type(model).__name__, fingerprint_of(model)) for model in models]


class _DynamoHooks:
    """The hooks that we install in Dynamo's frame conversion and its tracing of checkpoints."""

    def __init__(self) -> None:
        self.are_permanent = False
        self._stack: ExitStack | None = None

    def install(self) -> None:
        if self._stack is None:
            self._stack = ExitStack()
            self._stack.enter_context(listening(_DynamoListener()))
            self._stack.enter_context(tracing_user_checkpoints(_DynamoListener()))

    def remove(self) -> None:
        if self._stack and not self.are_permanent:
            self._stack.close()
            self._stack = None


_hooks = _DynamoHooks()


class Enabled:
    """The context manager that `enable` returns, which is in force as soon as it is created.

    Leaving its `with` block restores what was in force before.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self.settings = given, resolve_settings(given)
        self._before, self._was_used = state.enabled, False
        _switch_to(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.warn_if_unused()
        _switch_to(self._before)

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], inductor: Mapping[str, Any]
    ) -> Compiled:
        """Compile a graph in Inductor's place. `inductor` holds the call's Inductor options."""
        self._was_used = True
        return compile_with(resolve_settings(self.given).with_inductor(inductor), module, inputs)

    def options_for(self, model: nn.Module) -> Options | None:
        """Return the model's options if they set `device_memory`, and otherwise None."""
        options, _ = settings_for([model] if self.settings.entries else [], self.settings)
        return options if options.device_memory else None

    def warn_if_unused(self) -> None:
        self._was_used |= has_adopted()
        if not self._was_used and self.settings.options.device_memory:
            logger.warning(
                "Nothing was compiled while enable() was in force, so device_memory had no effect. "
                "It waits for a call of a module that has parameters to train."
            )
        elif not self._was_used:
            logger.warning(
                "Nothing was compiled while enable() was in force, so its options had no effect. "
                "torch.compile waits for a model's first call: train before undoing enable(). "
                "With Hugging Face Trainer, set torch_compile=True."
            )


def _switch_to(enabled: Enabled | None) -> None:
    """Remove the current hooks and install those of `enabled`. None switches `enable` off."""
    state.enabled = enabled
    with nullcontext() if enabled else filled_afterwards():
        state.stop()
    (_hooks.install if enabled else _hooks.remove)()
    replace_inductor(enabled.compile if enabled else None)
    if enabled and enabled.settings.may_limit_a_device:
        adopt_models(enabled.options_for)


def disable() -> None:
    if state.enabled is not None:
        state.enabled.warn_if_unused()
        _switch_to(None)


@atexit.register
def _warn_at_exit() -> None:
    # A data loader's workers run the script's top level too, and compile nothing.
    if state.enabled is not None and multiprocessing.parent_process() is None:
        state.enabled.warn_if_unused()
