"""Write and query the parquet log. Nothing in this package imports torch."""

from __future__ import annotations

import time
import uuid
from typing import Any

Row = dict[str, Any]
UNNAMED_BYTES = "scratch and rounding"  # the `node`, in `peaks`, of memory that is not a tensor
# The options that shape a plan, other than the solver, the limit and the compiler. A column is
# null if its option has the default.
OPTION_COLUMNS = ("mode", "save", "recompute", "host_memory", "lazy_outputs", "inductor_options")
NOT_LOGGED = "(an object)"  # replaces a value in `inductor_options` that JSON cannot hold


def new_id() -> str:
    """Return a unique id that sorts by time.

    The random part does not come from any generator that users seed.
    """
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
