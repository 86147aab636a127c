"""Implement `compile-budget check`, which tests that gradients are right and the limit holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from compile_budget.backend import Backend, resolve_settings, settings_for
from compile_budget.codegen.compilers import stock_backend
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import Options
from compile_budget.errors import UsageError
from compile_budget.log import Row
from compile_budget.step.plan_step import plan_step
from compile_budget.tools.bench.compiling import compiled, plain_backend
from compile_budget.tools.bench.gradients import MAX_TOLERANCE, GradientChecker
from compile_budget.tools.bench.measure import step_peak
from compile_budget.tools.bench.workloads import Workload
from compile_budget.tools.resident import device_limit, room_for_a_step
from compile_budget.units import format_bytes


@dataclass(frozen=True)
class TrainingSetup:
    """The way in which the user's training script compiles and plans its model."""

    per_block: bool = False
    whole_step: bool = False
    stock: bool = False  # Check PyTorch's own budget in place of this backend.


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the sentence to print for it."""

    passed: bool
    text: str


def check(
    workload: Workload, given: Mapping[str, Any], training_setup: TrainingSetup
) -> Iterator[Finding]:
    """Compile and run the workload, and yield findings on its gradients and its peak.

    `given` holds the backend options from the command line, which outrank environment variables and
    the tuned file.
    """
    model = workload.model
    options, tuned = settings_for([model], resolve_settings(given))
    if options.device_memory and not training_setup.stock:
        room = room_for_a_step(workload, device_limit(workload, options))
        options, training_setup = (
            options.limited_to(max(room, 1)),
            replace(training_setup, whole_step=True),
        )
    backend: Any = Backend(options, tuned=tuned)
    if training_setup.stock:
        if (
            options.activation_memory_budget is None
            or training_setup.whole_step
            or "solver" in given
        ):
            raise UsageError("--stock checks PyTorch's own budget, which takes only a --budget.")
        backend = stock_backend(options.activation_memory_budget, options.compiler)
    if training_setup.whole_step and options.peak_memory is None:
        raise UsageError("--whole-step spreads a limit over the step. Give --peak-memory too.")

    checker = GradientChecker(workload, options.compiler)
    with many_variants():
        forward = compiled(model, backend, training_setup.per_block)
        plain = compiled(model, plain_backend(options.compiler), training_setup.per_block)
        reference = checker.find_reference(training_setup.per_block, plain)
        if training_setup.whole_step:
            plan_step(lambda: workload.step(forward), options.peak_memory)
        verdict = checker.judge("budgeted", forward, checker.check.run(forward))
        yield _gradient_finding(verdict, reference.name, min(reference.tolerance, MAX_TOLERANCE))
        if not training_setup.stock and not backend.records:
            yield Finding(False, "No graph was planned: Dynamo ran the whole model uncompiled.")
        yield _memory_finding(step_peak(workload, forward), options)


def _gradient_finding(verdict: Row, reference: str, tolerance: float) -> Finding:
    if verdict["gradient_check"] == "ok":
        return Finding(
            True,
            f"Loss, gradients and buffers match {reference}'s. The worst differs by "
            f"{verdict['gradient_error']:.2g} of its norm; the tolerance is {tolerance:.2g}.",
        )
    return Finding(False, verdict["error"])


def _memory_finding(peak: int, options: Options) -> Finding:
    measured, limit = f"The measured peak is {format_bytes(peak)}", options.peak_memory
    if limit is None:
        return Finding(True, f"{measured}. A share sets no limit in bytes to hold it against.")
    if peak <= limit:
        return Finding(True, f"{measured}, within the limit of {format_bytes(limit)}.")
    return Finding(False, f"{measured}, over the limit of {format_bytes(limit)}.")
