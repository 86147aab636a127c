"""Serialise a job's calls and rows at several sizes, so that rows can be chosen without torch.

`forecasts.py` reads the result.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from compile_budget.ir.formulas import Size
from compile_budget.log import Row
from compile_budget.step.choose import RowCost
from compile_budget.step.plan_table import HEAD, Conditions, PlanTable, Runner
from compile_budget.step.problem import Problem
from compile_budget.step.selecting import undominated

# The batch sizes, in tokens, that are written down: 128 to about two million, in steps of four.
# Memory between two of them lies on or below their line, so interpolating errs high.
TOKENS = tuple(128 << 2 * power for power in range(8))
# Beside the hull, so many plans are spread over a solver's range, as other sizes favour other
# plans. More give finer forecasts, but a larger entry and a slower search.
_SPREAD_PLANS = 7
# For each logit, an eager loss keeps one float32 number and holds three in its backward. Its memory
# traffic is taken as twelve reads or writes of one.
_KEPT_BYTES_PER_LOGIT, _PEAK_BYTES_PER_LOGIT, _MOVED_BYTES_PER_LOGIT = 4, 12, 48


def outline_row(
    problem: Problem, batch_size: int, length: int, dtype: torch.dtype, moved_bytes: int = 0
) -> Row:
    """Return the columns of the log's `outlines` table for a micro-batch of this size.

    `moved_bytes` is the memory traffic of a step of any size that the calls' rows leave out.
    """
    tokens, device = batch_size * length, problem.calls[0].table.device
    at = {count: problem.scaled(count / tokens) for count in TOKENS}
    return {
        "batch_size": batch_size,
        "length": length,
        "dtype": str(dtype).removeprefix("torch."),
        "flops_per_second": device.rates.flops * device.speedup("mm", dtype),
        "bytes_per_second": device.rates.bytes,
        "moved_bytes": moved_bytes,
        "outline": _json_of(problem.scaled(), tokens, length, at),
    }


def _json_of(problem: Problem, tokens: int, length: int, at: dict[int, Problem]) -> str:
    tables = [*dict.fromkeys(call.table for call in problem.calls)]
    places = [next(i for i, x in enumerate(problem.calls) if x.table is table) for table in tables]
    kinds = [
        _entry(
            table, problem.calls[place].size, [x.calls[place] for x in at.values()], tokens, length
        )
        for table, place in zip(tables, places, strict=True)
    ]
    outside_memory = zip(*(each.outside_memory for each in at.values()), strict=True)
    start, *around = ([[*x.outside, x.gradients] for x in own] for own in outside_memory)
    calls = [
        {
            "module": call.module or call.table.label,
            "kind": tables.index(call.table),
            "is_chained": call.is_chained,
            "outside": around[place],
        }
        for place, call in enumerate(problem.calls)
    ]
    return json.dumps({"tokens": [*at], "start": start, "kinds": kinds, "calls": calls})


def _entry(table: PlanTable, size: Size, calls: Sequence[Any], tokens: int, length: int) -> Any:
    """Return the JSON entry of one table. `calls` has one of its calls at each of `TOKENS`."""
    eager = next((x.work for x in table.runners if x.is_eager and x.work.flops), None)
    rows = []
    for solver, runner in _runners(table, size):
        work, growth = runner.work, table.growth(runner.work, size) / tokens
        costs = (table.bytes_of(runner, x.size, Conditions(is_hypothetical=True)) for x in calls)
        plan = getattr(runner.estimate, "plan", None)
        rows.append(
            {
                "solver": solver,
                "is_eager": runner.is_eager,
                "can_replay": runner.replay is not None,
                "has_tiles": bool(plan.tilings) if plan else table.label == HEAD,
                "bytes": [*costs],
                **{name: growth * getattr(work, name) for name in work._fields[1:6]},
            }
        )
    if isinstance(table.kind, tuple) and table.is_head:
        rows.append(_whole_loss(table, calls, rows, size.elements / tokens))
    attention = 0.0
    if eager and eager.attention_flops:  # For a token, the other FLOPs are the same at any length.
        others = (eager.flops - eager.attention_flops) * size.elements / eager.elements
        attention = 1 - others / (eager.flops * table.growth(eager, size))
    return {
        "label": table.label,
        "input_bytes": [x.input_bytes for x in calls],
        "rows": rows,
        "attention": attention,  # its share of the FLOPs at this length
        "length": length,
    }


def _runners(table: PlanTable, size: Size) -> Iterator[tuple[str | None, Runner]]:
    """Yield the runners to write down, each with its solver or with None if it serves any."""
    for runner in table.runners:
        if runner.is_eager or not table.alternatives:
            yield None, runner
    for solver, alternatives in table.alternatives.items():
        offers = undominated(table, alternatives, size)
        costs = [table.cost_of(x, size, Conditions()) for x in offers]
        lowest = min(range(len(offers)), key=lambda x: costs[x].kept + max(costs[x][1:3]))
        spread = np.linspace(0, len(offers) - 1, _SPREAD_PLANS).round().astype(int)
        places = {*lower_hull(costs), *spread, lowest}
        yield from ((solver, offers[place]) for place in sorted(places))


def lower_hull(costs: Sequence[RowCost]) -> list[int]:
    """Return the indices on the lower hull of kept bytes against time, the fastest first.

    Layers can mix two neighbours on the hull, and that beats any plan between them.
    """
    left = [*range(len(costs))]
    hull = [min(left, key=lambda x: (costs[x].seconds, costs[x].kept))]
    while left := [x for x in left if costs[x].kept < costs[hull[-1]].kept]:
        last = costs[hull[-1]]
        prices = {x: (costs[x].seconds - last.seconds) / (last.kept - costs[x].kept) for x in left}
        hull.append(min(prices, key=prices.__getitem__))
    return hull


def _whole_loss(table: PlanTable, calls: Sequence[Any], rows: Sequence[Any], width: float) -> Any:
    """Return the row of the head in eager. `width` is its input's elements for one token."""
    operands: Any = table.kind[1]  # type: ignore[index]
    fastest, for_an_element = (
        min(rows, key=lambda x: x["seconds"]),
        operands.classes / operands.width,
    )
    logits = [int(x.size.elements * for_an_element) for x in calls]
    peaks = [_PEAK_BYTES_PER_LOGIT * x + table.gradient_bytes for x in logits]
    moved = _MOVED_BYTES_PER_LOGIT * width * for_an_element
    return fastest | {
        "is_eager": True,
        "has_tiles": False,
        "bytes": [[_KEPT_BYTES_PER_LOGIT * x, y, y] for x, y in zip(logits, peaks, strict=True)],
        "seconds": fastest["seconds"] + moved / table.device.rates.bytes,
    }
