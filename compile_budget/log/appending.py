"""Add rows to the log from a training run, which must go on if the log cannot be written."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from compile_budget.log import Row

logger = logging.getLogger(__name__)
# Each write creates a file. With these values a short run's rows all show at once, and a long run
# creates about one file a minute. Larger intervals would lose more rows when a run is killed.
_UNBUFFERED_ROWS, _SECONDS_BETWEEN_WRITES = 32, 60


def append(log_dir: Path | None, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write the rows of each table in `tables`, in order, or nothing if `log_dir` is None.

    If the log cannot be written this only warns, so that training goes on.
    """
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
    """A buffered writer for a table that may get a row at every step.

    The first `rows_at_once` rows are written without delay.
    """

    def __init__(self, table: str, rows_at_once: int = _UNBUFFERED_ROWS) -> None:
        self._rows_at_once = rows_at_once
        self._table, self._count, self._written_at = table, 0, time.monotonic()
        self._rows: dict[Path | None, list[Row]] = {}

    def add(self, log_dir: Path | None, row: Row, is_urgent: bool) -> None:
        """Buffer a row, and flush if it is urgent, is one of the first, or a write is due."""
        self._rows.setdefault(log_dir, []).append(row)
        self._count += 1
        is_due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES
        if is_urgent or is_due or self._count <= self._rows_at_once:
            self.flush()

    def flush(self) -> None:
        self._written_at = time.monotonic()
        while self._rows:
            log_dir, rows = self._rows.popitem()
            append(log_dir, {self._table: rows})
