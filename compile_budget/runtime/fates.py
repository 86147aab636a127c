"""What became of the gradients that a graph handed over during one measured step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.planning.graph import Freed
from compile_budget.planning.intervals import BACKWARD, HANDING, Pause


class _HandOver(NamedTuple):
    mark: int
    ranks: Sequence[int]  # of its parameters
    # Those whose memory may have been freed, and how much that is. An equal gradient that was
    # waiting for this one may have gone in its place, so only the allocator can tell.
    gone: Sequence[int]
    bytes: int


class Fates(NamedTuple):
    freed: Freed
    backwards: Mapping[int, tuple[int, int]]  # as `intervals_of` takes them


class HandOvers:
    def __init__(self, parameters: Sequence[int]) -> None:
        self._ranks = {position: rank for rank, position in enumerate(parameters)}
        self.backwards: dict[int, list[_HandOver]] = {}  # by the index of their first mark
        self._latest: list[_HandOver] = []
        self._mark = 0
        self._storages: dict[int, tuple[StorageWeakRef, int]] = {}

    def begin(self, mark: int) -> None:
        self._latest = self.backwards[mark] = []

    def pause(self, mark: int, gradients: Mapping[int, torch.Tensor | None]) -> None:
        storages = {
            self._ranks[position]: gradient.untyped_storage()
            for position, gradient in gradients.items()
            if position in self._ranks and gradient is not None and gradient.layout is torch.strided
        }
        self._mark = mark
        self._storages = {rank: (StorageWeakRef(x), x.nbytes()) for rank, x in storages.items()}

    def resume(self) -> None:
        storages = self._storages
        gone = [rank for rank, (storage, _) in storages.items() if storage.expired()] or [*storages]
        size = sum(size for _, size in {storages[rank] for rank in gone})
        self._latest.append(_HandOver(self._mark, [*storages], gone, size))

    def fates(self, pauses: Mapping[int, Pause], foreseen: int) -> Fates:
        """One plan serves all calls, so it counts on what those that free much have in common.

        `foreseen` is the scratch that a plan has at the end of its backward.
        """
        found = {
            mark: [
                each
                for each in own
                if each.mark in pauses and pauses[each.mark].freed >= each.bytes > 0
            ]
            for mark, own in self.backwards.items()
        }
        totals = {mark: sum(each.bytes for each in own) for mark, own in found.items()}
        most = max(totals.values(), default=0)
        scratch = {
            mark: {rank: pauses[each.mark].scratch for each in own for rank in each.gone}
            for mark, own in found.items()
            if 2 * totals[mark] >= most > 0
        }
        common = set.intersection(*map(set, scratch.values())) if scratch else set()
        freed = tuple((rank, max(own[rank] for own in scratch.values())) for rank in sorted(common))

        backwards = {}
        for mark, own in self.backwards.items():
            planned = common if mark in scratch else set()
            others = (x for x in own if x.mark in pauses and planned.isdisjoint(x.ranks))
            extra = max((pauses[each.mark].scratch for each in others), default=0)
            extra = extra if freed else max(extra - foreseen, 0)
            backwards[mark] = HANDING if planned else BACKWARD, extra
        return Fates(freed, backwards)
