"""Find when the backward can hand each gradient to autograd, and how few stages meet a limit."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from compile_budget.planning.graph import Gradient, Graph
from compile_budget.planning.schedule import Schedule

# Maps a gradient to the slot after which it is handed over.
Ready = dict[Gradient, int]


def ready_slots(graph: Graph, schedule: Schedule, gradients: Sequence[Gradient]) -> Ready:
    """Map each gradient to the last slot that uses it or its parameter, recomputations included."""
    if not gradients:
        return {}
    step_slots = np.repeat(np.arange(len(schedule.slot_inputs)), np.diff(schedule.slot_first_step))
    last_runs = np.zeros(len(graph.ops), int)
    np.maximum.at(last_runs, schedule.steps, step_slots)
    last = last_runs.tolist()
    return {gradient: max(last[index] for index in gradient.ops) for gradient in gradients}


class Segment(NamedTuple):
    """The part of a backward between two points at which it could hand gradients over.

    `peak` and `level` are bytes, and assume that no gradient has been freed so far.
    """

    peak: int
    level: int  # the bytes held at its end
    freed: int  # the bytes freed by handing over the gradients that it finished
    scratch: int  # the temporary bytes of the hand-over itself, as in a hook


def peak_with(segments: Sequence[Segment], ends: Collection[int]) -> int:
    """Return the backward's peak if stages end after the segments in `ends`, and after the last."""
    peak = gone = waiting = scratch = 0
    for index, segment in enumerate(segments):
        peak = max(peak, segment.peak - gone)
        waiting, scratch = waiting + segment.freed, max(scratch, segment.scratch)
        if index in ends or index == len(segments) - 1:
            peak = max(peak, segment.level + scratch - gone)
            gone, waiting, scratch = gone + waiting, 0, 0
    return peak


def lowest_peak(segments: Sequence[Segment]) -> int:
    """Return the backward's peak if every segment is a stage of its own."""
    return peak_with(segments, range(len(segments)))


def fewest_ends(segments: Sequence[Segment], limit: int) -> list[int]:
    """Return the fewest segments after which a stage must end to meet the limit.

    The last stage's end is left out. If the limit is out of reach, aim for the lowest peak.
    """
    limit = max(limit, lowest_peak(segments))
    ends: list[int] = []
    start = gone = 0
    while True:
        end, scratch = start, 0
        for index in range(start, len(segments)):
            scratch = max(scratch, segments[index].scratch)
            if segments[index].peak - gone > limit:
                break
            if segments[index].level + scratch - gone <= limit:
                end = index
        if end == len(segments) - 1:
            return ends
        ends.append(end)
        gone += sum(segment.freed for segment in segments[start : end + 1])
        start = end + 1
