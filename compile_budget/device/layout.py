"""Describe a tensor without its values."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """A tensor's shape, strides, dtype and device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def blank(self) -> torch.Tensor:
        """Return an uninitialized tensor with this layout."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def bytes(self) -> int:
        """The bytes of storage from its first element to its last, gaps included."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def touched_bytes(self) -> int:
        """The bytes that reading it touches, without gaps or broadcast repeats."""
        return min(self.elements * self.dtype.itemsize, self.bytes)

    @property
    def is_broadcast(self) -> bool:
        return any(step == 0 for _, step in self.order)

    @property
    def order(self) -> tuple[tuple[int, int], ...]:
        """The size and stride of each dimension not of size 1. Equivalent layouts agree on it."""
        return tuple(pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1)
