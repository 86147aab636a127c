"""Append to the log. Files never change once they have their name."""

from __future__ import annotations

import logging
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from compile_budget.log.schema import SCHEMAS, Row

logger = logging.getLogger(__name__)


def new_id() -> str:
    """Sorts by time. The random part does not come from any generator that users seed."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


def append(log_dir: Path | None, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write the tables in order. Training goes on if that fails."""
    if log_dir is None:
        return
    try:
        for table, rows in tables.items():
            if rows:
                _write(log_dir / table, pa.Table.from_pylist(list(rows), SCHEMAS[table]))
    except (OSError, UnicodeError) as error:
        logger.warning(
            "Cannot write the log in %s: %s. Set log_dir to a writable folder, or to None.",
            log_dir,
            error,
        )


def _write(folder: Path, table: pa.Table) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{new_id()}.parquet"
    # Parquet readers skip names that start with a dot.
    partial = folder / f".{name}"
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="zstd")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)
