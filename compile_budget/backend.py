"""The "budgeted" backend: options in, compiled graph out, everything logged."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from compile_budget import messages
from compile_budget.aot.compilers import (
    Compiled,
    compile_graph,
    inductor_option_names,
    torch_budget,
)
from compile_budget.aot.dynamo import Subject, settled_options, subject_of
from compile_budget.aot.guards import matches
from compile_budget.aot.overwrites import guarded
from compile_budget.aot.partition import Partitioner
from compile_budget.aot.records import Record, record_of
from compile_budget.aot.watch import watched
from compile_budget.errors import BudgetError
from compile_budget.log.writer import append, new_id
from compile_budget.options import Options, resolve

logger = logging.getLogger(__name__)
messages.show_by_default()
_PROCESS_RUN_ID = new_id()
_MOST_COMPILES = 4


def budgeted(module: fx.GraphModule, inputs: Sequence[Any], **arguments: Any) -> Compiled:
    """The entry point that `torch.compile(backend="budgeted")` resolves."""
    return Backend(settled_options(arguments, _resolve_arguments))(module, inputs)


def _resolve_arguments(arguments: Mapping[str, Any]) -> Options:
    given = {key: value for key, value in arguments.items() if key != "options"}
    return resolve_options(given | dict(arguments.get("options") or {}))


def resolve_options(given: Mapping[str, Any]) -> Options:
    return resolve(given, inductor_option_names(), torch_budget())


@dataclass(eq=False)
class Backend:
    """Compiles each graph that Dynamo hands it, and remembers what it logged."""

    options: Options
    run_id: str = _PROCESS_RUN_ID
    # Other solvers and limits to plan each graph for. They are neither compiled nor logged.
    alternatives: Sequence[Options] = ()
    records: list[Record] = field(default_factory=list)
    alternative_records: list[list[Record | Exception]] = field(default_factory=list)
    solving_periods: list[tuple[float, float]] = field(default_factory=list)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        subject = subject_of(module, inputs)
        compiled, partitioner = self._compile_until_it_fits(module, inputs, subject)
        if not partitioner.choices:
            return compiled
        (choice,), name = partitioner.choices, self.options.name or subject.name
        record = record_of(choice, subject, self.run_id)
        self.records.append(record)
        _warn_of_unmatched_patterns(self.options, subject, record)
        publish(record, self.options)
        if choice.saved_outputs:
            compiled = guarded(compiled, choice.saved_outputs, name)
        if self.options.peak_memory is None:
            return compiled
        if untried := sorted(choice.translation.describer.untried):
            logger.warning(
                "%s: peak_memory may be exceeded by scratch memory used inside %s, which cannot "
                "be measured ahead. Check the real peak with `compile-budget compare`.",
                name,
                ", ".join(untried),
            )
        return watched(compiled, module, name, self.options)

    def _compile_until_it_fits(
        self, module: fx.GraphModule, inputs: Sequence[Any], subject: Subject
    ) -> tuple[Compiled, Partitioner]:
        """If the generated code needs more than the simulator said, aim lower and try again."""
        aim, attempts = self.options.peak_memory, []
        for attempt in range(_MOST_COMPILES):
            alternatives = () if attempt else self.alternatives
            partitioner = Partitioner(
                self.options, subject.names, aim, alternatives, subject.exposed_buffers
            )
            attempts.append((compile_graph(module, inputs, partitioner), partitioner))
            self._keep_survey(partitioner, subject)
            choice = partitioner.choices[-1] if partitioner.choices else None
            if aim is None or choice is None or choice.fits or choice.plan.peak > aim:
                break
            excess = choice.peak - (self.options.peak_memory or 0)
            is_last_chance = attempt == _MOST_COMPILES - 2
            aim = 0 if is_last_chance else choice.plan.peak - (excess << attempt)
            logger.debug("The generated code is %d bytes over the limit. Planning again.", excess)
        return min(attempts, key=lambda pair: max((c.peak for c in pair[1].choices), default=0))

    def _keep_survey(self, partitioner: Partitioner, subject: Subject) -> None:
        self.solving_periods += partitioner.periods
        for choices in partitioner.alternative_choices if partitioner.alternatives else ():
            self.alternative_records.append(
                [
                    c if isinstance(c, Exception) else record_of(c, subject, self.run_id)
                    for c in choices
                ]
            )


def publish(record: Record, options: Options) -> None:
    append(options.log_dir, record)
    (graph,) = record["graphs"]
    logger.info("%s", messages.summary(graph))
    if not graph["fits"]:
        if options.on_miss == "error":
            raise BudgetError(messages.miss(record))
        logger.warning("%s", messages.miss(record))


def _warn_of_unmatched_patterns(options: Options, subject: Subject, record: Record) -> None:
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
