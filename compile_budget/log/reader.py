"""Read the log's files, and skip damaged ones. A finished file never changes, so it is cached."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from compile_budget.log import Row
from compile_budget.log.schema import SCHEMAS, VERSION, VERSION_KEY

# These tables are small, and are read whole.
SUMMARY_TABLES = (
    "graphs",
    "steps",
    "measured_steps",
    "device_steps",
    "evaluations",
    "measurements",
    "outlines",
)
# These tables are large, so only their keys are cached and their rows are read on demand.
DETAIL_TABLES = (
    *("decisions", "timelines", "peaks", "knapsacks", "rewrites", "hand_overs"),
    *("tiles", "left_whole", "transfers", "calls"),
)
# The columns that index a table's files, for the tables that are not indexed by `graph_id`.
_KEY_COLUMNS = {"calls": ["step_id", "batch"], "timings": ["run_id"]}
_REQUIRED_COLUMNS = {
    "graphs": ("run_id", "graph_id", "created", "model", "solver"),
    "steps": ("run_id", "created", "model", "solver"),
    "measured_steps": ("run_id", "created", "model", "solver"),
    "device_steps": ("run_id", "created", "model", "solver", "batch", "phase", "device_memory"),
    "evaluations": ("run_id", "graph_id", "created", "model", "solver"),
    "measurements": ("run_id", "created", "model", "solver", "status"),
    "outlines": ("step_id", "created", "model", "device_memory", "batch_size", "length", "outline"),
}


class UnreadableFileError(Exception):
    """A log file cannot be read. The message is one sentence that names the file."""


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    """Open a log file and check its format version. Read errors become `UnreadableFileError`."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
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
    """Return a file's rows in the current schema of `table`, or raise `UnreadableFileError`.

    Columns that were added after the file was written come back null.
    """
    schema = SCHEMAS[table]
    with _opened(path) as file:
        found = file.read(use_threads=False)
        if len(found) != file.metadata.num_rows:
            raise ValueError("rows are missing.")
        found.validate(full=True)  # Parquet itself lets text that is not UTF-8 through.
        if found.schema.equals(schema):
            return found
        present = set(found.column_names)
        # Checksums do not cover column names. A file from another release has extra columns or
        # lacks some, but never both.
        if present - {*schema.names} and (missing := {*schema.names} - present):
            raise ValueError(f"it has strange columns in place of {min(missing)}.")
        columns = [
            found[field.name] if field.name in present else pa.nulls(len(found), field.type)
            for field in schema
        ]
        return pa.table(columns, schema=schema)


def files_of(log_dir: Path, table: str) -> list[os.DirEntry[str]]:
    """Return the finished parquet files of `table`, oldest first."""
    folder = log_dir / table
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        named = [e for e in entries if e.name.endswith(".parquet") and e.name[0] not in "._"]
    return sorted(named, key=lambda entry: entry.name.split("-")[-3:])  # by the id's time


def _validated_rows(path: str, table: str) -> list[Row]:
    try:
        rows = read_file(path, table).to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date that Python cannot hold
        raise UnreadableFileError(f"{path} is damaged: {error}") from error
    for column in _REQUIRED_COLUMNS.get(table, ()):
        if any(row[column] is None for row in rows):
            raise UnreadableFileError(f"{path} is damaged: a row has no {column}.")
    return rows


def _keys_in(path: str, table: str) -> set[Any]:
    names = _KEY_COLUMNS.get(table, ["graph_id"])
    with _opened(path) as file:
        found = file.read(columns=names, use_threads=False)
        if found.num_columns < len(names):
            raise ValueError(f"it has no {' or no '.join(names)} column.")
        keys = found.group_by(names, use_threads=False).aggregate([]).to_pydict().values()
        return {key if table in _KEY_COLUMNS else key[0] for key in zip(*keys, strict=True)}


@dataclass
class _CachedFile:
    """The cached result of reading one file: its content, or why it could not be read."""

    stamp: tuple[int, int]
    content: Any = None
    problem: str | None = None


class Log:
    """A reader of one or more log folders.

    Each call sees the files that are there now. Threads may share it.
    """

    def __init__(self, folder: Path, *others: Path) -> None:
        self.folder, self.folders = folder, (folder, *others)
        self._cache: dict[str, dict[str, _CachedFile]] = {}
        self._lock = threading.Lock()

    def rows(self, table: str) -> list[Row]:
        """Return all rows of one of the `SUMMARY_TABLES`. They are cached: do not change them."""
        return [row for rows in self._scan(table).values() for row in rows]

    def index(self, table: str) -> dict[str, set[Any]]:
        """Map each file of one of the `DETAIL_TABLES` to the graph ids, or other keys, in it."""
        return self._scan(table)

    def details(self, table: str, graph_id: str) -> pd.DataFrame:
        """Return one graph's rows of `table`. Only the files that hold them are read."""
        return self._details(table, graph_id, pc.field("graph_id") == graph_id)

    def calls(self, step_id: str, batch: int) -> pd.DataFrame:
        """Return the calls of micro-batch `batch`, in order.

        Calls are logged only when they change, so the rows may be those of an earlier micro-batch.
        """
        keys = (key for each in self.index("calls").values() for key in each)
        last = max((x for step, x in keys if step == step_id and (x or 0) <= batch), default=0)
        is_own = (pc.field("step_id") == step_id) & (pc.field("batch") == last)
        return self._details("calls", (step_id, last), is_own).sort_values("position")

    def _details(self, table: str, key: object, is_own: pc.Expression) -> pd.DataFrame:
        paths = (path for path, keys in self.index(table).items() if key in keys)
        found = filter(None, (self._read(path, table) for path in paths))
        parts = [rows.filter(is_own) for rows in found]
        return pa.concat_tables([SCHEMAS[table].empty_table(), *parts]).to_pandas()

    def check(self) -> None:
        """Read every file whole, so that `skipped` is complete."""
        for table in DETAIL_TABLES:
            for path in self.index(table):
                self._read(path, table)

    def skipped(self) -> list[str]:
        """Return one sentence for each file that is there now and could not be read."""
        for table in SCHEMAS:
            self._scan(table)
        return [*self._problems().values()]

    def last_change(self) -> tuple[object, ...]:
        """Return a value that changes when a file is added or removed, or a skipped one changes."""
        tables = (str(folder / table) for folder in self.folders for table in SCHEMAS)
        return tuple(map(_stamp, (*tables, *self._problems())))

    def _problems(self) -> dict[str, str]:
        with self._lock:
            files = (pair for table in self._cache.values() for pair in table.items())
            return {path: seen.problem for path, seen in files if seen.problem}

    def _read(self, path: str, table: str) -> pa.Table | None:
        try:
            return read_file(path, table)
        except UnreadableFileError as error:
            with self._lock:
                if seen := self._cache[table].get(path):
                    seen.problem = str(error)
            return None

    def _scan(self, table: str) -> dict[str, Any]:
        """Refresh the cache of `table`, and return the content of each readable file by path."""
        read = _validated_rows if table in SUMMARY_TABLES else _keys_in
        with self._lock:
            before, now = self._cache.get(table, {}), {}
            for folder in self.folders:
                try:
                    entries = files_of(folder, table)
                except OSError as error:
                    problem = f"{folder / table} cannot be read: {error.strerror}."
                    now[str(folder / table)], entries = _CachedFile((0, 0), problem=problem), []
                now |= {
                    e.path: _read_if_changed(e, table, read, before.get(e.path)) for e in entries
                }
            self._cache[table] = now
            return {path: seen.content for path, seen in now.items() if not seen.problem}


def _stamp(path: str) -> tuple[int, int] | None:
    """Return the size and change time of `path`, or None if they cannot be read."""
    try:
        status = os.stat(path)
    except OSError:  # It is gone, or `skipped` says why it cannot be read.
        return None
    return status.st_size, status.st_ctime_ns


def _read_if_changed(
    entry: os.DirEntry[str], table: str, read: Callable[[str, str], Any], before: _CachedFile | None
) -> _CachedFile:
    """Return `before` if the file has not changed since, or else read the file again."""
    try:
        status = entry.stat()
    except OSError as error:
        return _CachedFile((0, 0), problem=f"{entry.path} cannot be read: {error.strerror}.")
    # A file that is being copied in from a cluster is damaged at first, and whole later.
    stamp = (status.st_size, status.st_ctime_ns)
    if before and before.stamp == stamp:
        return before
    try:
        return _CachedFile(stamp, read(entry.path, table))
    except UnreadableFileError as error:
        return _CachedFile(stamp, problem=str(error))
