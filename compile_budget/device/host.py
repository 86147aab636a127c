"""Manage the pinned host memory that tensors are offloaded to, and the copies to and from it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Wait = Callable[[], object]
# Torch rounds each pinned allocation up to a power of two, so every slab has such a size. The cap
# bounds what the last slab can leave unused.
_MAX_SLAB_BYTES = 1 << 30


class Extent(NamedTuple):
    """A range of bytes in one slab of pinned memory."""

    slab: int
    start: int
    stop: int


class Link:
    """A pool of pinned host memory, with asynchronous copies between it and one device.

    Copies run one after another, so an extent can be reused once its last copy has been queued.
    """

    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []
        self._free: list[Extent] = []
        self._returned: list[Extent] = []  # A finalizer may add to it at any time.
        self._lock = threading.Lock()

    def allocate(self, size: int) -> torch.Tensor:
        """Return `size` bytes of host memory that the device can copy without the CPU's help."""
        raise NotImplementedError

    def start(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Wait:
        """Queue a copy for each `(target, source)` pair, to run after the device's work so far.

        Return a function that makes the device's later work wait for the copies.
        """
        raise NotImplementedError

    @property
    def held_bytes(self) -> int:
        return sum(map(len, self._slabs))

    def take(self, size: int, most: int) -> list[Extent] | None:
        """Return extents of `size` bytes in all, or None if the pool would exceed `most` bytes.

        Slabs are kept for later steps.
        """
        with self._lock:
            self._collect()
            missing = size - sum(stop - start for _, start, stop in self._free)
            if missing > max(most - self.held_bytes, 0):
                return None
            while missing > 0:
                fits = 1 << (most - self.held_bytes).bit_length() - 1
                length = min(1 << (missing - 1).bit_length(), fits, _MAX_SLAB_BYTES)
                self._slabs.append(self.allocate(length))
                self._free.append(Extent(len(self._slabs) - 1, 0, length))
                missing -= length
            taken = []
            while size:
                extent = self._free.pop(0)
                if (stop := extent.start + size) < extent.stop:
                    self._free.insert(0, extent._replace(start=stop))
                    extent = extent._replace(stop=stop)
                taken.append(extent)
                size -= extent.stop - extent.start
            return taken

    def give_back(self, extents: Sequence[Extent]) -> None:
        self._returned.extend(extents)

    def _collect(self) -> None:
        """Move the returned extents to the free list, merging those that are adjacent."""
        returned = [self._returned.pop() for _ in range(len(self._returned))]
        extents, self._free = sorted([*self._free, *returned]), []
        for extent in extents:
            if self._free and self._free[-1][::2] == extent[:2]:
                extent = extent._replace(start=self._free.pop().start)
            self._free.append(extent)

    def pairs(
        self, extents: Sequence[Extent], flat: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pair each extent's host memory with the matching part of the device tensor `flat`."""
        parts = flat.view(torch.uint8).split([stop - start for _, start, stop in extents])
        memory = (self._slabs[slab][start:stop] for slab, start, stop in extents)
        return [*zip(memory, parts, strict=True)]


class CudaLink(Link):
    """A link that copies on its own CUDA stream, so that copies overlap with compute."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place, self._stream = place, torch.cuda.Stream(place)

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Wait:
        self._stream.wait_stream(torch.cuda.current_stream(self._place))
        with torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        done = self._stream.record_event()
        return lambda: torch.cuda.current_stream(self._place).wait_event(done)
