"""Gradients that earlier steps left, which this step would otherwise have had to allocate."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from compile_budget.device import device_at


@dataclass
class _Leftover:
    parameter: nn.Parameter
    gradient: weakref.ref[torch.Tensor]
    version: int
    device: torch.device
    bytes: int
    marks: int = 0  # how many it was still in place at

    @property
    def is_in_place(self) -> bool:
        return self.parameter.grad is not None and self.parameter.grad is self.gradient()

    @property
    def is_touched(self) -> bool:
        gradient = self.parameter.grad
        return gradient is None or not self.is_in_place or gradient._version != self.version


class Leftovers:
    def __init__(self) -> None:
        # Parameters outside every compiled graph count too, and only the collector knows them all.
        parameters = (item for item in gc.get_objects() if issubclass(type(item), nn.Parameter))
        pairs = [(p, p.grad) for p in parameters if p.is_leaf and type(p.grad) is torch.Tensor]
        self._all = [
            _Leftover(p, weakref.ref(grad), grad._version, grad.device, grad.nbytes)
            for p, grad in pairs
            if grad.layout is torch.strided
        ]
        # The profiler may or may not report freeing them, so on a CPU they are not freed yet.
        self._held = [grad for _, grad in pairs if grad.is_cpu]

    def mark(self) -> None:
        for leftover in self._all:
            leftover.marks += leftover.is_in_place

    def corrections(self, device: torch.device, marks: int) -> list[tuple[int, int]]:
        """What to add to the peak and the level at each mark. Other models add nothing."""
        ours = [each for each in self._all if each.device == device and each.is_touched]
        is_host = device_at(device).is_host
        levels = [
            sum(each.bytes for each in ours if not is_host or each.marks > mark)
            for mark in range(-1, marks)
        ]
        return list(pairwise(levels))
