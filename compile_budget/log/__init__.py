"""The parquet log: its schema, its writer and the queries on it. No torch."""

from __future__ import annotations

import time
import uuid
from typing import Any

Row = dict[str, Any]
UNNAMED_BYTES = "scratch and rounding"  # in `peaks`, the node of what is no tensor
# Beside the solver, the limit and the compiler, all that shapes a plan. Null is the default.
OPTION_COLUMNS = ("mode", "save", "recompute", "host_memory", "lazy_outputs", "inductor_options")
NOT_LOGGED = "(an object)"  # in `inductor_options`, a value that JSON cannot hold


def new_id() -> str:
    """Sorts by time. The random part does not come from any generator that users seed."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
