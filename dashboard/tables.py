"""Units and safe text for tables and charts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import pandas as pd

T = TypeVar("T")
_FEW_ROWS = 60


@dataclass(frozen=True)
class Unit:
    name: str
    bytes: int


@dataclass(frozen=True)
class Column:
    title: str
    number_format: str | None = None
    widest: int = 480


# A few ops have very long names, which would push the module out of view.
NODE_WIDTH = 170


def column_width(cells: pd.Series, column: Column) -> int:
    """Pixels for all but the rare long cell. Left alone, Streamlit sizes by the first few rows."""
    cells = cells[cells.notna() & (cells != "")]
    if cells.empty:
        longest = 0
    elif column.number_format:
        longest = len(column.number_format % cells.abs().max())
    else:
        share = 1 if len(cells) <= _FEW_ROWS else 0.97
        longest = int(cells.str.len().quantile(share, interpolation="higher"))
    return min(22 + round(6.3 * max(longest, len(column.title))), column.widest)


def unit_for(sizes: Iterable[float | None]) -> Unit:
    largest = max((size for size in sizes if size), default=0)
    for unit in (Unit("GiB", 1 << 30), Unit("MiB", 1 << 20)):
        if largest >= unit.bytes:
            return unit
    return Unit("KiB", 1 << 10)


def rounded_up(sizes: pd.Series) -> pd.Series:
    """A peak that is shown with two decimals then fits a limit that is copied from it."""
    return -(-sizes * 100 // 1) / 100


def labelled(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Numbers the labels that repeat. Given newest first, a new one renames none of the others."""
    result: dict[str, T] = {}
    counts: dict[str, int] = {}
    for label, value in reversed(list(pairs)):
        counts[label] = counts.get(label, 0) + 1
        result[label if counts[label] == 1 else f"{label} ({counts[label]})"] = value
    return dict(reversed(result.items()))


def as_text_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Any table can be downloaded, and a spreadsheet runs a cell that starts like a formula."""
    texts = rows.select_dtypes(exclude=["number", "bool", "datetimetz"]).columns
    start = r"^(\s*[=+\-@]|[\t\r])"
    return rows.assign(**{name: rows[name].replace(start, r"'\1", regex=True) for name in texts})


def as_csv(rows: pd.DataFrame) -> str:
    return as_text_cells(rows).to_csv(index=False)
