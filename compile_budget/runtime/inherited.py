"""Tensors that a step starts with, and that would distort its peak as they are freed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.device.meter import Reading
from compile_budget.device.protocol import Device


@dataclass
class _Tensor:
    bytes: int
    is_counted: bool
    is_there: Callable[[], bool]
    marks: int  # how many it was still there at


class Inherited:
    """The last step's outputs, and gradients so far. Freeing one must not look like a saving."""

    def __init__(self, device: Device) -> None:
        self._device, self._marks = device, 0
        self._tensors: dict[int, _Tensor] = {}
        # Whether a CPU reports a free depends on when it was allocated, so these wait.
        self._held: list[torch.Tensor] = []

    def add_output(self, tensor: Any) -> None:
        if self._is_plain(tensor):
            storage = StorageWeakRef(tensor.untyped_storage())
            self._add(tensor, False, lambda: not storage.expired())

    def add_gradient(self, parameter: Any, is_counted: bool) -> None:
        tensor = getattr(parameter.grad, "_local_tensor", parameter.grad)
        if self._is_plain(tensor):
            address = id(parameter.grad)
            self._add(tensor, is_counted, lambda: id(parameter.grad) == address)

    def mark(self) -> None:
        for each in self._tensors.values():
            each.marks += each.marks == self._marks and each.is_there()
        self._marks += 1

    def corrected(self, reading: Reading, mark: int) -> Reading:
        """The peak of the span in which one is freed may come before that or after."""
        before, after = self._missing_at(mark - 1), self._missing_at(mark)
        level = reading.level + after
        return Reading(max(reading.peak + min(before, after), level), level)

    def _missing_at(self, mark: int) -> int:
        is_freed = not self._device.is_host
        return sum(
            each.bytes * (each.is_counted if mark < each.marks else is_freed)
            for each in self._tensors.values()
        )

    def _add(self, tensor: torch.Tensor, is_counted: bool, is_there: Callable[[], bool]) -> None:
        found = _Tensor(tensor.nbytes, is_counted, is_there, self._marks)
        if self._tensors.setdefault(tensor.data_ptr(), found) is found and self._device.is_host:
            self._held.append(tensor)

    def _is_plain(self, tensor: Any) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        return is_dense and tensor.device.type == self._device.place.type
