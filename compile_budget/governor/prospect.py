"""The room for one graph's next call, given the lap so far and what is known of the rest."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from compile_budget.governor.lap import Lap, Need, Use
from compile_budget.governor.lessons import Lessons
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.intervals import BACKWARD, FORWARD, HANDING, Integers, Intervals
from compile_budget.planning.patterns import Pattern, stacked
from compile_budget.planning.spread import affordable, widened

_MOST_MISJUDGED = 4


class Prospect:
    """`growth` is for a batch that is so many times as large as this one."""

    def __init__(
        self,
        lessons: Lessons,
        lap: Lap,
        uses: Mapping[str, Use],
        graph: str,
        elements: int,
        growth: float = 1.0,
    ) -> None:
        self._lessons, self._lap, self._uses, self._graph = lessons, lap, uses, graph
        self._elements, self._growth = elements, growth
        first = next(iter(uses), graph)
        self._size = growth * (uses[first].elements if first != graph else elements)
        self._patterns = [each for each in lessons.patterns(first) if graph in each.graphs]
        self._alike = [each for each in self._patterns if each.kind == lap.kind]
        self._graphs = [*dict.fromkeys([graph, *(x for y in self._patterns for x in y.graphs)])]

    @property
    def most_live(self) -> int:
        """How many calls of the graph have been seen to wait at once in a lap like this one."""
        return max((each.most_live[self._graph] or 1 for each in self._alike), default=0)

    @property
    def is_familiar(self) -> bool:
        return bool(self._alike) and not self._lap.is_strange

    @property
    def has_a_pattern(self) -> bool:
        return bool(self._patterns)

    @cached_property
    def _intervals(self) -> Intervals:
        return stacked(self._patterns, self._graphs, self._size)

    @cached_property
    def _ends(self) -> tuple[Integers, Integers]:
        """For each graph the least and the most that it may take."""
        pairs = np.array([self._ends_of(graph) for graph in self._graphs], np.int64)
        return pairs[:, 0], pairs.max(axis=1)

    def _ends_of(self, graph: str) -> tuple[Footprint, Footprint]:
        if graph in self._uses and graph != self._graph and self._growth == 1:
            return (self._uses[graph].footprint,) * 2
        elements = self._growth * self._elements
        if graph != self._graph:
            point = next(each for each in self._patterns if graph in each.graphs).points[-1]
            elements *= point.elements[graph] / point.elements[self._graph]
        return self._lessons.graphs[graph].ends(elements)

    def share(self, room: int) -> float:
        """How far all graphs that are yet to be called can go from lean to plain, or under 0."""
        least, most = self._ends
        if self._intervals.peak(least) > room:
            return -1.0
        return min(affordable(self._intervals, least, most - least, room), 1.0)

    def bounds(self, room: int) -> Footprint:
        least, most = self._ends
        # Plain compile's needs are an estimate, which must not keep it from room that is there.
        spare = min(affordable(self._intervals, 0 * most, most, room), _MOST_MISJUDGED)
        found = widened(self._intervals, least, (most * max(spare, 1)).astype(np.int64), room, [0])
        return Footprint(*found[0].clip(max=max(room, 0)).tolist())

    def most_with(self, footprint: Footprint, share: float) -> int:
        """The lap's peak, if the graphs to come take this share."""
        least, most = self._ends
        others = least + (max(share, 0) * (most - least)).astype(np.int64)
        return self._intervals.peak(self._with(others, footprint))

    def least_with(self, footprint: Footprint, may_free: bool) -> Need:
        """What the lap is sure to need. `may_free` is whether hooks may free its gradients."""
        if not self.is_familiar:
            lap = self._lap
            backward = HANDING if may_free or lap.gradients else BACKWARD
            own = max(footprint[FORWARD], footprint[backward])
            made = min(self._gradient_bytes(self._graph), own) * (own == footprint[BACKWARD])
            made *= backward == BACKWARD
            return Need(lap.gradients + made, lap.kept + own - made, 0)
        footprints = self._with(self._ends[0], footprint)
        return min((self._need_in(each, footprints) for each in self._alike), key=sum)

    def _need_in(self, pattern: Pattern, footprints: Integers) -> Need:
        gradients, outside = pattern.least_beside(self._size)
        own = footprints[[self._graphs.index(graph) for graph in pattern.graphs]]
        inside = np.tensordot(pattern.uses, own)
        peak = int((gradients + outside + inside).argmax())
        running = zip(pattern.graphs, pattern.uses[peak, :, BACKWARD], strict=True)
        made = min(
            sum(self._gradient_bytes(x) for x, is_running in running if is_running), inside[peak]
        )
        return Need(int(gradients[peak] + made), int(inside[peak] - made), int(outside[peak]))

    def _gradient_bytes(self, graph: str) -> int:
        """Of those that its backward makes, the ones that exist at its peak."""
        plan = self._lessons.graphs[graph].lowest.outlook.own.plan
        born, peak = plan.schedule.born_slot, int((plan.memory + plan.spared).argmax())
        values = {each.value for each in plan.graph.gradients}
        copies = enumerate(plan.schedule.copy_value)
        return sum(plan.graph.sizes[x] for copy, x in copies if x in values and born[copy] <= peak)

    def _with(self, footprints: Integers, own: Footprint) -> Integers:
        changed = footprints.copy()
        changed[0] = own
        if earlier := self._uses.get(self._graph):
            changed[0] = np.maximum(changed[0], earlier.footprint)
        return changed
