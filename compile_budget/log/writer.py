"""Write the log's files. Each is renamed into place when complete, and never changes after that."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from compile_budget.log import Row, new_id
from compile_budget.log.schema import SCHEMAS

# Far more than any table has. It must not change, as names from all releases are sorted together.
_MAX_COLUMNS = 1000


def write(folder: Path, rows: Sequence[Row]) -> None:
    """Write `rows` as a new file in `folder`, whose name says which table they belong to."""
    table = pa.Table.from_pylist(list(rows), SCHEMAS[folder.name])
    folder.mkdir(parents=True, exist_ok=True)
    # pandas takes a folder's columns from its first file, so one with more of them sorts first.
    name = f"{_MAX_COLUMNS - table.num_columns:04}-{new_id()}.parquet"
    # Parquet readers skip names that start with a dot.
    partial = folder / f".{name}"
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)
