"""Compile a graph, and again if the code needs more than planned or the planner fails."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from compile_budget.aot.compilers import Compiled, compile_graph
from compile_budget.aot.dynamo import is_dynamos_signal
from compile_budget.aot.partition import Partitioner
from compile_budget.errors import UsageError

logger = logging.getLogger(__name__)
_MOST_COMPILES = 4


def compile_until_it_fits(
    module: fx.GraphModule, inputs: Sequence[Any], first: Partitioner
) -> tuple[Compiled, Partitioner]:
    """Also returns the partitioner that made the code."""
    try:
        return _best_attempt(module, inputs, first)
    except Exception as error:
        # Before the partitioner runs, plain compile would have failed in the same way.
        if not first.has_run or isinstance(error, UsageError) or is_dynamos_signal(error):
            raise
        logger.debug("The planner failed.", exc_info=True)
        cause = getattr(error, "inner_exception", error)
        safe = replace(first, failure=f"{type(cause).__name__}: {cause}")
        return compile_graph(module, inputs, safe), safe


def _best_attempt(
    module: fx.GraphModule, inputs: Sequence[Any], partitioner: Partitioner
) -> tuple[Compiled, Partitioner]:
    attempts = []
    for attempt in range(_MOST_COMPILES):
        attempts.append((compile_graph(module, inputs, partitioner), partitioner))
        if not partitioner.choices:
            return attempts[-1]
        (choice,) = partitioner.choices
        goal = choice.tighter_goal(1 << attempt, is_last_chance=attempt == _MOST_COMPILES - 2)
        if goal is None:
            break
        logger.debug(
            "The generated code is %d bytes over the limit. Planning again.", choice.excess
        )
        partitioner = replace(partitioner, goal=goal, alternatives=())
    return min(attempts, key=lambda pair: pair[1].choices[0].excess)
