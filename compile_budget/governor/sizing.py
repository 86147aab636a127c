"""The dynamic sizes of the frame that is being compiled."""

from __future__ import annotations

from types import CodeType
from typing import Any

import sympy
import torch

from compile_budget.capture.frame import Capture
from compile_budget.compat.dynamo import hints_in, traced_sizes
from compile_budget.verify.outlook import Values, elements_of, grown

_MOST_TRIES = 64


def traced_values(like: Values) -> Values:
    hints = hints_in(traced_sizes())
    return tuple((symbol, int(hints[symbol])) for symbol, _ in like)


def sources_of(values: Values) -> dict[Any, CodeType]:
    """For each symbol, an expression that reads it from the frame's variables."""
    sources = traced_sizes().var_to_sources
    names = {x: sources[x][0].name for x, _ in values if not sources[x][0].is_ephemeral()}
    return {symbol: compile(name, "<size>", "eval") for symbol, name in names.items()}


def enlarged(capture: Capture, growth: float) -> list[tuple[torch.SymInt, int]]:
    """Sizes for a batch that is up to so many times as large, and that the trace still accepts."""
    elements, shape_env = elements_of(capture), traced_sizes()
    hints = hints_in(shape_env)
    now = traced_values(tuple((symbol, 0) for symbol in sorted(elements.free_symbols, key=str)))
    wanted = {x: y for x, y in grown(now, elements, growth) if y > hints[x]}
    most = min((shape_env.bound_sympy(x).upper for x in wanted), default=0)
    guards = {x.expr for x in shape_env.guards if x.expr.free_symbols & wanted.keys()}
    longest = int(min(*wanted.values(), most)) if wanted else 0
    for size in range(longest, max(longest - _MOST_TRIES, 0), -1):
        if size <= hints[next(iter(wanted))]:
            break
        values = {**hints, **dict.fromkeys(wanted, sympy.Integer(size))}
        if all(guard.xreplace(values) != sympy.false for guard in guards):
            dynamic = (x for shape in capture.sizes.values() for x in shape)
            symbolic = (x for x in dynamic if isinstance(x, torch.SymInt) and x.node.hint)
            return [(x, int(x.node.expr.xreplace(values))) for x in symbolic]
    return []
