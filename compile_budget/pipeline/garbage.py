"""Put off garbage collection during a compile.

A compile creates millions of small objects, and each full collection would walk them all.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# This threshold is never reached in practice, and still fits the C int that `gc` stores it in.
_UNREACHABLE_THRESHOLD = 1 << 30


@contextmanager
def collecting(generations: int) -> Iterator[None]:
    """Let only this many of the youngest generations be collected automatically in the block."""
    thresholds = gc.get_threshold()
    raised = [*thresholds[:generations], _UNREACHABLE_THRESHOLD]
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
