"""A compile makes millions of small objects, and each full collection walks them all."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def collecting(generations: int) -> Iterator[None]:
    """Inside, only this many of the youngest generations are collected unasked."""
    thresholds = gc.get_threshold()
    raised = [*thresholds[:generations], _NEVER]
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
