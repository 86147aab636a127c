"""Summarise a plan's memory as the rest of the training step sees it: as a footprint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compile_budget.planning.frontier import Frontier
from compile_budget.planning.graph import Freed
from compile_budget.planning.relaxing import relaxed
from compile_budget.planning.schedule import Drops
from compile_budget.planning.simulator import Bytes, Plan, Simulator, held_bytes


class Footprint(NamedTuple):
    """The bytes that a plan keeps for its backward, and its peaks in forward and backward.

    All are on top of what the caller holds: the inputs, and in the backward the outputs too.
    """

    kept: int  # held from the end of the forward to the start of the backward
    forward: int
    backward: int  # the peak if all gradients stay in memory
    # The backward's peak if gradients are freed as they are handed over. The default leaves it
    # unbounded, for bounds that were stored without it.
    backward_freeing: int = 1 << 60

    @property
    def peak(self) -> int:
        """Return the highest part, counting the lower of the two backward peaks."""
        return max(self.kept, self.forward, min(self.backward, self.backward_freeing))

    def within(self, bounds: Footprint) -> bool:
        return all(used <= allowed for used, allowed in zip(self, bounds, strict=True))


def incoming_bytes(plan: Plan) -> int:
    """Return the bytes of the output gradients (tangents) that the backward starts from."""
    graph = plan.graph
    return sum(graph.sizes[value] for value in graph.ops[graph.groups[graph.boundary][0]].writes)


def callers_bytes(plan: Plan, given: int) -> Bytes:
    """Return, for each slot, the part of the plan's memory that counts as the caller's.

    `given` is how many bytes of the incoming gradients the caller allocated. The backward allocates
    the rest.
    """
    graph, boundary = plan.graph, plan.boundary_slot
    incoming = held_bytes(graph, plan.schedule, np.array(plan.schedule.born_slot) == boundary)
    paid = (incoming - max(int(incoming[boundary]) - given, 0)).clip(min=0)
    paid[boundary] = incoming[boundary] + graph.reserve
    paid[boundary] += sum(graph.sizes[value] for value in graph.released - plan.saved)
    paid[boundary:] += sum(graph.sizes[value] for value in graph.held_outputs)
    return paid


def footprint_of(plan: Plan, given: int) -> Footprint:
    """Return the plan's footprint, if the caller allocates `given` bytes of incoming gradients."""
    own, boundary = plan.memory - callers_bytes(plan, given), plan.boundary_slot
    backward, backward_freeing = (
        int(each[boundary + 1 :].max()) for each in (own + plan.spared, own)
    )
    return Footprint(
        int(own[boundary]), int(own[:boundary].max(initial=0)), backward, backward_freeing
    )


def relaxed_within(plan: Plan, bounds: Footprint | None = None, given: int = 0) -> Plan:
    """Return the plan sped up with larger tiles and earlier fetches, as far as `bounds` allow.

    No part of its footprint rises above its bound. Without `bounds`, no part rises at all.
    """
    if not (plan.tilings or plan.offloads):
        return plan
    used = footprint_of(plan, given)
    kept, forward, backward, backward_freeing = np.maximum(used, bounds or used)
    boundary = plan.boundary_slot
    later = np.minimum(backward - plan.spared[boundary + 1 :], backward_freeing)
    most = np.r_[np.full(boundary, forward), kept, later]
    return relaxed(plan, most - plan.memory + callers_bytes(plan, given))


def holding(plans: Sequence[Plan], held: Collection[int], freed: Freed = ()) -> list[Plan]:
    """Simulate one graph's plans again, for a caller that holds only the outputs at `held`.

    The gradients in `freed` are freed as they are handed over.
    """
    graph = plans[0].graph
    kept = (values for place, values in enumerate(graph.returned) if place in held)
    simulator = Simulator(replace(graph, released=graph.outputs.difference(*kept), freed=freed))
    return [simulator.run(plan.drops()) for plan in plans]


class ShiftedFrontier:
    """The peak solver under a limit that is not the same in every slot.

    `shift` returns, for each slot of a plan, the bytes to add before comparing with the limit.
    """

    def __init__(self, simulator: Simulator, plain: Plan, shift: Callable[[Plan], Bytes]) -> None:
        self._shift = shift
        shifted = _ShiftedSimulator(simulator, shift)
        self._frontier = Frontier(shifted, shifted.shifted(plain))

    def fastest_within(self, limit: int) -> Plan:
        plan = self._frontier.fastest_within(limit)
        return replace(plan, memory=plan.memory - self._shift(plan))


class _ShiftedSimulator(Simulator):
    """A simulator that adds a shift to the memory of each plan."""

    def __init__(self, simulator: Simulator, shift: Callable[[Plan], Bytes]) -> None:
        self.graph, self._simulator, self._shift = simulator.graph, simulator, shift

    def run(self, drops: Drops, may_overwrite_saved: bool = False) -> Plan:
        return self.shifted(self._simulator.run(drops, may_overwrite_saved))

    def shifted(self, plan: Plan) -> Plan:
        return replace(plan, memory=plan.memory + self._shift(plan))


def at_boundary(extra: int) -> Callable[[Plan], Bytes]:
    """Return a shift that leaves `extra` bytes free for the caller between forward and backward."""
    return lambda plan: (np.arange(len(plan.memory)) == plan.boundary_slot) * extra
