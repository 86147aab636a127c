"""Add rows to the log from a training run, which must go on if the log cannot be written."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from compile_budget.log import Row

logger = logging.getLogger(__name__)
# A short run's rows all show at once, and a long run makes at most one file a minute.
_ROWS_AT_ONCE, _SECONDS_BETWEEN_BATCHES = 32, 60


def append(log_dir: Path | None, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write the tables in order. Training goes on if that fails."""
    if log_dir is None:
        return
    try:
        from compile_budget.log.writer import write  # Only a run that logs needs pyarrow.

        for table, rows in tables.items():
            if rows:
                write(log_dir / table, rows)
    except ModuleNotFoundError as error:
        logger.warning("Cannot write the log: %s. Install it, or set log_dir to None.", error)
    except (OSError, UnicodeError) as error:
        logger.warning(
            "Cannot write the log in %s: %s. Set log_dir to a writable folder, or to None.",
            log_dir,
            error,
        )


class Batches:
    """For a table that may get a row at every step. The first rows are written at once."""

    def __init__(self, table: str, rows_at_once: int = _ROWS_AT_ONCE) -> None:
        self._rows_at_once = rows_at_once
        self._table, self._count, self._written_at = table, 0, time.monotonic()
        self._rows: dict[Path | None, list[Row]] = {}

    def add(self, log_dir: Path | None, row: Row, is_urgent: bool) -> None:
        self._rows.setdefault(log_dir, []).append(row)
        self._count += 1
        is_due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_BATCHES
        if is_urgent or is_due or self._count <= self._rows_at_once:
            self.flush()

    def flush(self) -> None:
        self._written_at = time.monotonic()
        while self._rows:
            log_dir, rows = self._rows.popitem()
            append(log_dir, {self._table: rows})
