"""Treat the static and dynamic forms of one graph as one, at the largest sizes that were seen.

Dynamo may hand any later call to the dynamic form, so that form must be planned for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from compile_budget.aot.surveyed import Surveyed
from compile_budget.planning.parts import Shapes
from compile_budget.planning.stretches import Mark


def merge_dynamic_forms(
    graphs: Sequence[Surveyed], marks: Sequence[Mark]
) -> tuple[list[Surveyed], list[Mark]]:
    leaders = [_leader_of(graph, graphs) for graph in graphs]
    for graph, leader in zip(graphs, leaders, strict=True):
        if graph is not leader:
            leader.absorb(graph)
    merged = list(dict.fromkeys(leaders))
    for graph in merged:
        graph.plan_for_largest()
    places = [merged.index(leader) for leader in leaders]
    return merged, [m._replace(graph=places[m.graph]) if m.graph >= 0 else m for m in marks]


def _leader_of(graph: Surveyed, graphs: Sequence[Surveyed]) -> Surveyed:
    """The latest form is the most general."""
    structure = graph.signature.structure
    alike = (other for other in reversed(graphs) if other.signature.structure == structure)
    return next(other for other in alike if other is graph or _accepts(other, graph.largest))


def _accepts(graph: Surveyed, shapes: Shapes) -> bool:
    pairs = [
        pair
        for traced, given in zip(graph.sizes.values(), shapes, strict=False)
        for pair in zip(traced, given, strict=False)
    ]
    fixed = [traced == given for traced, given in pairs if isinstance(traced, int)]
    return graph.is_dynamic and all(fixed)
