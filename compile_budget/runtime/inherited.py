"""Tensors that a step starts with, and that would distort its peak as they are freed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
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
        self.beside: dict[int, int] = {}  # the sizes of the gradients that are not counted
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
            self.beside[address] = 0 if is_counted else tensor.nbytes
            self._add(tensor, is_counted, lambda: id(parameter.grad) == address)

    def mark(self) -> None:
        for each in self._tensors.values():
            each.marks += each.marks == self._marks and each.is_there()
        self._marks += 1

    def readings(self, spans: Sequence[Sequence[int]]) -> Iterator[Reading]:
        """From the allocator's changes between marks."""
        tensors = self._tensors.values()
        level = sum(each.bytes for each in tensors if each.is_counted)
        for mark, span in enumerate(spans):
            changes = [*span]
            for each in (each for each in tensors if each.marks == mark):
                if self._device.is_host:
                    changes += [-each.bytes] * each.is_counted
                elif not each.is_counted:
                    _drop_free_of(each.bytes, changes)
            levels = [*accumulate(changes, initial=level)]
            level = levels[-1]
            yield Reading(max(levels), level)

    def _add(self, tensor: torch.Tensor, is_counted: bool, is_there: Callable[[], bool]) -> None:
        found = _Tensor(tensor.nbytes, is_counted, is_there, self._marks)
        if self._tensors.setdefault(tensor.data_ptr(), found) is found and self._device.is_host:
            self._held.append(tensor)

    def _is_plain(self, tensor: Any) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        return is_dense and tensor.device.type == self._device.place.type


def _drop_free_of(size: int, changes: list[int]) -> None:
    """Events have no address. It is the first free, closest in size, of a block from before."""
    made: Counter[int] = Counter()
    older = []
    for place, change in enumerate(changes):
        if change > 0 or made[-change]:
            made[abs(change)] += 1 if change > 0 else -1
        elif -change >= size:
            older.append((-change, place))
    if older:
        del changes[min(older)[1]]
