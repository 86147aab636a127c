"""Compile a graph, and again if the code needs more than planned or plain compile may do better."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx
from torch._functorch import config as aot_config

from compile_budget.aot.caching import Entry
from compile_budget.aot.compilers import Compiled, compile_graph
from compile_budget.aot.donation import retainable
from compile_budget.aot.dynamo import is_dynamos_signal
from compile_budget.aot.outcome import Outcome, outcome_of
from compile_budget.aot.partition import Partitioner
from compile_budget.errors import UsageError

logger = logging.getLogger(__name__)
_MOST_OWN_PLANS = 4


class Attempt(NamedTuple):
    compiled: Compiled
    partitioner: Partitioner  # it has not run if the code came from the cache
    outcome: Outcome | None  # None if there was nothing to plan, or the planner failed
    warnings: list[str]


def compile_until_it_fits(
    module: fx.GraphModule, inputs: Sequence[Any], first: Partitioner
) -> Attempt:
    attempts: list[Attempt] = []
    try:
        for attempt in _attempts(module, inputs, first):
            attempts.append(attempt)
    except Exception as error:
        # Before the partitioner runs, plain compile would have failed in the same way.
        has_run = bool(attempts) or first.has_run
        if not has_run or isinstance(error, UsageError) or is_dynamos_signal(error):
            raise
        logger.debug("The planner failed.", exc_info=True)
        cause = getattr(error, "inner_exception", error)
        failure = f"{type(cause).__name__}: {cause}"
        if attempts:
            logger.warning("Keeping an earlier plan, as compiling another failed. %s", failure)
        else:
            attempts.append(_attempt(module, inputs, replace(first, failure=failure)))
    best = _best(attempts)
    for warning in dict.fromkeys(best.warnings):
        logger.warning("%s", warning)
    if best.outcome and best.outcome.overwritten is not None:
        return best._replace(compiled=retainable(best.compiled, best.outcome.overwritten))
    return best


def _attempts(
    module: fx.GraphModule, inputs: Sequence[Any], first: Partitioner
) -> Iterator[Attempt]:
    """Plain compile's own graphs are among them whenever they might fit, or be the lowest."""
    partitioner, own_plans = first, 0
    outcomes = []
    while True:
        yield (attempt := _attempt(module, inputs, partitioner, own_plans))
        if (outcome := attempt.outcome) is None:
            return
        outcomes.append(outcome)
        own_plans += not outcome.is_plain
        if outcome.next_goal is None or own_plans == _MOST_OWN_PLANS:
            break
        logger.debug(
            "The generated code is %d bytes over the limit. Planning again.", outcome.excess
        )
        partitioner = replace(first, goal=outcome.next_goal, alternatives=())
    if all(outcome.is_worth_trying_plain for outcome in outcomes):
        goal = replace(first.goal, plain=True, peak=min(outcome.peak for outcome in outcomes))
        yield _attempt(module, inputs, replace(first, goal=goal, alternatives=()))


def _best(attempts: Sequence[Attempt]) -> Attempt:
    planned = [(attempt.outcome, attempt) for attempt in attempts if attempt.outcome]
    if not planned:
        return attempts[0]
    outcome, best = min(planned, key=lambda pair: pair[0].rank)
    plain = next((outcome for outcome, _ in planned if outcome.is_plain), None)
    return best._replace(outcome=outcome.beside(plain)) if plain else best


def _attempt(
    module: fx.GraphModule, inputs: Sequence[Any], partitioner: Partitioner, number: int = 0
) -> Attempt:
    entry = Entry(module, partitioner, number)
    # A cached outcome has no plans to offer besides its own.
    is_cacheable = not (partitioner.failure or partitioner.alternatives or partitioner.goal.menus)
    with entry.in_use() if is_cacheable else aot_config.patch(enable_autograd_cache=False):
        compiled = compile_graph(module, inputs, partitioner)
    if entry.notes is not None and not partitioner.has_run:
        return Attempt(compiled, partitioner, *entry.notes)
    outcome = None
    if partitioner.choices:
        (choice,) = partitioner.choices
        goal = choice.next_goal(1 << number, is_last_chance=number == _MOST_OWN_PLANS - 2)
        outcome = outcome_of(choice, partitioner.names, goal)
    # Another process may have the memory that this one lacked.
    if not (outcome and outcome.is_in_doubt):
        entry.keep((outcome, partitioner.warnings))
    return Attempt(compiled, partitioner, outcome, partitioner.warnings)
