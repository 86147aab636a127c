"""Say when a graph without gradients gets a batch that may take it over its limit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from compile_budget.capture.signature import sizes_given
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.reporting import complain
from compile_budget.partition.choice import Request


def checked_for_growth(
    compiled: Callable[..., Any], request: Request, peak: int
) -> Callable[..., Any]:
    options, name, dynamic = request.options, request.name, request.capture.dynamic_sizes
    if not (dynamic and (limit := options.peak_memory) and peak <= limit):
        return compiled
    was_told = False

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal was_told
        pairs = {
            (planned, sizes_given(args[position])[axis]) for position, axis, planned in dynamic
        }
        grown = sorted((planned, size) for planned, size in pairs if size > planned)
        # At worst memory grows with the square of a size, as attention's scores do.
        most = peak * math.prod((size / planned) ** 2 for planned, size in grown)
        if most > limit and (not was_told or options.on_miss == "error"):
            was_told = True
            complain(options, name, messages.outgrown(*grown[-1], is_whole_step=False))
        return compiled(*args)

    return run
