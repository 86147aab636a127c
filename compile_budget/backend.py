"""The two ways in: the "budgeted" backend, and `enable`, which puts it behind "inductor"."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
from collections.abc import Mapping, Sequence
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
from compile_budget.compat.frames import Skipped, listen
from compile_budget.compat.recipes import has_own_chunks, trace_recipes
from compile_budget.config.options import LARGEST_LIMIT, Options
from compile_budget.config.settings import Identity, Settings
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record, failure_record
from compile_budget.diagnostics.reporting import (
    complain,
    is_news,
    log_doubt,
    report,
    report_evaluation,
)
from compile_budget.governor.adoption import adopt_models
from compile_budget.governor.compiling import compile_governed
from compile_budget.ir.sizes import device_of, planned_sizes
from compile_budget.log import append
from compile_budget.partition.choice import Request
from compile_budget.pipeline import plain
from compile_budget.pipeline.attempts import compile_until_it_fits
from compile_budget.pipeline.partitioner import Choose
from compile_budget.planning.quotas import StepLimit
from compile_budget.runtime.growth import checked_for_growth
from compile_budget.runtime.lazy import with_lazy_outputs
from compile_budget.runtime.monitor import Monitor
from compile_budget.runtime.profile import Profile, current_profile
from compile_budget.runtime.profiled_graph import ProfiledGraph
from compile_budget.runtime.requests import note_that_it_fits, planned_limit, request_for
from compile_budget.runtime.window import left_out
from compile_budget.state import state

logger = logging.getLogger(__name__)


def budgeted(module: fx.GraphModule, inputs: Sequence[Any], **arguments: Any) -> Compiled:
    """The entry point that `torch.compile(backend="budgeted")` resolves."""
    return compile_with(settled(arguments, _resolve_arguments), module, inputs)


def _resolve_arguments(arguments: Mapping[str, Any]) -> Settings:
    given = {key: value for key, value in arguments.items() if key != "options"}
    return resolve_settings(given | dict(arguments.get("options") or {}))


def resolve_settings(given: Mapping[str, Any]) -> Settings:
    return Settings.gather(given, inductor_option_names(), torch_budget())


def compile_with(settings: Settings, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    options, tuned = settings_for(models_in_graph() if settings.entries else [], settings)
    return Backend(options, tuned=tuned)(module, inputs)


def settings_for(
    models: Sequence[nn.Module], settings: Settings
) -> tuple[Options, StepLimit | None]:
    found = settings.for_model(_identities(models))
    for level, text in ((logging.INFO, found.note), (logging.WARNING, found.warning)):
        if text and is_news(models, text):
            logger.log(level, "%s", text)
    return found.options, found.tuned


@dataclass(eq=False)
class Backend:
    """Compiles each graph that Dynamo hands it, and remembers what it logged."""

    options: Options
    tuned: StepLimit | None = None
    choose: Choose = plain.choose
    records: list[Record] = field(default_factory=list)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        deferred = defer_outputs(module) if self.options.lazy_outputs else NONE_ASKED_FOR
        capture = capture_of(module, inputs, deferred.note)
        if deferred.obstacle and is_news(capture.owners, deferred.obstacle):
            name = self.options.name or capture.name
            level = logging.INFO if self.options.device_memory else logging.WARNING  # a default
            logger.log(level, "%s: %s", name, messages.not_lazy(deferred.obstacle))
        compiled = self._planned(module, inputs, capture)
        return with_lazy_outputs(compiled, deferred.tails) if deferred.tails else compiled

    def _planned(self, module: fx.GraphModule, inputs: Sequence[Any], capture: Capture) -> Compiled:
        if profile := current_profile():
            with profile.compiling():
                return self._compile_for(profile, module, inputs, capture)
        if self.options.device_memory and not planned_limit(capture, self.options):
            return compile_governed(module, inputs, capture, self.options, self.choose)
        request = request_for(capture, self.options, self.tuned)
        with planned_sizes(request.sizes), left_out():
            return self._compile(module, inputs, request)

    def _compile_for(
        self, profile: Profile, module: fx.GraphModule, inputs: Sequence[Any], capture: Capture
    ) -> Compiled:
        unlimited = self.options.limited_to(LARGEST_LIMIT)
        solvers = profile.solvers or [unlimited.solver]
        request = Request(unlimited, capture, is_lean=True, solvers=solvers)
        request = replace(request, has_outlook=profile.has_outlooks)
        best = compile_until_it_fits(module, inputs, request, self.choose)
        if best.failure:  # Its memory then counts as the step's own.
            logger.warning("%s: %s", request.name, messages.fell_back(best.failure))
        if best.choice is None:
            return best.compiled
        if any(size.node.hint < most for size, most in capture.declared_sizes):
            logger.warning("%s: %s", request.name, messages.BELOW_DECLARED)
        return profile.observed(
            best.compiled, ProfiledGraph(self.options, best.choice, best.outlook)
        )

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], request: Request) -> Compiled:
        options, best = request.options, compile_until_it_fits(module, inputs, request, self.choose)
        if (counted := best.verdict or best.evaluated) and counted.peak <= (
            options.peak_memory or 0
        ):
            note_that_it_fits(request.capture, options)
        if best.failure:
            note = messages.fell_back(best.failure)
            self.records.append(failure_record(request, device_of(inputs).place, note))
            append(options.log_dir, self.records[-1])
            complain(options, request.name, note)
        elif best.verdict:
            self.records.append(report(request, best.verdict, best.tables, best.warnings))
        elif best.evaluated:
            report_evaluation(request, best.evaluated, best.tables, best.warnings)
            return checked_for_growth(best.compiled, request, best.evaluated.peak)
        else:
            return best.compiled
        device = best.verdict.device if best.verdict else device_of(inputs).place
        return Monitor(request, self.records[-1]["graphs"][0], device).around(best.compiled)


class _Limits:
    """Speaks up for a limit while Dynamo traces, and when it would run a frame without us."""

    def has_a_limit(self, backend: Any) -> bool:
        return _limited(backend) is not None

    def is_left_alone(self, backend: Any, code: CodeType) -> bool:
        return has_own_chunks(code) and self.governs(backend)

    def governs(self, backend: Any) -> bool:
        found = _limited(backend)
        return bool(found and found[0].device_memory)

    def found_recipe(self, backend: Any, chunked: str | None) -> None:
        if is_news(running_models()[:1] or [backend], ("recipe", chunked)):
            logger.info("%s", messages.own_chunks(chunked) if chunked else messages.OWN_CHECKPOINTS)

    def skipped(self, backend: Any, frame: Skipped) -> None:
        # Under `plan_step`, what runs uncompiled is measured.
        if current_profile() or not (found := _limited(backend)):
            return
        if found[0].device_memory:  # So it is here, as long as Dynamo has not given up for good.
            if frame.limit and is_news([backend], frame.code):
                logger.warning("%s", messages.left_uncompiled(frame, "device_memory"))
            return
        (options, is_planned), models = found, running_models()
        # Giving up is for good, so it matters under `no_grad` too, if training runs this code.
        may_train = torch.is_grad_enabled() or not is_inductor(backend) or _is_trained(models)
        if (is_planned and not frame.limit) or not may_train:
            return
        message = messages.left_uncompiled(frame)
        name = options.name or (type(models[0]).__name__ if models else frame.code.co_name)
        if is_news([backend], ("uncompiled", frame.limit)):
            tensors = (parameter for model in models for parameter in model.parameters())
            log_doubt(name, options, device_of(tensors).place, [], message)
        elif options.on_miss != "error":
            return
        complain(options, name, message)


def _limited(backend: Any) -> tuple[Options, bool] | None:
    """The options of a `torch.compile` call of ours with a limit, and whether it is a step's."""
    if getattr(backend, "compiler_fn", None) is budgeted:
        settings = settings_of(backend, _resolve_arguments)
    elif state.enabled and is_inductor(backend):
        settings = resolve_settings(state.enabled.given)
    else:
        return None
    models = running_models()
    options, step = settings.for_model(_identities(models if settings.entries else []))[:2]
    for owner in (*models, backend):
        if options in (planned := state.planned_steps.get(owner, ((), None)))[0]:
            step = planned[1].limit
    if step:
        options = options.limited_to(step.peak_memory)
    return (options, step is not None) if options.peak_memory or options.device_memory else None


def _is_trained(models: Sequence[nn.Module]) -> bool:
    return any(parameter.requires_grad for model in models for parameter in model.parameters())


def _identities(models: Sequence[nn.Module]) -> list[Identity]:
    return [Identity(type(model).__name__, fingerprint_of(model)) for model in models]


listen(_Limits())
trace_recipes(_Limits())


class Enabled:
    """In force from the moment it is made. Leaving its `with` block restores what came before."""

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
        self._was_used = True
        return compile_with(resolve_settings(self.given).with_inductor(inductor), module, inputs)

    def governs(self, model: nn.Module) -> bool:
        found = self.settings.for_model(_identities([model] if self.settings.entries else []))
        return found.options.device_memory is not None

    def warn_if_unused(self) -> None:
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
    state.enabled = enabled
    state.stop_governing()
    replace_inductor(enabled.compile if enabled else None)
    if enabled and enabled.settings.may_limit_a_device:
        adopt_models(enabled.governs)


def disable() -> None:
    if state.enabled is not None:
        state.enabled.warn_if_unused()
        _switch_to(None)


@atexit.register
def _warn_at_exit() -> None:
    # A data loader's workers run the script's top level too, and compile nothing.
    if state.enabled is not None and multiprocessing.parent_process() is None:
        state.enabled.warn_if_unused()
