"""What has been learnt of the step, and how a recorded lap adds to it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from compile_budget.device.meter import Reading
from compile_budget.governor.forms import Known
from compile_budget.governor.lap import Lap
from compile_budget.governor.recording import Recording
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.intervals import (
    BACKWARD,
    Event,
    Mark,
    after_backwards,
    intervals_of,
    most_live,
    pauses_of,
)
from compile_budget.planning.patterns import Pattern, Point

_CALLS = (Event.FORWARD, Event.BACKWARD, Event.RETAINED_BACKWARD)


class Lessons:
    def __init__(self) -> None:
        self.graphs: dict[str, Known] = {}
        self._patterns: dict[str, dict[Hashable, Pattern]] = defaultdict(dict)  # by first graph
        self._backwards: dict[Hashable, Sequence[tuple[int, int]]] = {}

    def patterns(self, first: str, kind: int | None = None) -> list[Pattern]:
        found = self._patterns[first].values()
        return [each for each in found if kind in (None, each.kind)]

    def learn(
        self, lap: Lap, recording: Recording, readings: Sequence[Reading], guess: int
    ) -> None:
        """`guess` stands for what lies outside the graphs, if the recording was blind."""
        graphs, marks = [*lap.uses], recording.marks
        calls = tuple((x.event, graphs[x.graph]) for x in marks if x.event in _CALLS)
        is_cleared = min(recording.gradients) < recording.first_gradients
        kind = calls, lap.kind, is_cleared
        starts = [i for i, mark in enumerate(marks) if mark.event in _CALLS[1:]]
        backwards = self._fates(lap, marks, readings, starts, kind, bool(recording.why_blind))
        by_mark = dict(zip(starts, backwards, strict=True))

        used = [
            self.graphs[graph].footprint(use.part, use.values, has_slack=False)
            for graph, use in lap.uses.items()
        ]
        nothing = [Footprint(0, 0, 0, 0)] * len(graphs)
        before = recording.first_gradients
        found = intervals_of(marks, readings, used, by_mark, lowest_level=-before)
        # An interval starts with the gradients that the mark before it saw.
        levels = [*zip([before, *recording.gradients], recording.gradients, strict=False)]
        parts_alone = {mark: (part, 0) for mark, (part, _) in by_mark.items()}
        gradients = intervals_of(marks, levels, nothing, parts_alone).base
        outside = (found.base + before - gradients).clip(min=0)
        if recording.why_blind:
            outside = np.full_like(outside, guess)

        most = {graph: most_live(marks, index) for index, graph in enumerate(graphs)}
        flags = [(int(flag), 0) for flag in after_backwards(marks)]
        is_settling = intervals_of(marks, flags, nothing, parts_alone).base > 0
        fresh = Pattern(graphs, lap.kind, found.uses, most, backwards, is_settling)
        known = self._patterns[graphs[0]]
        pattern = known.setdefault((kind, found.uses.tobytes()), fresh)
        is_firm = not (recording.why_blind or lap.runs_new_code or lap.is_mixed)
        elements = {graph: use.elements for graph, use in lap.uses.items()}
        pattern.add(Point(elements, gradients, outside, is_firm, bool(recording.why_blind)))
        for key in [x for x, y in known.items() if x[0] == kind and y is not pattern]:  # type: ignore[index]
            if known[key].points[0].is_guess:
                del known[key]

    def _fates(
        self,
        lap: Lap,
        marks: Sequence[Mark],
        readings: Sequence[Reading],
        starts: Sequence[int],
        kind: Hashable,
        is_blind: bool,
    ) -> Sequence[tuple[int, int]]:
        """Only a lean plan pauses wherever it can, so other laps rely on what those showed."""
        pauses = pauses_of(marks, readings)
        found: dict[int, tuple[int, int]] = {}
        for graph, seen in lap.sightings.items():
            known, part = self.graphs[graph], lap.uses[graph].part
            if not seen.given:
                continue
            fates = seen.fates(pauses, part.outlook.own.plan.graph)
            found |= fates.backwards
            known.held = tuple(sorted({*seen.held, *(known.held or ())}))
            known.given = min(known.given, math.floor(100 * seen.given_share) / 100)
            if part.is_lean and len(fates.freed) >= len(known.freed):
                known.freed = fates.freed
        backwards = [found.get(mark, (BACKWARD, 0)) for mark in starts]
        if is_blind:
            return backwards
        if all(use.part.is_lean or not use.part.parameters for use in lap.uses.values()):
            self._backwards[kind] = backwards
        return self._backwards.get(kind, backwards)
