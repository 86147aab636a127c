"""Turn logged values into the labels that the commands and the dashboard show."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from compile_budget.config.options import HIRSCHBERG
from compile_budget.log import OPTION_COLUMNS, Row
from compile_budget.units import format_bytes

TOP_LEVEL = "(top level)"
PER_STEP = '"per step" is one limit for all graphs of a step, as plan_step and tune set it.'


def limit_label(budget: float | None, peak_memory: int | None) -> str:
    """Return the limit in bytes or the budget as text, or "" for a baseline, which has neither."""
    if peak_memory is not None:
        return format_bytes(peak_memory)
    return "" if budget is None else f"{budget:g}"


def short_name(text: str) -> str:
    """Shorten the Hirschberg solver's long name wherever it occurs in `text`."""
    return text.replace(HIRSCHBERG, "hirschberg")


def setting_label(solver: str, budget: float | None, peak_memory: int | None) -> str:
    return f"{short_name(solver)} {limit_label(budget, peak_memory)}".strip()


def module_label(module: str | None) -> str:
    return module or TOP_LEVEL


def file_and_line(source: str | None) -> str:
    """Return `model.py:12` for the log's `/path/model.py:12: code`, or "" if there is no line."""
    found = re.match(r"(.*?:\d+): ", source or "")
    return re.split(r"[/\\]", found[1])[-1] if found else ""


def options_of(row: Row) -> dict[str, Any]:
    """Return a row's options as `torch.compile` was given them.

    The solver, the limit and the compiler are left out.
    """
    options = {name: row[name] for name in OPTION_COLUMNS if row.get(name) is not None}
    return json.loads(options.pop("inductor_options", "{}")) | options


def options_label(options: Mapping[str, Any]) -> str:
    """Return ", name=value" for each option, to be appended to another label."""

    def text(name: str, value: Any) -> str:
        if name == "host_memory":
            return format_bytes(value)
        return " ".join(map(str, value)) if isinstance(value, list) else str(value)

    return "".join(f", {name}={text(name, value)}" for name, value in options.items())


def ceiling(size: int) -> str:
    """Format a peak in bytes, rounded up so that it fits a limit that is copied from the text."""
    return format_bytes(size, round_up=True)
