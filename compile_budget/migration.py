"""Open the compiled models that version 0.1.0 saved whole with `torch.save`.

Their pickles name our classes in modules that no longer exist. Those of 0.2.0 name the same classes
where they are now, so moving one needs another entry here. Models that are saved now hold their
settings as plain data (`Settings.as_data`), and name no class of ours.
"""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType
from typing import Any

# By a module of 0.1.0, each class that a pickle can name there, and where that class is now.
_CLASSES = {
    "aot": {},
    "aot.dynamo": {"_Settled": "compat.dynamo:_Settled"},
    "options": {"Options": "config.options:Options"},
    "settings": {"Settings": "config.settings:Settings"},
    "tuned": {"Entry": "config.tuned:Entry", "Tuned": "config.tuned:Tuned"},
    "planning.parts": {
        "Part": "planning.quotas:Quota",
        "Signature": "planning.quotas:Signature",
        "StepLimit": "planning.quotas:StepLimit",
    },
}
_RENAMED_FIELDS = {"Part": {"room": "bounds"}, "StepLimit": {"parts": "quotas"}}


class _PickledModule(ModuleType):
    """Imports a class only when a pickle asks for it, so that importing the package stays quick."""

    def __getattr__(self, name: str) -> Any:
        classes = _CLASSES[self.__name__.partition(".")[2]]
        if name not in classes:
            raise AttributeError(name)
        current = pkgutil.resolve_name(f"compile_budget.{classes[name]}")
        if not (fields := _RENAMED_FIELDS.get(name)):
            return current

        def migrate(self: Any, state: dict[str, Any]) -> None:
            vars(self).update({fields.get(key, key): value for key, value in state.items()})
            self.__class__ = current

        return type(name, (), {"__setstate__": migrate})


def register_pickled_modules() -> None:
    for old in _CLASSES:
        sys.modules[f"compile_budget.{old}"] = _PickledModule(f"compile_budget.{old}")
