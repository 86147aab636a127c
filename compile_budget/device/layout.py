"""A tensor without its values."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def blank(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def bytes(self) -> int:
        """From its first element to its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def touched_bytes(self) -> int:
        return min(self.elements * self.dtype.itemsize, self.bytes)

    @property
    def is_broadcast(self) -> bool:
        return any(step == 0 for _, step in self.order)

    @property
    def order(self) -> tuple[tuple[int, int], ...]:
        """Equal for tensors that are laid out alike."""
        return tuple(pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1)
