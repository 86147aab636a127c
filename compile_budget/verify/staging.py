"""Choose a backward's stages from its counted memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from compile_budget.device.protocol import Device
from compile_budget.emit.gradient_map import GradientMap
from compile_budget.planning.handovers import Segment, fewest_ends, lowest_peak
from compile_budget.planning.simulator import Bytes
from compile_budget.verify.dry_run import DryStep

# The parameters whose gradients each stage but the last hands over.
Groups = tuple[tuple[int, ...], ...]
# With no limit to meet, a lower peak is not worth more stages within this share, or these bytes.
_NEAR_ENOUGH, _FEW_BYTES = 1 / 32, 256 << 10


class Stages(NamedTuple):
    gradient_map: GradientMap
    planned: Groups  # what the limit needs
    optional: Groups  # for a call that finds gradients to add to, which the plan did not count on


class BackwardMemory(NamedTuple):
    """Series have a figure before the first event and after each, with all gradients held."""

    step: DryStep
    device: Device
    peaks: Bytes
    levels: Bytes
    has_slack: bool = True

    def segments(self, freed: Mapping[int, int]) -> list[Segment]:
        bounds = pairwise([self.step.backward, *(pause.events for pause in self.step.pauses)])
        return [
            Segment(
                int(self.peaks[start + 1 : end + 1].max(initial=self.levels[start])),
                int(self.levels[end]),
                sum(self._allocated(size) for each, size in pause.bytes.items() if each in freed),
                max((freed.get(each, 0) for each in pause.bytes), default=0),
            )
            for (start, end), pause in zip(bounds, self.step.pauses, strict=True)
        ]

    def _allocated(self, size: int) -> int:
        return size and self.device.rounded(size) + self.has_slack * self.device.slack(size)

    def ends(self, freed: Mapping[int, int], limit: int, is_exact: bool) -> list[int]:
        segments = self.segments(freed)
        if not is_exact:
            lowest = lowest_peak(segments)
            limit = max(limit, lowest + max(int(lowest * _NEAR_ENOUGH), _FEW_BYTES))
        return fewest_ends(segments, limit) if freed else []

    def groups(self, ends: Sequence[int]) -> Groups:
        pauses = self.step.pauses
        return tuple(
            tuple(each for pause in pauses[start + 1 : end + 1] for each in pause.bytes)
            for start, end in pairwise([-1, *ends])
        )
