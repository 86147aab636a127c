"""Simulate how CUDA's caching allocator splits segments into blocks, at its default settings."""

from __future__ import annotations

from collections.abc import Sequence

from compile_budget.device.protocol import Change

# The sizes below are the allocator's own constants, and must match torch's.
_MIB = 1 << 20
_ROUNDING_BYTES = 512  # every request is rounded up to a multiple of this
LARGEST_SMALL = _MIB  # small requests have segments of their own
LARGEST_UNSPLIT = _MIB  # a large block keeps a remainder of up to this
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGEST_MEDIUM = 2 * _MIB, 20 * _MIB, 10 * _MIB
_WORKSPACE = -1  # the block number for cuBLAS's workspace, which no tensor has


def rounded(size: int, step: int = _ROUNDING_BYTES) -> int:
    return -(-size // step) * step


class _Pool:
    """A simulated memory pool, which serves each request from the smallest free span that fits."""

    def __init__(self) -> None:
        self.segments: list[int] = []
        # A span is its size, its segment and its start.
        self._free: dict[bool, set[tuple[int, int, int]]] = {True: set(), False: set()}
        self._taken: dict[int, tuple[bool, int, int, int]] = {}

    def apply(self, change: Change) -> None:
        if change.bytes > 0:
            self._take(change.block, rounded(change.bytes))
        elif change.block in self._taken:
            self._release(*self._taken.pop(change.block))

    def release_all(self) -> None:
        while self._taken:
            self._release(*self._taken.popitem()[1])

    def _take(self, block: int, size: int) -> None:
        is_small = size <= LARGEST_SMALL
        free = self._free[is_small]
        span = min((span for span in free if span[0] >= size), default=None)
        if span is None:
            shared = _SMALL_SEGMENT if is_small else _MEDIUM_SEGMENT
            self.segments.append(shared if size < _LARGEST_MEDIUM else rounded(size, 2 * _MIB))
            # New memory is mapped below the old, and of equal spans the lowest is taken.
            span = self.segments[-1], -len(self.segments), 0
        free.discard(span)
        length, segment, start = span
        if length - size > (0 if is_small else LARGEST_UNSPLIT):
            free.add((length - size, segment, start + size))
            length = size
        self._taken[block] = is_small, length, segment, start

    def _release(self, is_small: bool, length: int, segment: int, start: int) -> None:
        free, end = self._free[is_small], start + length
        for span in [span for span in free if span[1] == segment]:
            if span[2] == end or span[2] + span[0] == start:
                free.remove(span)
                start, end = min(start, span[2]), max(end, span[2] + span[0])
        free.add((end - start, segment, start))


def reserved_by(forward: Sequence[Change], backward: Sequence[Change], blas_workspace: int) -> int:
    """Return the bytes that a new CUDA graph pool reserves over a warm-up and a recorded step."""
    pool = _Pool()
    for _ in range(2):
        for half in (forward, backward):
            # Inductor drops cuBLAS's workspace around each half, so that it lies in the pool.
            for change in (Change(_WORKSPACE, blas_workspace), *half, Change(_WORKSPACE, -1)):
                pool.apply(change)
        pool.release_all()
    return sum(pool.segments)
