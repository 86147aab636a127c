"""The "budgeted" backend: options in, compiled graph out, everything logged."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx, nn

from compile_budget import messages
from compile_budget.aot import ranks
from compile_budget.aot.attempts import compile_until_it_fits
from compile_budget.aot.choice import Choice, Goal
from compile_budget.aot.compilers import Compiled, inductor_option_names, torch_budget
from compile_budget.aot.dynamo import settled
from compile_budget.aot.outcome import Outcome
from compile_budget.aot.overwrites import guarded
from compile_budget.aot.partition import Partitioner
from compile_budget.aot.records import Record, failure_record, record_of, tables_of
from compile_budget.aot.signature import batch_shapes, batch_sizes, fingerprint_of
from compile_budget.aot.sizes import planned_sizes
from compile_budget.aot.subject import Subject, models_in_graph, subject_of
from compile_budget.aot.survey import Survey, current_survey
from compile_budget.aot.surveyed import Surveyed
from compile_budget.aot.watch import Watch, dynamic_sizes, watched
from compile_budget.log.writer import append
from compile_budget.notices import (
    doubt_about,
    publish,
    warn_of_blind_spots,
    warn_of_unmatched_patterns,
)
from compile_budget.options import LARGEST_LIMIT, Options
from compile_budget.planning.parts import StepLimit
from compile_budget.promises import Promise, complain, is_news
from compile_budget.settings import Identity, Settings
from compile_budget.steps import has_planned_steps, planned_limit
from compile_budget.tasks import Task, task_for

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
    found = settings.for_model([Identity(type(m).__name__, fingerprint_of(m)) for m in models])
    for level, text in ((logging.INFO, found.note), (logging.WARNING, found.warning)):
        if text and is_news(models, text):
            logger.log(level, "%s", text)
    return found.options, found.tuned


@dataclass(eq=False)
class Backend:
    """Compiles each graph that Dynamo hands it, and remembers what it logged."""

    options: Options
    # Other solvers and limits to plan each graph for. They are neither compiled nor logged.
    alternatives: Sequence[Options] = ()
    tuned: StepLimit | None = None
    records: list[Record] = field(default_factory=list)
    alternative_records: list[list[Record | Exception]] = field(default_factory=list)
    solving_periods: list[tuple[float, float]] = field(default_factory=list)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        subject = subject_of(module, inputs)
        if survey := current_survey():
            with survey.compiling():
                return self._compile_for(survey, module, inputs, subject)
        planned = planned_limit(subject, self.options)
        task = task_for(module, subject, self.options, planned, self.tuned)
        with planned_sizes(task.sizes):
            return self._compile(module, inputs, subject, task)

    def _compile_for(
        self, survey: Survey, module: fx.GraphModule, inputs: Sequence[Any], subject: Subject
    ) -> Compiled:
        options, name = self.options, self.options.name or subject.name
        unlimited = replace(options, activation_memory_budget=None, peak_memory=LARGEST_LIMIT)
        goal = Goal(is_lean=True, menus=survey.solvers or [options.solver])
        partitioner = Partitioner(unlimited, subject.names, goal, (), subject.exposed_buffers)
        compiled, partitioner, outcome, _ = compile_until_it_fits(module, inputs, partitioner)
        if outcome is None:
            return compiled  # If the planner failed, its memory counts as the step's own.
        (choice,) = partitioner.choices
        if any(size.node.hint < most for size, most in subject.declared_sizes):
            logger.warning("%s: %s", name, messages.BELOW_DECLARED)
        step_name, sizes = options.name or subject.step_name, batch_sizes(module)
        graph = Surveyed(step_name, options, subject.signature, subject.owners, sizes, choice)
        return survey.observed(_guarded(compiled, outcome, name), graph)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], subject: Subject, task: Task
    ) -> Compiled:
        options, name = task.options, task.options.name or subject.name
        first = Partitioner(
            options, subject.names, task.goal, self.alternatives, subject.exposed_buffers
        )
        compiled, partitioner, outcome, _ = compile_until_it_fits(module, inputs, first)
        if not (outcome or partitioner.failure):
            return compiled
        context: dict[str, Any] = {"shapes": batch_shapes(module), "planned_for": task.planned_for}
        context |= {"run_id": ranks.run_id(), "step_id": task.step_id, "note": task.doubt}
        self._keep_alternatives(first, subject, context)
        if outcome is None:
            note = messages.planner_failed(str(partitioner.failure))
            self.records.append(failure_record(options, subject, inputs, context | {"note": note}))
            append(options.log_dir, self.records[-1])
            complain(options, name, note)
            return compiled

        unsure = doubt_about(outcome, options)
        record = record_of(outcome.tables, name, context | {"note": task.doubt or unsure})
        self.records.append(record)
        warn_of_unmatched_patterns(options, subject, record)
        publish(record, options, is_missed=not outcome.fits and task.step_fits)
        doubt = task.doubt if task.step_fits else None
        if doubt and (is_news(subject.owners, (options, doubt)) or options.on_miss == "error"):
            complain(options, name, doubt)
        if unsure and outcome.fits:
            complain(options, name, unsure)
        compiled = _guarded(compiled, outcome, name)
        if options.peak_memory is None and not has_planned_steps():
            return compiled
        warn_of_blind_spots(name, outcome, task)
        promise, part = Promise(name, options, outcome.device), task.goal.part
        watch = Watch(
            graph_id=record["graphs"][0]["graph_id"],
            is_limited=options.peak_memory is not None,
            step_id=task.step_id,
            part=part,
            most_live=part.most_live if part else 1,
            sizes=dynamic_sizes(module) if options.peak_memory else (),
            on_growth=promise.outgrown,
            on_crowding=promise.crowded,
            told={"graphs"} if task.doubt else set(),
        )
        return watched(compiled, watch)

    def _keep_alternatives(
        self, partitioner: Partitioner, subject: Subject, context: Mapping[str, Any]
    ) -> None:
        self.solving_periods += partitioner.periods
        context = {**context, "note": messages.SEVERAL if subject.is_part else None}

        def logged(choice: Choice) -> Record:
            name = choice.options.name or subject.name
            return record_of(tables_of(choice, subject.names), name, context)

        for choices in partitioner.alternative_choices if partitioner.alternatives else ():
            self.alternative_records.append(
                [choice if isinstance(choice, Exception) else logged(choice) for choice in choices]
            )


def _guarded(compiled: Compiled, outcome: Outcome, name: str) -> Compiled:
    saved = outcome.saved_outputs
    return guarded(compiled, saved, name) if saved else compiled
