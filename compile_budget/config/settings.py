"""Merge the sources of options.

The call's own options win, then environment variables, then the model's entry in
`compile_budget.toml`, then the defaults.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from compile_budget.config.environment import from_environment
from compile_budget.config.options import LIMITS, Options, checked, defaults_under, resolve
from compile_budget.config.tuned import (
    FILE_NAME,
    PLAN_OPTIONS,
    Entry,
    as_content,
    entries_in,
    read_entries,
)
from compile_budget.errors import UsageError
from compile_budget.planning.quotas import StepLimit

# The keyword argument under which a model that was saved whole carries `Settings.as_data()`.
SAVED_SETTINGS = "saved_settings"


class Identity(NamedTuple):
    """The class name and fingerprint by which a model is looked up in the tuned file."""

    model: str
    fingerprint: str


class ForModel(NamedTuple):
    """The options and tuned step limit for one model, with a note or a warning to log."""

    options: Options
    tuned: StepLimit | None = None
    note: str | None = None
    warning: str | None = None


def layered(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Merge dicts of options so that earlier ones win. The kinds of limit count as one option.

    None counts as unset, except for `log_dir`, where it turns the log off.
    """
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
    """A snapshot of every source of options, taken when a model first compiles."""

    options: Options  # for a model with no entry
    entries: tuple[Entry, ...]
    stated: frozenset[str]  # the options that an entry cannot change; empty without entries
    path: Path = field(compare=False)

    @classmethod
    def gather(
        cls, given: Mapping[str, Any], inductor_keys: Collection[str], torch_budget: float
    ) -> Settings:
        """Combine the given options with the environment and the current folder's tuned file.

        `inductor_keys` and `torch_budget` are as for `resolve`.
        """
        path, stated = Path(FILE_NAME).absolute(), layered(given, from_environment())
        options, entries = resolve(stated, inductor_keys, torch_budget), read_entries(path)
        names = {key for key, value in stated.items() if value is not None or key == "log_dir"}
        return cls(options, entries, frozenset(names if entries else ()), path)

    def as_data(self) -> dict[str, Any]:
        """Return the settings as plain data, so that a saved model opens in later releases."""
        # A folder is saved as text, since one system cannot load another's `Path`.
        log_dir = self.options.log_dir and str(self.options.log_dir)
        return {
            "options": vars(self.options) | {"log_dir": log_dir},
            "tuned_file": as_content(self.entries),
            "stated": sorted(self.stated),
            "path": str(self.path),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Settings:
        """Rebuild the settings from the result of `as_data`."""
        path = Path(data["path"])
        entries = entries_in(path, data["tuned_file"])
        options = data["options"] | {"log_dir": checked("log_dir", data["options"]["log_dir"])}
        return cls(Options(**options), entries, frozenset(data["stated"]), path)

    @property
    def may_limit_a_device(self) -> bool:
        """Return whether the options, or any entry of the tuned file, set `device_memory`."""
        in_entries = (entry.options.get("device_memory") for entry in self.entries)
        return bool(self.options.device_memory or any(in_entries))

    def with_inductor(self, settings: Mapping[str, Any]) -> Settings:
        """Return a copy with these Inductor options added, which win over the present ones."""
        options = replace(self.options, inductor={**self.options.inductor, **settings})
        return replace(self, options=options)

    def for_model(self, identities: Sequence[Identity]) -> ForModel:
        """Return the options for a graph, from the first of its models that has a tuned entry.

        `identities` are those of the models that the graph belongs to, the outermost first.
        """
        for model, fingerprint in identities:
            alike = {entry.fingerprint: entry for entry in self.entries if entry.model == model}
            if entry := alike.get(fingerprint) or alike.get(None):
                return self._apply_entry(entry)
        known = dict.fromkeys(entry.model for entry in self.entries)
        if changed := [model for model, _ in identities if model in known]:
            warning = (
                f"{self.path}: {changed[0]} has changed since it was tuned: its layers, or its "
                "parameters' shapes, dtypes or requires_grad. Its entry is not used. "
                "Run `compile-budget tune` again."
            )
            return ForModel(self.options, warning=warning)
        if known and identities:
            note = (
                f"{self.path} has no entry for {identities[0].model}, only for {', '.join(known)}."
            )
            return ForModel(self.options, note=note)
        return ForModel(self.options)

    def _apply_entry(self, entry: Entry) -> ForModel:
        """Apply a tuned entry to the options that the user has not stated."""
        where = f"[models.{entry.label}] in {self.path}"
        merged = layered(dict.fromkeys(self.stated, True), entry.options)
        used = {key: value for key, value in merged.items() if key not in self.stated}
        limits: dict[str, Any] = {}
        if used.keys() & LIMITS:
            defaults = {x: y for x, y in defaults_under(used).items() if x not in self.stated}
            limits = dict.fromkeys(LIMITS) | defaults
        try:
            options = replace(self.options, **(limits | used))
        except UsageError as error:
            raise UsageError(f"With {where}: {error}") from error
        note = f"Using {', '.join(used)} from {where}." if used else None
        tuned = entry.tuned
        if tuned is None or options.peak_memory is None:
            return ForModel(options, note=note)
        if all(getattr(options, name) == tuned.options[name] for name in PLAN_OPTIONS):
            return ForModel(options, tuned.limit, note or f"Using the plan from {where}.")
        unused = f"The plan under {where} was tuned for other options, so it is not used."
        return ForModel(options, note=f"{note} {unused}" if note else unused)
