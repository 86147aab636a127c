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
# Each stage adds overhead to the backward. Without a limit to meet, the peak may therefore exceed
# the lowest possible by this share or by these bytes, whichever is more, if that saves stages.
# Smaller values would add stages for a negligible gain.
_PEAK_TOLERANCE_SHARE, _PEAK_TOLERANCE_BYTES = 1 / 32, 256 << 10


class Stages(NamedTuple):
    """Where a backward pauses to hand gradients to autograd."""

    gradient_map: GradientMap
    planned: Groups  # the stages that the limit needs
    # The stages for a call that accumulates into existing gradients. The plan does not rely on
    # them.
    optional: Groups


class BackwardMemory(NamedTuple):
    """The counted memory of a step in which no gradient is freed.

    `peaks` and `levels` have one figure before the first event and one after each. Only `peaks`
    includes the kernels' scratch memory.
    """

    step: DryStep
    device: Device
    peaks: Bytes
    levels: Bytes
    has_slack: bool = True

    def segments(self, freed: Mapping[int, int]) -> list[Segment]:
        """Split the backward at each point where it could pause.

        `freed` maps each parameter whose gradient is freed to the bytes that its hand-over takes.
        """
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
        """Return the fewest segments after which to pause, so that the peak is within `limit`.

        Unless `is_exact`, a peak slightly above the lowest possible is good enough too.
        """
        segments = self.segments(freed)
        if not is_exact:
            lowest = lowest_peak(segments)
            limit = max(
                limit, lowest + max(int(lowest * _PEAK_TOLERANCE_SHARE), _PEAK_TOLERANCE_BYTES)
            )
        return fewest_ends(segments, limit) if freed else []

    def groups(self, ends: Sequence[int]) -> Groups:
        """Return the parameters that each stage hands over, if the stages end at `ends`."""
        pauses = self.step.pauses
        return tuple(
            tuple(each for pause in pauses[start + 1 : end + 1] for each in pause.bytes)
            for start, end in pairwise([-1, *ends])
        )
