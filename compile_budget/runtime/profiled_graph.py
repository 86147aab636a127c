"""What one step showed of one of its graphs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from compile_budget.capture.signature import paired, sizes_given, symbols_in
from compile_budget.compat.autograd import real_tensors
from compile_budget.config.options import Options
from compile_budget.ir.sizes import planned_sizes
from compile_budget.partition.choice import Choice
from compile_budget.partition.planner import Planner
from compile_budget.planning.intervals import Mark
from compile_budget.planning.quotas import Shapes
from compile_budget.runtime.sightings import Sightings
from compile_budget.verify.outlook import Outlook


class ProfiledGraph(Sightings):
    def __init__(self, options: Options, choice: Choice, outlook: Outlook | None) -> None:
        """`options` are the user's. `choice` has the lean plan that ran, and the candidates."""
        capture = choice.request.capture
        super().__init__(sorted(choice.translation.returned), [*capture.parameters])
        self.options, self.choice, self.name = options, choice, options.name or capture.step_name
        self.signature, self.owners, self.sizes = capture.signature, capture.owners, capture.sizes
        self.largest, self.calls, self.outlook = self.signature.shapes, 0, outlook

    @property
    def device(self) -> torch.device:
        return self.choice.translation.device.place

    @property
    def is_dynamic(self) -> bool:
        return bool(symbols_in(self.sizes.values()))

    def count_call(self, args: Sequence[Any]) -> None:
        self.calls += 1
        self._grow_to(tuple(sizes_given(args[position]) for position in self.sizes))

    def absorb(self, other: ProfiledGraph) -> None:
        self.calls += other.calls
        self.given += other.given
        self.alive += other.alive
        self.hand_overs.backwards |= other.hand_overs.backwards
        self.owners = [*self.owners, *other.owners]
        self._grow_to(other.largest)

    def plan_for_largest(self) -> None:
        if self.largest != self.signature.shapes:
            request, joint = self.choice.request, self.choice.traced
            with planned_sizes(paired(self.sizes.values(), self.largest)), real_tensors():
                self.choice = Planner(joint, request.options, {}).own(request)
            self.signature = self.signature._replace(shapes=self.largest)

    def _grow_to(self, shapes: Shapes) -> None:
        pairs = zip_longest(self.largest, shapes[: len(self.largest)])
        self.largest = tuple(tuple(map(max, ours, theirs or ours)) for ours, theirs in pairs)


def merge_dynamic_forms(
    graphs: Sequence[ProfiledGraph], marks: Sequence[Mark]
) -> tuple[list[ProfiledGraph], list[Mark]]:
    """Treat the static and dynamic forms of one graph as one, at the largest sizes seen.

    Dynamo may hand any later call to the dynamic form, so it must be planned for all of them.
    """
    leaders = [_leader_of(graph, graphs) for graph in graphs]
    for graph, leader in zip(graphs, leaders, strict=True):
        if graph is not leader:
            leader.absorb(graph)
    merged = list(dict.fromkeys(leaders))
    for graph in merged:
        graph.plan_for_largest()
    places = [merged.index(leader) for leader in leaders]
    return merged, [m._replace(graph=places[m.graph]) if m.graph >= 0 else m for m in marks]


def _leader_of(graph: ProfiledGraph, graphs: Sequence[ProfiledGraph]) -> ProfiledGraph:
    """The latest form is the most general."""
    structure = graph.signature.structure
    alike = (other for other in reversed(graphs) if other.signature.structure == structure)
    return next(other for other in alike if other is graph or _accepts(other, graph.largest))


def _accepts(graph: ProfiledGraph, shapes: Shapes) -> bool:
    pairs = [
        pair
        for traced, given in zip(graph.sizes.values(), shapes, strict=False)
        for pair in zip(traced, given, strict=False)
    ]
    fixed = [traced == given for traced, given in pairs if isinstance(traced, int)]
    return graph.is_dynamic and all(fixed)
