"""The parquet log: its schema, its writer and the queries on it. No torch."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
Row = dict[str, Any]


def new_id() -> str:
    """Sorts by time. The random part does not come from any generator that users seed."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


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
