"""Find which parameter gradients are freed as soon as a staged backward hands them to autograd."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.planning.graph import Freed
from compile_budget.step.readings import StageReading


class _HandOver(NamedTuple):
    """The gradients that one stage of a backward handed to autograd."""

    mark: int
    # The parameters whose gradients' memory may have been freed, and how much that is. An equal
    # gradient that was waiting for this one may have gone in its place, so only the allocator
    # can tell.
    gone: Sequence[int]
    bytes: int


class GradientLifetimes(NamedTuple):
    """The gradients that a graph's caller frees during the backward, and in which calls."""

    freed: Freed  # by position among the graph's inputs
    calls: Collection[int]


class HandOvers:
    """Records the hand-overs of one graph's staged backwards during one measured micro-batch."""

    def __init__(self, parameters: Collection[int]) -> None:
        self._parameters = parameters
        self._backwards: dict[int, list[_HandOver]] = {}  # by call
        self._latest: list[_HandOver] = []
        self._mark = 0
        self._storages: dict[int, tuple[StorageWeakRef, int]] = {}

    def begin(self, call: int) -> None:
        self._latest = self._backwards[call] = []

    def pause(self, mark: int, gradients: Mapping[int, torch.Tensor | None]) -> None:
        """Note the gradients that a stage hands over. `mark` is the index of its reading."""
        storages = {
            position: gradient.untyped_storage()
            for position, gradient in gradients.items()
            if position in self._parameters
            and gradient is not None
            and gradient.layout is torch.strided
        }
        self._mark = mark
        self._storages = {key: (StorageWeakRef(x), x.nbytes()) for key, x in storages.items()}

    def resume(self) -> None:
        """Note which of those gradients may have been freed while the backward was paused."""
        storages = self._storages
        gone = [key for key, (storage, _) in storages.items() if storage.expired()] or [*storages]
        size = sum(size for _, size in {storages[key] for key in gone})
        self._latest.append(_HandOver(self._mark, gone, size))

    def lifetimes(self, pauses: Mapping[int, StageReading]) -> GradientLifetimes:
        """Return the gradients that the allocator's readings confirm as freed.

        One plan serves all calls, so only those count that are common to the calls that free at
        least half as much as any other.
        """
        found = {
            call: [x for x in own if x.mark in pauses and pauses[x.mark].freed >= x.bytes > 0]
            for call, own in self._backwards.items()
        }
        totals = {call: sum(each.bytes for each in own) for call, own in found.items()}
        most = max(totals.values(), default=0)
        scratch = {
            call: {key: pauses[each.mark].scratch for each in own for key in each.gone}
            for call, own in found.items()
            if 2 * totals[call] >= most > 0
        }
        common = set.intersection(*map(set, scratch.values())) if scratch else set()
        freed = tuple((key, max(own[key] for own in scratch.values())) for key in sorted(common))
        return GradientLifetimes(freed, scratch.keys() if freed else ())
