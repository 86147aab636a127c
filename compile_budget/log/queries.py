"""Read the log. The command line and the dashboard both come through here."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from compile_budget.log.schema import SCHEMAS, VERSION, VERSION_KEY
from compile_budget.units import format_bytes


@dataclass(frozen=True)
class Table:
    rows: pd.DataFrame
    skipped: list[str]  # one sentence for each file that could not be read


def read_table(log_dir: Path, table: str, graph_id: str | None = None) -> Table:
    schema = SCHEMAS[table]
    only = None if graph_id is None else [("graph_id", "==", graph_id)]
    parts, skipped = [schema.empty_table()], []
    for path in sorted((log_dir / table).glob("[!._]*.parquet")):
        try:
            version = int((pq.read_schema(path).metadata or {}).get(VERSION_KEY, 0))
            if version > VERSION:
                skipped.append(f"{path} has format {version}. Upgrade compile_budget to read it.")
            elif version < 1:
                skipped.append(f"{path} was not written by compile_budget.")
            else:
                parts.append(pq.read_table(path, schema=schema, filters=only))
        except (OSError, ValueError, pa.ArrowException) as error:
            skipped.append(f"{path} is damaged: {error}")
    return Table(pa.concat_tables(parts).to_pandas(), skipped)


def limit_label(budget: Any, peak_memory: Any) -> str:
    """What a row asked for; empty for a baseline."""
    if pd.notna(peak_memory):
        return format_bytes(int(peak_memory))
    return f"{budget:g}" if pd.notna(budget) else ""
