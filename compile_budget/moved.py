"""The earlier homes of classes that programs import, or that `torch.save` put in a whole model."""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType
from typing import Any

_HOMES = {
    "aot": "compat",
    "aot.dynamo": "compat.dynamo",
    "bench": "tools.bench",
    "bench.tuning": "tools.tuning",
    "options": "config.options",
    "planning.parts": "planning.quotas",
    "settings": "config.settings",
    "steps": "step.plan_step",
    "tuned": "config.tuned",
}
# The new name of each class, and the new names of its fields.
_RENAMED = {"Part": ("Quota", {"room": "bounds"}), "StepLimit": ("StepLimit", {"parts": "quotas"})}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name.lstrip("_")[:1].isupper():  # Whatever walks `sys.modules` must import nothing.
            raise AttributeError(name)
        home, (name, fields) = (
            _HOMES[self.__name__.partition(".")[2]],
            _RENAMED.get(name, (name, {})),
        )
        found = pkgutil.resolve_name(f"compile_budget.{home}:{name}")

        def become_it(self: Any, state: dict[str, Any]) -> None:
            vars(self).update({fields.get(key, key): value for key, value in state.items()})
            self.__class__ = found

        return type(name, (), {"__setstate__": become_it}) if fields else found


def keep_old_paths() -> None:
    sys.modules |= {f"compile_budget.{old}": _Moved(f"compile_budget.{old}") for old in _HOMES}
