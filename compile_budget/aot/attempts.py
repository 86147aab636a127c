"""Compile a graph, and again if the code needs more than planned or the planner fails."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx
from torch._functorch import config as aot_config

from compile_budget.aot.caching import Entry
from compile_budget.aot.compilers import Compiled, compile_graph
from compile_budget.aot.dynamo import is_dynamos_signal
from compile_budget.aot.outcome import Outcome, outcome_of
from compile_budget.aot.partition import Partitioner
from compile_budget.errors import UsageError

logger = logging.getLogger(__name__)
_MOST_COMPILES = 4


class Attempt(NamedTuple):
    compiled: Compiled
    partitioner: Partitioner  # it has not run if the code came from the cache
    outcome: Outcome | None  # None if there was nothing to plan, or the planner failed
    warnings: list[str]


def compile_until_it_fits(
    module: fx.GraphModule, inputs: Sequence[Any], first: Partitioner
) -> Attempt:
    tried = [first]
    try:
        attempt = _best_attempt(module, inputs, tried)
    except Exception as error:
        # Before the partitioner runs, plain compile would have failed in the same way.
        has_run = any(partitioner.has_run for partitioner in tried)
        if not has_run or isinstance(error, UsageError) or is_dynamos_signal(error):
            raise
        logger.debug("The planner failed.", exc_info=True)
        cause = getattr(error, "inner_exception", error)
        attempt = _attempt(
            module, inputs, replace(first, failure=f"{type(cause).__name__}: {cause}")
        )
    for warning in dict.fromkeys(attempt.warnings):
        logger.warning("%s", warning)
    return attempt


def _best_attempt(
    module: fx.GraphModule, inputs: Sequence[Any], tried: list[Partitioner]
) -> Attempt:
    attempts = []
    for number in range(_MOST_COMPILES):
        attempt = _attempt(module, inputs, tried[-1], number)
        if (outcome := attempt.outcome) is None:
            return attempt
        attempts.append((outcome.excess, attempt))
        if outcome.tighter_goal is None:
            break
        logger.debug(
            "The generated code is %d bytes over the limit. Planning again.", outcome.excess
        )
        tried.append(replace(tried[-1], goal=outcome.tighter_goal, alternatives=()))
    return min(attempts, key=lambda pair: pair[0])[1]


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
        tighter = choice.tighter_goal(1 << number, is_last_chance=number == _MOST_COMPILES - 2)
        outcome = outcome_of(choice, partitioner.names, tighter)
    entry.keep((outcome, partitioner.warnings))
    return Attempt(compiled, partitioner, outcome, partitioner.warnings)
