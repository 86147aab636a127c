"""When each gradient can leave the backward, and how few stages keep a limit."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from compile_budget.planning.graph import Gradient, Graph
from compile_budget.planning.schedule import Schedule

Ready = dict[Gradient, int]


def ready_slots(graph: Graph, schedule: Schedule, gradients: Sequence[Gradient]) -> Ready:
    """The slot after which nothing, not even a recomputation, reads a gradient or its parameter."""
    if not gradients:
        return {}
    step_slots = np.repeat(np.arange(len(schedule.slot_inputs)), np.diff(schedule.slot_first_step))
    last_runs = np.zeros(len(graph.ops), int)
    np.maximum.at(last_runs, schedule.steps, step_slots)
    last = last_runs.tolist()
    return {gradient: max(last[index] for index in gradient.ops) for gradient in gradients}


class Segment(NamedTuple):
    """A backward up to its next chance of a hand-over. Its bytes hold all gradients so far."""

    peak: int
    level: int  # at its end
    freed: int  # if what it finished is handed over
    scratch: int  # that the hand-over itself takes, as in a hook


def peak_with(segments: Sequence[Segment], ends: Collection[int]) -> int:
    """If stages end with these segments, and with the last."""
    peak = gone = waiting = scratch = 0
    for index, segment in enumerate(segments):
        peak = max(peak, segment.peak - gone)
        waiting, scratch = waiting + segment.freed, max(scratch, segment.scratch)
        if index in ends or index == len(segments) - 1:
            peak = max(peak, segment.level + scratch - gone)
            gone, waiting, scratch = gone + waiting, 0, 0
    return peak


def lowest_peak(segments: Sequence[Segment]) -> int:
    return peak_with(segments, range(len(segments)))


def fewest_ends(segments: Sequence[Segment], limit: int) -> list[int]:
    """Those of all stages but the last, for this limit or else for the lowest peak."""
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
