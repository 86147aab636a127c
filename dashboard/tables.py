"""Units and safe text for tables and charts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import pandas as pd

T = TypeVar("T")
# In a short table every cell gets room. In a longer one, a few outliers must not widen a column.
_MOST_ROWS_FITTED_IN_FULL, _SHARE_OF_CELLS_FITTED = 60, 0.97


@dataclass(frozen=True)
class Unit:
    """A unit of memory, such as MiB, and the number of bytes in it."""

    name: str
    bytes: int


@dataclass(frozen=True)
class Column:
    """A column's title, its printf format if it holds numbers, and its width limit in pixels."""

    title: str
    number_format: str | None = None
    widest: int = 480


# A few ops have very long names, which would push the module out of view.
NODE_WIDTH = 170


def column_width(cells: pd.Series, column: Column) -> int:
    """Return the width in pixels that fits all of a column's cells but the rare long one.

    Left alone, Streamlit would size the column by its first few rows.
    """
    cells = cells[cells.notna() & (cells != "")]
    if cells.empty:
        longest = 0
    elif column.number_format:
        longest = len(column.number_format % cells.abs().max())
    else:
        share = 1 if len(cells) <= _MOST_ROWS_FITTED_IN_FULL else _SHARE_OF_CELLS_FITTED
        longest = int(cells.str.len().quantile(share, interpolation="higher"))
    return min(22 + round(6.3 * max(longest, len(column.title))), column.widest)


def unit_for(sizes: Iterable[float | None]) -> Unit:
    """Return the larger of GiB and MiB that the largest size reaches, or else KiB."""
    largest = max((size for size in sizes if size), default=0)
    for unit in (Unit("GiB", 1 << 30), Unit("MiB", 1 << 20)):
        if largest >= unit.bytes:
            return unit
    return Unit("KiB", 1 << 10)


def rounded_up(sizes: pd.Series) -> pd.Series:
    """Round up to two decimals, so that a peak fits a limit that is copied from it."""
    return -(-sizes * 100 // 1) / 100


def labelled(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Map each label to its value, and number the labels that repeat.

    The pairs are given newest first. The oldest keeps its label, so a new one renames no other.
    """
    result: dict[str, T] = {}
    counts: dict[str, int] = {}
    for label, value in reversed(list(pairs)):
        counts[label] = counts.get(label, 0) + 1
        result[label if counts[label] == 1 else f"{label} ({counts[label]})"] = value
    return dict(reversed(result.items()))


def as_text_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with a `'` before each cell that starts like a formula.

    Any table can be downloaded, and a spreadsheet would run such a cell.
    """
    texts = rows.select_dtypes(exclude=["number", "bool", "datetimetz"]).columns
    start = r"^(\s*[=+\-@]|[\t\r])"
    return rows.assign(**{name: rows[name].replace(start, r"'\1", regex=True) for name in texts})


def as_csv(rows: pd.DataFrame) -> str:
    """Return the rows as CSV in which no cell starts like a formula."""
    return as_text_cells(rows).to_csv(index=False)
