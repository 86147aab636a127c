"""Read and write `compile_budget.toml`, which holds each model's tuned options.

docs/tune.md describes the format.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock
from tomlkit.exceptions import TOMLKitError

from compile_budget.config.options import LIMITS, NAMES, checked, clashing_limits, nearest_hint
from compile_budget.errors import UsageError
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.quotas import Quota, Signature, StepLimit

FILE_NAME = "compile_budget.toml"
VERSION = 1
_KEYS = (*NAMES, "model", "fingerprint", "tuned")
# The plan in `tuned` holds only while these options are as `tune` left them.
PLAN_OPTIONS = ("peak_memory", "solver", "compiler")


@dataclass(frozen=True)
class Tuned:
    """What `tune` stored for a model: each graph's quota, and the options that those hold for."""

    workload: str
    options: Mapping[str, Any]
    limit: StepLimit


@dataclass(frozen=True)
class Entry:
    """One `[models.<label>]` table of the file."""

    label: str
    model: str  # the name of its class
    fingerprint: str | None  # without one, it is for any model of that class
    options: Mapping[str, Any]
    tuned: Tuned | None


def read_entries(path: Path) -> tuple[Entry, ...]:
    """Return the file's validated entries. A missing file has none."""
    return entries_in(path, _read_document(path).unwrap())


def _read_document(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(path.read_text(encoding="utf-8-sig") if path.exists() else "")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except TOMLKitError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Correct that line; text needs straight quotes, "
            'as in peak_memory = "6GiB".'
        ) from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Fix that, or remove it."
        ) from error


def entries_in(path: Path, content: Mapping[str, Any]) -> tuple[Entry, ...]:
    """Validate the parsed file and return its entries. `path` is only for error messages."""
    version = content.get("version", VERSION)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise UsageError(
            f"{path}: version is {version!r}, and this release reads version {VERSION}. "
            "Upgrade compile_budget, or correct the number."
        )
    models = content.get("models", {})
    misplaced = [key for key in content if key not in ("version", "models")]
    misplaced += (
        [f"models.{key}" for key, entry in models.items() if not isinstance(entry, dict)]
        if isinstance(models, dict)
        else ["models"]
    )
    if misplaced:
        raise UsageError(
            f"{path}: {misplaced[0]} is out of place. Options go under a heading with the name of "
            "the model's class, such as [models.MyModel]."
        )
    entries = tuple(
        _parse_entry(f"{path}: models.{label}", label, e) for label, e in models.items()
    )
    seen: dict[tuple[str, str | None], Entry] = {}
    for entry in entries:
        if (first := seen.setdefault((entry.model, entry.fingerprint), entry)) is not entry:
            raise UsageError(
                f"{path}: models.{first.label} and models.{entry.label} are for the same model. "
                "Remove one."
            )
    return entries


def _parse_entry(where: str, label: str, table: Mapping[str, Any]) -> Entry:
    options = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(
                f"{where}.{key} is not a known key.{nearest_hint(key, _KEYS)} "
                f"Valid keys: {', '.join(_KEYS)}."
            )
        if key in ("model", "fingerprint") and not isinstance(value, str):
            raise UsageError(f"{where}.{key} must be text, got {value!r}. Put it in quotes.")
        try:
            if key in NAMES:
                options[key] = checked(key, value)
        except UsageError as error:
            raise UsageError(f"{where}.{key} is not valid: {error}") from error
    if clash := clashing_limits(options):
        raise UsageError(f"{where}: {' and '.join(clash)} exclude each other. Remove one.")
    try:
        tuned = _parse_tuned(table["tuned"]) if "tuned" in table else None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{where}.tuned is damaged ({type(error).__name__}: {error}). Delete that table, and "
            "run `compile-budget tune` to write it again. Your own options go above it."
        ) from error
    return Entry(label, table.get("model", label), table.get("fingerprint"), options, tuned)


def _parse_tuned(table: Mapping[str, Any]) -> Tuned:
    if unknown := set(table) - {"workload", "step_id", "options", "graphs"}:
        raise ValueError(f"{min(unknown)} does not belong there")
    options = {name: checked(name, table["options"][name]) for name in PLAN_OPTIONS}
    quotas = tuple(
        Quota(
            Signature(str(graph["structure"]), tuple(map(_whole_numbers, graph["shapes"]))),
            Footprint(*_whole_numbers(graph["room"])),
            given=_whole_numbers([graph["given"]])[0],
            most_live=_whole_numbers([graph["most_live"]])[0],
            held=_whole_numbers(graph["held"]),
            freed=tuple((rank, size) for rank, size in map(_whole_numbers, graph.get("freed", ()))),
        )
        for graph in table["graphs"]
    )
    limit = StepLimit(str(table["step_id"]), options["peak_memory"], True, quotas)
    return Tuned(str(table["workload"]), options, limit)


def _whole_numbers(numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError(f"{numbers!r} are not whole numbers")
    return tuple(numbers)


def write_entry(
    path: Path, model: str, fingerprint: str, options: Mapping[str, Any], tuned: Tuned
) -> str:
    """Add or update the model's entry, and return its label. The rest of the file is kept."""
    path = path.resolve()
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            document: Any = _read_document(path)
            label = _label_for(
                entries_in(path, document.unwrap()), model, fingerprint, tuned.workload
            )
            models = document.setdefault("models", tomlkit.table(is_super_table=True))
            table = models.setdefault(label, tomlkit.table())
            for other in set(LIMITS) - options.keys():
                table.pop(other, None)
            identity = {} if label == model else {"model": model}
            _update(table, {**identity, **options, "fingerprint": fingerprint})
            _update(table.setdefault("tuned", _tuned_table()), _tuned_values(tuned))
            # Added as text, or it would come between the first entry and the comment above it.
            heading = "" if "version" in document else f"version = {VERSION}\n\n"
            text = heading + tomlkit.dumps(document)
            entries_in(path, tomlkit.parse(text).unwrap())
            partial = path.with_name(f".{path.name}.partial")
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Run tune in a folder that you can write to."
        ) from error
    return label


def entry_to_update(
    entries: tuple[Entry, ...], model: str, fingerprint: str, workload: str
) -> Entry | None:
    """Return the entry that tuning this model replaces, or None.

    The first choice has the same fingerprint, the second is for the same workload before the model
    changed, and the last was written by hand without a fingerprint.
    """
    ours = [entry for entry in entries if entry.model == model]
    earlier = [entry for entry in ours if entry.fingerprint == fingerprint]
    earlier += [
        entry for entry in ours if workload and entry.tuned and entry.tuned.workload == workload
    ]
    earlier += [entry for entry in ours if entry.fingerprint is None]
    return earlier[0] if earlier else None


def _label_for(entries: tuple[Entry, ...], model: str, fingerprint: str, workload: str) -> str:
    if entry := entry_to_update(entries, model, fingerprint, workload):
        return entry.label
    is_taken = any(entry.label == model for entry in entries)
    return f"{model}-{fingerprint[:8]}" if is_taken else model


def _update(table: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        table[key] = value


def as_content(entries: Iterable[Entry]) -> dict[str, Any]:
    """Return the entries as the parsed file holds them. `entries_in` reads that back."""
    models = {}
    for entry in entries:
        options = {key: str(x) if isinstance(x, Path) else x for key, x in entry.options.items()}
        table = models[entry.label] = {"model": entry.model, **options}
        table |= {"fingerprint": entry.fingerprint} if entry.fingerprint else {}
        table |= {"tuned": tomlkit.item(_tuned_values(entry.tuned)).unwrap()} if entry.tuned else {}
    return {"version": VERSION, "models": models}


def _tuned_table() -> Any:
    table = tomlkit.table()
    table.comment("Written by `compile-budget tune`. Edit the options above, not this.")
    return table


def _tuned_values(tuned: Tuned) -> dict[str, Any]:
    graphs = tomlkit.array().multiline(True)
    for quota in tuned.limit.quotas:
        fields = {**quota.signature._asdict(), "room": quota.bounds[:3], "given": quota.given}
        fields |= {"room": quota.bounds, "freed": quota.freed} if quota.freed else {}
        graphs.append(_inline_table(fields | {"most_live": quota.most_live, "held": quota.held}))
    return {
        "workload": tuned.workload,
        "step_id": tuned.limit.step_id,
        "options": _inline_table(tuned.options),
        "graphs": graphs,
    }


def _inline_table(fields: Mapping[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(json.loads(json.dumps(fields)))  # Tuples become lists.
    return table
