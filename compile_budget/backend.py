"""The "budgeted" backend: options in, compiled graph out, everything logged."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from compile_budget import messages
from compile_budget.aot import ranks
from compile_budget.aot.attempts import compile_until_it_fits
from compile_budget.aot.choose import Choice, Goal
from compile_budget.aot.compilers import Compiled, inductor_option_names, torch_budget
from compile_budget.aot.dynamo import settled
from compile_budget.aot.guards import matches
from compile_budget.aot.overwrites import guarded
from compile_budget.aot.partition import Partitioner
from compile_budget.aot.records import Record, failure_record, record_of
from compile_budget.aot.signature import batch_shapes, fingerprint_of
from compile_budget.aot.sizes import has_guessed_sizes, planned_sizes
from compile_budget.aot.subject import Subject, running_models, subject_of
from compile_budget.aot.survey import Survey, Surveyed, current_survey
from compile_budget.aot.watch import Watch, dynamic_sizes, watched
from compile_budget.errors import BudgetError
from compile_budget.log.writer import append
from compile_budget.options import LARGEST_LIMIT, Options
from compile_budget.planning.parts import StepLimit
from compile_budget.promises import Promise, complain, complain_once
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
    models = running_models() if settings.entries else []
    options, tuned = settings.for_model(
        [Identity(type(m).__name__, fingerprint_of(m)) for m in models]
    )
    return Backend(options, tuned=tuned)(module, inputs)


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
        planned = planned_limit(subject.owners, self.options)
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
        compiled, partitioner = compile_until_it_fits(module, inputs, partitioner)
        if not partitioner.choices:
            return compiled  # If the planner failed, its memory counts as the step's own.
        (choice,) = partitioner.choices
        if any(size.node.hint < most for size, most in subject.declared_sizes):
            logger.warning("%s: %s", name, messages.BELOW_DECLARED)
        translation = choice.translation
        graph = Surveyed(
            name=options.name or subject.step_name,
            options=options,
            signature=subject.signature,
            owners=subject.owners,
            device=translation.device,
            plan=choice.plan,
            menus=choice.menus,
            outputs=dict(zip(sorted(translation.returned), translation.output_values, strict=True)),
        )
        return survey.observed(_guarded(compiled, choice, name), graph)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], subject: Subject, task: Task
    ) -> Compiled:
        options, name = task.options, task.options.name or subject.name
        first = Partitioner(
            options, subject.names, task.goal, self.alternatives, subject.exposed_buffers
        )
        compiled, partitioner = compile_until_it_fits(module, inputs, first)
        if not (partitioner.choices or partitioner.failure):
            return compiled
        context: dict[str, Any] = {"shapes": batch_shapes(module), "planned_for": task.planned_for}
        context |= {"run_id": ranks.run_id(), "step_id": task.step_id, "note": task.doubt}
        self._keep_alternatives(first, subject, context)
        if partitioner.failure:
            note = messages.planner_failed(partitioner.failure)
            self.records.append(failure_record(options, subject, inputs, context | {"note": note}))
            append(options.log_dir, self.records[-1])
            complain(options, name, note)
            return compiled

        (choice,) = partitioner.choices
        record = record_of(choice, subject, context)
        self.records.append(record)
        _warn_of_unmatched_patterns(options, subject, record)
        publish(record, options, is_missed=not choice.fits and task.step_fits)
        if task.doubt and task.step_fits:
            complain_once(subject.owners, options, name, task.doubt)
        compiled = _guarded(compiled, choice, name)
        if options.peak_memory is None and not has_planned_steps():
            return compiled
        for warning in _blind_spots(choice, task) if options.peak_memory else ():
            logger.warning("%s: %s", name, warning)
        promise, part = Promise(name, options, choice.translation.device), task.goal.part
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
        for choices in partitioner.alternative_choices if partitioner.alternatives else ():
            self.alternative_records.append(
                [
                    choice if isinstance(choice, Exception) else record_of(choice, subject, context)
                    for choice in choices
                ]
            )


def _guarded(compiled: Compiled, choice: Choice, name: str) -> Compiled:
    saved = choice.saved_outputs
    return guarded(compiled, saved, name) if saved else compiled


def _blind_spots(choice: Choice, task: Task) -> Iterator[str]:
    if task.news:
        yield task.news
    if task.step_id is None and 0 < choice.excess <= 2 * choice.bytes_beside_the_loss:
        yield messages.returns_more_than_a_loss(choice.bytes_beside_the_loss)
    if has_guessed_sizes(choice.translation.joint.module.graph):
        yield messages.GUESSED_SIZE
    # Under a limit on the whole step, these two were measured.
    if task.step_id is None and (untried := choice.translation.describer.untried):
        yield messages.unknown_scratch(sorted(untried))
    if task.step_id is None and not (task.doubt or choice.leaves_room_for_a_loss):
        yield messages.no_room_for_a_loss(choice.loss_bytes)


def publish(record: Record, options: Options, is_missed: bool) -> None:
    append(options.log_dir, record)
    logger.info("%s", messages.summary(record["graphs"][0]))
    if is_missed:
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
