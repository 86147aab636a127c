"""Compile a graph, and again if the code needs more than planned or plain compile may do better."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from compile_budget.codegen.bodies import BodyUse, prepare, uses_in
from compile_budget.codegen.compilers import (
    Compiled,
    Evaluator,
    compile_graph,
    inductor_settings,
    why_one_stage,
)
from compile_budget.compat.autograd import real_tensors, retainable
from compile_budget.compat.dynamo import is_dynamos_signal
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record, evaluation_tables, tables_of
from compile_budget.emit.writer import Partition
from compile_budget.errors import SharedKernelError, UnsupportedTorchError, UsageError
from compile_budget.partition.choice import Request, Retry
from compile_budget.partition.evaluation import Evaluation, evaluation_of
from compile_budget.pipeline.caching import CacheEntry, without_the_cache
from compile_budget.pipeline.garbage import collecting
from compile_budget.pipeline.partitioner import Choose, partition
from compile_budget.runtime.overwrites import checked_for_overwrites
from compile_budget.runtime.stages import in_stages
from compile_budget.verify.evaluated import EvaluationVerdict, evaluated_from
from compile_budget.verify.prediction import CompileSummary, evaluation_outcome, training_outcome
from compile_budget.verify.verdict import MOST_OWN_PLANS, Verdict, verdict_on

logger = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """One compile of a graph: the compiled function, and what is known about it."""

    compiled: Compiled
    # These seven are cached with the code. Only a planned graph with gradients has a verdict.
    verdict: Verdict | None
    evaluated: EvaluationVerdict | None
    loops: Sequence[BodyUse]
    tables: Record
    warnings: Sequence[str]
    saved_outputs: Sequence[int]
    outcome: CompileSummary | None
    failure: str | None = None


def compile_until_it_fits(
    module: fx.GraphModule, inputs: Sequence[Any], request: Request, choose: Choose
) -> Attempt:
    """Compile a Dynamo graph, retrying as the verdicts ask, and return the best attempt.

    The result may still miss the limit. Its function is wrapped with the run-time support that it
    needs, such as a backward in stages. If planning fails, an earlier attempt is used, or else the
    graph saves what plain compile saves and `failure` says why.
    """
    attempts: list[Attempt] = []
    logged: list[str] = []
    request = replace(
        request, why_one_stage=request.why_one_stage or why_one_stage(request.options)
    )
    phase = None

    def partitioner(asked: Request, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Partition:
        nonlocal phase
        phase = "The planner"
        result = partition(asked, choose, joint, *args, **kwargs)
        phase = "Compiling the plan"
        return result

    def evaluator(asked: Request, forward: fx.GraphModule) -> Evaluation | None:
        nonlocal phase
        phase = "The planner"
        with real_tensors():
            result = None if asked.retry.failure else evaluation_of(forward, asked)
        phase = "Compiling the plan" if result and result.plan.tilings else None
        return result

    def attempt(retry: Retry, number: int = 0) -> Attempt:
        asked = replace(request, retry=retry)
        planners = partial(partitioner, asked), partial(evaluator, asked)
        try:
            with collecting(generations=2):
                return _attempt(module, inputs, asked, planners, number)
        except SharedKernelError as error:
            logger.debug("Compiling shared kernels failed.", exc_info=True)
            logged.append(messages.without_shared_kernels(error.__cause__ or error))
            logger.warning("%s: %s", request.name, logged[-1])
        return attempt(retry._replace(is_whole=True), number)

    try:
        for each in _attempts(attempt):
            attempts.append(each)
            if request.is_one_attempt and each.verdict:
                break
    except Exception as error:
        # Before the partitioner runs, plain compile would have failed in the same way.
        is_final = isinstance(error, (UsageError, UnsupportedTorchError)) or is_dynamos_signal(
            error
        )
        if is_final or not (attempts or phase):
            raise
        logger.debug("%s failed.", phase, exc_info=True)
        failure = f"{phase or 'Compiling'} failed on this graph ({messages.cause_of(error)})."
        if attempts:
            logged.append(f"{failure} An earlier plan is used.")
            logger.warning("%s: %s", request.name, logged[-1])
        else:
            attempts.append(attempt(Retry(failure=failure))._replace(failure=failure))
    best = _best(attempts, bool(request.options.save or request.options.recompute))
    for warning in dict.fromkeys(best.warnings):
        logger.warning("%s", warning)
    compiled, verdict = best.compiled, best.verdict
    if verdict and verdict.stages and (verdict.stages.planned or verdict.stages.optional):
        is_lowest_memory = bool(best.outcome and best.outcome.is_lowest_memory)
        compiled = in_stages(
            compiled, verdict.stages, replace(request, is_lowest_memory=is_lowest_memory)
        )
    if verdict and verdict.overwritten is not None:
        compiled = retainable(compiled, verdict.overwritten)
    if best.saved_outputs:
        compiled = checked_for_overwrites(compiled, best.saved_outputs, request.name)
    return best._replace(compiled=compiled, warnings=[*logged, *dict.fromkeys(best.warnings)])


def _attempts(attempt: Callable[..., Attempt]) -> Iterator[Attempt]:
    """Yield compiles until one fits or nothing is left to try.

    Plain compile's own graphs are among them whenever they might fit, or have the lowest peak.
    """
    retry, own_plans, verdicts = Retry(), 0, []
    while True:
        yield (latest := attempt(retry, own_plans))
        if latest.evaluated and latest.evaluated.may_go_lower:
            yield attempt(Retry(peak=0))
        if (verdict := latest.verdict) is None:
            return
        verdicts.append(verdict)
        own_plans += not verdict.is_plain
        if verdict.retry is None or own_plans == MOST_OWN_PLANS:
            break
        logger.debug("The code is %d bytes over the limit. Planning again.", verdict.excess)
        retry = verdict.retry
    # A variant that was set aside may fit with a lower aim, if the others have missed too. Only two
    # more compiles are spent on it: one well below the closest miss, and one at the lowest peak.
    closest = min(verdicts, key=lambda verdict: verdict.excess)
    for aim in (max(closest.peak - 3 * closest.excess, 1), 0) if retry.misjudged else ():
        if all(verdict.excess for verdict in verdicts):
            yield (latest := attempt(Retry(peak=aim, plain=False), own_plans))
            verdicts += filter(None, [latest.verdict])
    if all(verdict.is_worth_trying_plain for verdict in verdicts):
        lowest = min(verdicts, key=lambda verdict: verdict.peak)
        yield attempt(Retry(plain=True, peak=lowest.peak, trusts_hooks=lowest.trusts_hooks))


def _best(attempts: Sequence[Attempt], has_patterns: bool) -> Attempt:
    planned = [(attempt.verdict, attempt) for attempt in attempts if attempt.verdict]
    if not planned:
        return min(attempts, key=lambda each: each.evaluated.peak if each.evaluated else 0)
    _, best = min(planned, key=lambda pair: pair[0].rank)
    # Plain compile's counted peak is better than the estimate.
    counted = [{"plain_peak_bytes": each.unstaged_peak} for each, _ in planned if each.is_plain]
    row = best.tables["graphs"][0] | next(iter([] if has_patterns else counted), {})
    return best._replace(tables=best.tables | {"graphs": [row]})


def _attempt(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    request: Request,
    planners: tuple[Callable[..., Partition], Evaluator],
    number: int,
) -> Attempt:
    """Compile the graph once and count its memory, or load both results from the cache."""
    entry = CacheEntry(module, request, number)
    with without_the_cache() if request.retry.failure else entry.in_use():
        code = compile_graph(module, inputs, request, *planners)
    options = request.options
    settings = inductor_settings(options) if options.compiler == "inductor" else None
    if entry.notes is not None and not code.halves:
        prepare((cached := Attempt(code.compiled, *entry.notes)).loops, settings)
        return cached
    prepare(loops := uses_in([half.graph for half in code.halves]), settings)
    choice, gradient_map = next(
        ((x.choice, x.gradient_map) for x in code.partitions if x.choice), (None, None)
    )
    verdict = verdict_on(choice, code.halves, gradient_map, number) if choice else None
    tables = tables_of(choice, verdict) if choice and verdict else {}
    evaluated = None
    if code.evaluation:
        evaluated = evaluated_from(code.evaluation, code.halves[0], request)
        tables = evaluation_tables(code.evaluation, evaluated, request)
    warnings = [warning for each in code.partitions for warning in each.warnings]
    saved_outputs = [position for each in code.partitions for position in each.saved_outputs]
    outcome = None
    if request.size and choice and verdict:
        outcome = training_outcome(choice, verdict)
    elif request.size and code.evaluation and evaluated:
        outcome = evaluation_outcome(code.evaluation, evaluated, request)
    notes = verdict, evaluated, loops, tables, warnings, saved_outputs, outcome
    # A doubtful count is not cached: another process may have the memory that this one lacked.
    if not any(each and each.is_in_doubt for each in (verdict, evaluated)):
        entry.keep(notes)
    return Attempt(code.compiled, *notes)
