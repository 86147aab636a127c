"""Which source of options wins: the call, then variables, then the tuned choice, then defaults."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from compile_budget.environment import from_environment
from compile_budget.options import LIMITS, Options, resolve
from compile_budget.planning.parts import StepLimit
from compile_budget.tuned import FILE_NAME, PLAN_OPTIONS, Entry, read_entries

logger = logging.getLogger(__name__)


class Identity(NamedTuple):
    model: str
    fingerprint: str


def layered(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier sources win. The two kinds of limit count as one option."""
    merged: dict[str, Any] = {}
    for source in sources:
        has_limit = any(merged.get(name) is not None for name in LIMITS)
        for key, value in source.items():
            is_unset = key not in merged or (merged[key] is None and key != "log_dir")
            if is_unset and not (has_limit and key in LIMITS):
                merged[key] = value
    return merged


@dataclass(frozen=True)
class Settings:
    """Every source as it was when a model first compiled."""

    options: Options  # for a model with no entry
    entries: tuple[Entry, ...]
    stated: frozenset[str]  # the options that an entry cannot change; empty without entries
    path: Path = field(compare=False)
    _told: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def gather(
        cls, given: Mapping[str, Any], inductor_keys: Collection[str], torch_budget: float
    ) -> Settings:
        path, stated = Path(FILE_NAME).absolute(), layered(given, from_environment())
        options, entries = resolve(stated, inductor_keys, torch_budget), read_entries(path)
        names = {key for key, value in stated.items() if value is not None or key == "log_dir"}
        return cls(options, entries, frozenset(names if entries else ()), path)

    def with_inductor(self, settings: Mapping[str, Any]) -> Settings:
        options = replace(self.options, inductor={**self.options.inductor, **settings})
        return replace(self, options=options)

    def for_model(self, identities: Sequence[Identity]) -> tuple[Options, StepLimit | None]:
        """`identities` are of the models that a graph runs inside, the outermost first."""
        entry = self._entry_for(identities)
        if entry is None:
            return self.options, None
        has_limit = not self.stated.isdisjoint(LIMITS)
        fixed = self.stated | set(LIMITS if has_limit else ())
        used = {key: value for key, value in entry.options.items() if key not in fixed}
        limits: dict[str, Any] = dict.fromkeys(LIMITS) if used.keys() & LIMITS else {}
        options = replace(self.options, **(limits | used))
        if used:
            self._tell(logging.INFO, f"Using {', '.join(used)} from [models.{entry.label}].")
        if entry.tuned is None or options.peak_memory is None:
            return options, None
        if all(getattr(options, name) == entry.tuned.options[name] for name in PLAN_OPTIONS):
            return options, entry.tuned.limit
        if not has_limit:
            message = f"[models.{entry.label}] was tuned with other options, so it is planned anew."
            self._tell(logging.INFO, message)
        return options, None

    def _entry_for(self, identities: Sequence[Identity]) -> Entry | None:
        for model, fingerprint in identities:
            alike = {entry.fingerprint: entry for entry in self.entries if entry.model == model}
            if entry := alike.get(fingerprint) or alike.get(None):
                return entry
        for model, _ in identities:
            if any(entry.model == model for entry in self.entries):
                self._tell(
                    logging.WARNING,
                    f"{model} has changed since it was tuned: its layers, or its parameters' "
                    "shapes, dtypes or requires_grad. Its entry is not used. "
                    "Run `compile-budget tune` again.",
                )
        return None

    def _tell(self, level: int, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.log(level, "%s: %s", self.path, message)
