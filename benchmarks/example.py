"""Put one model's log into the package's example: one file a table, and no local paths."""

import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.results import ROOT
from compile_budget.log import Row
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.reader import files_of, read_file
from compile_budget.log.schema import SCHEMAS

_LOCAL = (f"{sysconfig.get_path('purelib')}/", f"{ROOT}/")


def _portable(cell: Any) -> Any:
    if isinstance(cell, list):
        return [*map(_portable, cell)]
    for folder in _LOCAL if isinstance(cell, str) else ():
        cell = cell.replace(folder, "")
    return cell


def ship(model: str, log_dir: Path, amended: Callable[[Row], Row] = dict) -> None:
    """`amended` is applied to each row of `measurements`."""
    name = re.sub(r"\W+", "_", model.lower())
    # What `compare` saw of its own steps while it trained adds nothing to its measurements, and the
    # null driver's times mean nothing.
    for table in SCHEMAS.keys() - {"measured_steps", "timings"}:
        files = (read_file(entry.path, table) for entry in files_of(log_dir, table))
        rows = [row for file in files for row in file.to_pylist()]
        rows = [*map(amended, rows)] if table == "measurements" else rows
        _write(EXAMPLE / table / f"{name}.parquet", rows)


def _write(path: Path, rows: Sequence[Row]) -> None:
    path.unlink(missing_ok=True)
    if rows:
        path.parent.mkdir(parents=True, exist_ok=True)
        portable = [{column: _portable(cell) for column, cell in row.items()} for row in rows]
        table = pa.Table.from_pylist(portable, SCHEMAS[path.parent.name])
        pq.write_table(
            table, path, compression="zstd", compression_level=19, write_page_checksum=True
        )
