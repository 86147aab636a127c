"""Log a compiled graph, and say what its user should know about it."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from compile_budget import messages
from compile_budget.aot.guards import matches
from compile_budget.aot.outcome import Outcome
from compile_budget.aot.records import Record
from compile_budget.aot.subject import Subject
from compile_budget.errors import BudgetError
from compile_budget.log.writer import append
from compile_budget.options import Options
from compile_budget.tasks import Task

logger = logging.getLogger(__name__)


def doubt_about(outcome: Outcome, options: Options) -> str | None:
    """Why the graph's peak is not known well enough to promise a limit."""
    if options.peak_memory is None or not outcome.is_in_doubt:
        return None
    if outcome.why_uncounted:
        return messages.uncounted(outcome.why_uncounted)
    return messages.no_room_to_try(outcome.kernels_without_room)


def warn_of_blind_spots(name: str, outcome: Outcome, task: Task) -> None:
    for warning in _blind_spots(outcome, task) if task.options.peak_memory else ():
        logger.warning("%s: %s", name, warning)


def _blind_spots(outcome: Outcome, task: Task) -> Iterator[str]:
    if task.news:
        yield task.news
    if task.step_id is None and 0 < outcome.excess <= 2 * outcome.bytes_beside_the_loss:
        yield messages.returns_more_than_a_loss(outcome.bytes_beside_the_loss)
    if outcome.has_guessed_sizes:
        yield messages.GUESSED_SIZE
    # Under a limit on the whole step, these two were measured.
    if task.step_id is None and outcome.untried_kernels:
        yield messages.unknown_scratch(outcome.untried_kernels)
    if task.step_id is None and outcome.missing_room_for_a_loss and not task.doubt:
        yield messages.no_room_for_a_loss(outcome.missing_room_for_a_loss)


def publish(record: Record, options: Options, is_missed: bool) -> None:
    append(options.log_dir, record)
    logger.info("%s", messages.summary(record["graphs"][0]))
    if is_missed:
        if options.on_miss == "error":
            raise BudgetError(messages.miss(record))
        logger.warning("%s", messages.miss(record))


def warn_of_unmatched_patterns(options: Options, subject: Subject, record: Record) -> None:
    modules = {*(subject.modules or ()), *(row["module"] for row in record["decisions"])}
    for option, patterns in (("save", options.save), ("recompute", options.recompute)):
        for pattern in patterns:
            if not any(matches(module, pattern) for module in modules):
                examples = ", ".join(sorted(filter(None, modules), key=lambda m: (-len(m), m))[:3])
                logger.warning(
                    "The %s pattern %r matches no module of %s. Its names look like: %s.",
                    option,
                    pattern,
                    subject.name,
                    examples or "(it has none)",
                )
