"""Log a compiled graph, and say what its user should know about it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from compile_budget.capture.frame import Capture
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record, record_of, step_row
from compile_budget.errors import BudgetError
from compile_budget.log import new_id
from compile_budget.log.appending import append
from compile_budget.partition.choice import Request
from compile_budget.passes.rules import matches
from compile_budget.state import state
from compile_budget.verify.evaluated import EvaluationVerdict
from compile_budget.verify.verdict import Verdict

logger, _package = logging.getLogger(__name__), logging.getLogger("compile_budget")


class _UnlessHandled(logging.Handler):
    """A handler that prints only while the application has none that would print the same line."""

    def emit(self, record: logging.LogRecord) -> None:
        if _package.handlers == [self] and not (_package.propagate and logging.root.handlers):
            label = "" if record.levelno < logging.WARNING else "warning: "
            print(f"[compile_budget] {label}{record.getMessage()}", file=sys.stderr)


_package.setLevel(_package.level or logging.INFO)
_package.addHandler(_UnlessHandled())


@contextmanager
def quiet() -> Iterator[None]:
    """Log only warnings in the block, for commands whose own tables replace the summaries."""
    level = _package.level
    _package.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        _package.setLevel(level)


def complain(options: Options, name: str, message: str) -> None:
    """Raise `BudgetError` with the message if `on_miss` is "error", and otherwise log a warning."""
    if options.on_miss == "error":
        raise BudgetError(f"{name}: {message}")
    logger.warning("%s: %s", name, message)


def log_doubt(
    name: str, options: Options, device: torch.device, graph_ids: Sequence[str], note: str
) -> None:
    """Append a `steps` row that says, in `note`, why the limit may not hold for these graphs."""
    row = step_row(name, options, device, new_id())
    append(
        options.log_dir, {"steps": [row | {"fits": False, "graph_ids": graph_ids, "note": note}]}
    )


def is_first_report(owners: Sequence[object], topic: object) -> bool:
    """Return whether `topic` is new to all of `owners`, and record it for each of them.

    This lets a message appear once for a model, however many graphs it has.
    """
    told = [state.told.setdefault(owner, []) for owner in owners]
    was_told = any(topic in each for each in told)
    for each in told:
        each += [] if topic in each else [topic]
    return not was_told


def report(request: Request, verdict: Verdict, tables: Record, told: Sequence[str]) -> Record:
    """Log a compiled graph, warn or raise if it misses its limit, and return its record.

    `told` holds the warnings that compiling has already given, which are only recorded here.
    """
    options = request.options
    unsure = _why_unsure(verdict) if options.peak_memory else None
    blind_spots = [*_blind_spots(request, verdict)] if options.peak_memory else []
    record = record_of(
        tables, request, unsure if request.step_fits else messages.STEP_OVER, [*told, *blind_spots]
    )
    record = warn_of_idle_settings(request, verdict, record)
    is_missed = not verdict.fits and request.step_fits
    record = publish(record, options, is_missed, request.capture.parameter_bytes)
    if unsure and verdict.fits:
        complain(options, request.name, unsure)
    for warning in blind_spots:
        logger.warning("%s: %s", request.name, warning)
    return record


def _why_unsure(count: Verdict | EvaluationVerdict) -> str | None:
    if count.why_uncounted:
        return messages.uncounted(count.why_uncounted)
    if count.kernels_without_room:
        return messages.no_room_to_try(count.kernels_without_room)
    return None


def _with_warnings(record: Record, warnings: Sequence[str]) -> Record:
    (graph,) = record["graphs"]
    return record | {"graphs": [graph | {"warnings": [*graph["warnings"], *warnings]}]}


def warn_of_idle_settings(request: Request, verdict: Verdict, record: Record) -> Record:
    """Warn of patterns or a `host_memory` with no effect, and return `record` with the warnings."""
    warnings = [*_unmatched_patterns(request.options, request.capture, record)]
    for warning in warnings:
        logger.warning("%s", warning)
    if request.options.host_memory and not device_at(verdict.device).link:
        warnings.append(messages.no_link(str(verdict.device)))
        if is_first_report(request.capture.owners, "host_memory"):
            logger.warning("%s: %s", request.name, warnings[-1])
    return _with_warnings(record, warnings)


def report_evaluation(
    request: Request, evaluated: EvaluationVerdict, tables: Record, told: Sequence[str]
) -> None:
    """Log a graph without gradients, and warn or raise if it misses its limit."""
    options = request.options
    unsure = _why_unsure(evaluated)
    # Under a limit on the whole step, that step was measured.
    if options.peak_memory and request.step_id is None and evaluated.untried_kernels:
        told = [*told, messages.unknown_scratch(evaluated.untried_kernels)]
        logger.warning("%s: %s", request.name, told[-1])
    # If grad mode is on, this is a frozen part of a training step, whose other graphs report.
    is_part = options.peak_memory and request.capture.is_part and not torch.is_grad_enabled()
    doubt = messages.SEVERAL_WITHOUT_GRADIENTS if is_part else None
    record = record_of(tables, request, unsure or doubt, told)
    miss = None if evaluated.fits else messages.evaluation_miss(record, evaluated.returned_bytes)
    record["evaluations"][0]["warnings"] += [miss] if miss else []
    append(options.log_dir, record)
    if record["tiles"]:
        logger.info("%s", messages.evaluation_summary(record))
    if problem := miss or unsure:
        complain(options, request.name, problem)
    elif doubt and (
        is_first_report(request.capture.owners, (options, doubt)) or options.on_miss == "error"
    ):
        complain(options, request.name, doubt)


def _blind_spots(request: Request, verdict: Verdict) -> Iterator[str]:
    """Yield warnings about memory that the plan cannot see or control."""
    # The extra outputs and their gradients could explain a miss of up to twice their size.
    if request.step_id is None and 0 < verdict.excess <= 2 * verdict.bytes_beside_the_loss:
        yield messages.returns_more_than_a_loss(verdict.bytes_beside_the_loss)
    if verdict.has_guessed_sizes:
        yield messages.GUESSED_SIZE
    # Under a limit on the whole step, these two were measured.
    if request.step_id is None and verdict.untried_kernels:
        yield messages.unknown_scratch(verdict.untried_kernels)
    if request.step_id is None and verdict.loss_without_room and not request.capture.is_part:
        yield messages.no_room_for_a_loss(verdict.loss_without_room)


def publish(record: Record, options: Options, is_missed: bool, parameter_bytes: int) -> Record:
    """Append `record` to the log and print its summary. Return it with the warning of a miss.

    With `is_missed`, warn or raise as `on_miss` says.
    """
    misses = [messages.miss(record, parameter_bytes)] if is_missed else []
    append(options.log_dir, record := _with_warnings(record, misses))
    logger.info("%s", messages.summary(record))
    for miss in misses:
        if options.on_miss == "error":
            raise BudgetError(miss)
        logger.warning("%s", miss)
    return record


def _unmatched_patterns(options: Options, capture: Capture, record: Record) -> Iterator[str]:
    modules = {*(capture.modules or ()), *(row["module"] for row in record["decisions"])}
    for option, patterns in (("save", options.save), ("recompute", options.recompute)):
        for pattern in patterns:
            if not any(matches(module, pattern) for module in modules):
                examples = ", ".join(sorted(filter(None, modules), key=lambda m: (-len(m), m))[:3])
                yield (
                    f"The {option} pattern {pattern!r} matches no module of {capture.name}. "
                    f"Its names look like: {examples or '(it has none)'}."
                )
