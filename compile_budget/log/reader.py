"""Read the log's files. They never change once named, so each is read once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from compile_budget.log import Row
from compile_budget.log.schema import SCHEMAS, VERSION, VERSION_KEY

T = TypeVar("T")
SUMMARY_TABLES = ("graphs", "steps", "measured_steps", "evaluations", "measurements")
DETAIL_TABLES = (
    *("decisions", "timelines", "peaks", "knapsacks", "rewrites", "hand_overs"),
    *("tiles", "left_whole", "transfers"),
)
_NEVER_NULL = {
    "graphs": ("run_id", "graph_id", "created", "model", "solver"),
    "steps": ("run_id", "created", "model", "solver"),
    "measured_steps": ("run_id", "created", "model", "solver"),
    "evaluations": ("run_id", "graph_id", "created", "model", "solver"),
    "measurements": ("run_id", "created", "model", "solver", "status"),
}


class UnreadableFileError(Exception):
    """The message is one sentence that names the file."""


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            version = int((file.metadata.metadata or {}).get(VERSION_KEY, 0))
            if version > VERSION:
                raise UnreadableFileError(
                    f"{path} has format {version}. Upgrade compile_budget to read it."
                )
            if version < 1:
                raise UnreadableFileError(f"{path} was not written by compile_budget.")
            yield file
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UnreadableFileError(f"{path} is damaged: {error}") from error


def read_file(path: str, table: str) -> pa.Table:
    """Columns that were added after the file was written come back null."""
    schema = SCHEMAS[table]
    with _opened(path) as file:
        found = file.read(use_threads=False)
        found.validate(full=True)  # Parquet itself lets text that is not UTF-8 through.
        if found.schema.equals(schema):
            return found
        present = set(found.column_names)
        columns = [
            found[field.name] if field.name in present else pa.nulls(len(found), field.type)
            for field in schema
        ]
        return pa.table(columns, schema=schema)


def files_of(log_dir: Path, table: str) -> list[os.DirEntry[str]]:
    folder = log_dir / table
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        named = [e for e in entries if e.name.endswith(".parquet") and e.name[0] not in "._"]
    return sorted(named, key=lambda entry: entry.name)


def _whole_rows(path: str, table: str) -> list[Row]:
    try:
        rows = read_file(path, table).to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date that Python cannot hold
        raise UnreadableFileError(f"{path} is damaged: {error}") from error
    for column in _NEVER_NULL.get(table, ()):
        if any(row[column] is None for row in rows):
            raise UnreadableFileError(f"{path} is damaged: a row has no {column}.")
    return rows


def _graph_ids(path: str, _table: str) -> set[str]:
    with _opened(path) as file:
        ids = file.read(columns=["graph_id"], use_threads=False)
        if not ids.num_columns:
            raise ValueError("it has no graph_id column.")
        return set(ids["graph_id"].unique().to_pylist())


@dataclass
class _Seen:
    stamp: tuple[int, int]
    content: Any = None
    problem: str | None = None


class Log:
    """A log's folder. Each call sees the files that are there now, and threads may share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen: dict[str, dict[str, _Seen]] = {}
        self._unlisted: dict[str, str] = {}
        self._lock = threading.Lock()

    def rows(self, table: str) -> list[Row]:
        """All of one of the `SUMMARY_TABLES`. The rows are shared, so do not change them."""
        return [row for rows in self._scan(table, _whole_rows).values() for row in rows]

    def index(self, table: str) -> dict[str, set[str]]:
        """The graphs in each file of one of the `DETAIL_TABLES`."""
        return self._scan(table, _graph_ids)

    def details(self, table: str, graph_id: str) -> pd.DataFrame:
        """One graph's rows. Only its own files are read."""
        parts = [SCHEMAS[table].empty_table()]
        for path, graph_ids in self.index(table).items():
            if graph_id in graph_ids:
                try:
                    parts.append(read_file(path, table).filter(pc.field("graph_id") == graph_id))
                except UnreadableFileError as error:
                    with self._lock:
                        if seen := self._seen[table].get(path):
                            seen.problem = str(error)
        return pa.concat_tables(parts).to_pandas()

    def skipped(self) -> list[str]:
        """One sentence for each file that could not be read, in the tables asked for so far."""
        with self._lock:
            files = [seen for table in self._seen.values() for seen in table.values()]
            return [*self._unlisted.values(), *(seen.problem for seen in files if seen.problem)]

    def last_change(self) -> tuple[int, ...]:
        """Differs once a file has been added to or removed from a summary table."""
        folders = (self.folder / table for table in SUMMARY_TABLES)
        return tuple(folder.stat().st_mtime_ns if folder.is_dir() else 0 for folder in folders)

    def _scan(self, table: str, read: Callable[[str, str], T]) -> dict[str, T]:
        with self._lock:
            self._unlisted.pop(table, None)
            try:
                entries = files_of(self.folder, table)
            except OSError as error:
                self._unlisted[table] = f"{self.folder / table} cannot be read: {error.strerror}."
                entries = []
            before = self._seen.get(table, {})
            now = {e.path: _look_at(e, table, read, before.get(e.path)) for e in entries}
            self._seen[table] = now
            return {path: seen.content for path, seen in now.items() if not seen.problem}


def _look_at(
    entry: os.DirEntry[str], table: str, read: Callable[[str, str], Any], before: _Seen | None
) -> _Seen:
    try:
        status = entry.stat()
    except OSError as error:
        return _Seen((0, 0), problem=f"{entry.path} cannot be read: {error.strerror}.")
    # A file that is being copied in from a cluster is damaged at first, and whole later.
    stamp = (status.st_size, status.st_ctime_ns)
    if before and before.stamp == stamp:
        return before
    try:
        return _Seen(stamp, read(entry.path, table))
    except UnreadableFileError as error:
        return _Seen(stamp, problem=str(error))
