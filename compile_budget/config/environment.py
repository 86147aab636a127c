"""Read options from `COMPILE_BUDGET_<OPTION>` environment variables."""

from __future__ import annotations

import os
import re
from typing import Any

from compile_budget.config.options import (
    NAMES,
    checked,
    clashing_limits,
    nearest_name,
    number_or_text,
)
from compile_budget.errors import UsageError

PREFIX = "COMPILE_BUDGET_"
# This variable describes the machine, so it has no matching option.
RATES_VARIABLE = f"{PREFIX}RATES"
_VARIABLES = {PREFIX + name.upper(): name for name in NAMES}


def from_environment() -> dict[str, Any]:
    """Return the validated options that variables set. An empty variable counts as unset."""
    given = {}
    for variable, text in sorted(os.environ.items()):
        if not (variable.startswith(PREFIX) and text.strip()) or variable == RATES_VARIABLE:
            continue
        if variable not in _VARIABLES:
            raise UsageError(_unknown_variable_message(variable))
        name = _VARIABLES[variable]
        try:
            given[name] = checked(name, _parse_value(name, text.strip()))
        except UsageError as error:
            raise UsageError(f"The variable {variable} is not valid: {error}") from error
    if clash := clashing_limits(given):
        both = " and ".join(PREFIX + name.upper() for name in clash)
        raise UsageError(f"The variables {both} exclude each other. Unset one.")
    return given


def _parse_value(name: str, text: str) -> Any:
    if name == "activation_memory_budget":
        return number_or_text(text)
    if name == "lazy_outputs":
        return {"1": True, "true": True, "0": False, "false": False}.get(text.lower(), text)
    if name in ("save", "recompute"):
        return re.split(r"\s*,\s*", text)
    return text


def _unknown_variable_message(variable: str) -> str:
    nearest = nearest_name(variable.removeprefix(PREFIX).lower(), NAMES)
    hint = f" Did you mean {PREFIX}{nearest.upper()}?" if nearest else ""
    valid = ", ".join([*_VARIABLES, RATES_VARIABLE])
    return f"Unknown variable {variable}.{hint} Valid ones: {valid}."
