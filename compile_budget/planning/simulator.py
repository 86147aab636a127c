"""Simulate a schedule to find its memory and time. Every solver's plan goes through here."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from compile_budget.planning.fusion import FusedCost, fused_cost
from compile_budget.planning.graph import Graph, Tiling
from compile_budget.planning.handovers import Ready, ready_slots
from compile_budget.planning.offloads import Offload, away_bytes, offloads_of, waiting_seconds
from compile_budget.planning.schedule import Drops, Schedule, build_schedule

Bytes = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Plan:
    """A schedule of a graph's ops, with its simulated memory and time."""

    graph: Graph
    schedule: Schedule
    memory: Bytes  # for each slot, the most that is allocated while it runs
    seconds: float
    # The slot after which each freed gradient is handed over. Solvers assume the earliest.
    leaves: Ready = field(default_factory=dict)
    slot_seconds: Sequence[float] = ()
    tilings: Mapping[int, Tiling] = field(default_factory=dict)  # by slot
    offloads: tuple[Offload, ...] = ()

    @cached_property
    def away(self) -> Bytes:
        """Return, for each slot, the bytes that are offloaded and take no device memory."""
        return away_bytes(self.graph, self.offloads, len(self.memory))

    @cached_property
    def peak(self) -> int:
        return int(self.memory.max())

    @cached_property
    def handed(self) -> Bytes:
        """Return, for each slot, the bytes of the gradients already handed over and freed."""
        change = np.zeros(len(self.memory) + 1, np.int64)
        for gradient, slot in self.leaves.items():
            change[slot + 1] += self.graph.largest_sizes[gradient.value]
        return change[:-1].cumsum()

    @property
    def spared(self) -> Bytes:
        """Return, for each slot, the bytes saved over a backward that holds every gradient."""
        scratch = np.zeros(len(self.memory), np.int64)
        for gradient, slot in self.leaves.items():
            scratch[slot] = max(scratch[slot], self.graph.leaving[gradient])
        return self.handed - scratch

    def handing_over(self, leaves: Ready) -> Plan:
        """Return this plan with each gradient in `leaves` freed after its slot, and no others."""
        if not (leaves or self.leaves):
            return self
        plan = replace(self, leaves=leaves)
        return replace(plan, memory=self.memory + self.spared - plan.spared)

    def stage_ends(self, stages: Sequence[Collection[int]]) -> list[int]:
        """Return the first slot after which each stage of the backward can end.

        Each stage is the set of parameters whose gradients it hands over. Stages end in order.
        """
        ready = ready_slots(self.graph, self.schedule, self.graph.gradients if stages else ())
        slots = {parameter: slot for each, slot in ready.items() for parameter in each.parameters}
        ends = (max(slots.get(parameter, 0) for parameter in stage) for stage in stages)
        return [*accumulate(ends, max, initial=self.boundary_slot + 1)][1:]

    def in_stages(self, stages: Sequence[Collection[int]]) -> Plan:
        """Return this plan with its gradients handed over only at the ends of these stages.

        Gradients of parameters that are in no stage are handed over at the end of the backward.
        """
        slots = {
            x: end
            for end, stage in zip(self.stage_ends(stages), stages, strict=False)
            for x in stage
        }
        end = len(self.memory) - 1
        return self.handing_over(
            {each: max(slots.get(x, end) for x in each.parameters) for each in self.leaves}
        )

    @cached_property
    def boundary_slot(self) -> int:
        return self.schedule.time_first_slot[self.graph.boundary]

    @cached_property
    def saved(self) -> frozenset[int]:
        """Return the forward's values that the backward reads without recomputing them."""
        schedule = self.schedule
        first_backward_copy = schedule.slot_first_copy[self.boundary_slot]
        return frozenset(
            schedule.copy_value[copy]
            for inputs in schedule.slot_inputs[self.boundary_slot + 1 :]
            for copy in inputs
            if copy < first_backward_copy
        )

    @property
    def saved_bytes(self) -> int:
        """Return the bytes of the saved values that stay on the device."""
        return sum(self.graph.sizes[value] for value in self.saved) - self.host_bytes

    @property
    def host_bytes(self) -> int:
        return sum(self.graph.sizes[offload.value] for offload in self.offloads)

    @cached_property
    def repeats(self) -> list[int]:
        """Return the ops that are recomputed, once for each extra run."""
        seen: set[int] = set()
        repeats = []
        for index in self.schedule.steps:
            if index in seen:
                repeats.append(index)
            seen.add(index)
        return repeats

    @property
    def recomputed_flops(self) -> int:
        return sum(self.graph.ops[index].flops for index in self.repeats)

    @property
    def digest(self) -> str:
        """Return a short hash that is the same for equal plans of one graph."""
        program = repr((self.schedule.steps, self.schedule.last_slot))
        program += repr((self.tilings, self.offloads)) if self.tilings or self.offloads else ""
        return hashlib.sha256(program.encode()).hexdigest()[:16]

    def drops(self) -> dict[int, list[int]]:
        """Return drops that reproduce this schedule: each copy is dropped after its last reader."""
        drops: dict[int, list[int]] = {}
        for value, time in zip(self.schedule.copy_value, self.schedule.last_time, strict=True):
            times = drops.setdefault(value, [])
            if not times or time > times[-1]:
                times.append(time)
        return drops


def held_bytes(graph: Graph, schedule: Schedule, copies: NDArray[np.bool_] | None = None) -> Bytes:
    """Return, for each slot, the bytes of the live copies, or of those in the mask `copies`.

    Copies that exist only inside one fused run are left out, because `fusion` counts them.
    """
    born, last = np.array(schedule.born_slot, int), np.array(schedule.last_slot, int)
    kernel_slots = np.array(
        [graph.is_kernel[schedule.steps[s]] for s in schedule.slot_first_step[:-1]]
    )
    exists = (last > born) | kernel_slots[born]
    sizes = np.array(graph.largest_sizes, np.int64)[schedule.copy_value]
    sizes *= exists if copies is None else exists & copies
    change = np.zeros(len(kernel_slots) + 1, np.int64)
    np.add.at(change, born, sizes)
    np.subtract.at(change, last + 1, sizes)
    return np.cumsum(change[:-1])


class Simulator:
    """A builder of one graph's plans.

    It caches the cost of fused runs, most of which are the same from one plan to the next.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._fused: dict[tuple[tuple[int, ...], ...], FusedCost] = {}

    def run(self, drops: Drops, may_overwrite_saved: bool = False) -> Plan:
        """Return the plan that drops values at these times and recomputes them when needed.

        `may_overwrite_saved` lets the backward write over saved values, as plain compile's does.
        """
        graph = self.graph
        schedule = build_schedule(graph, drops)
        steps, first_step, first_copy = (
            schedule.steps,
            schedule.slot_first_step,
            schedule.slot_first_copy,
        )
        value_of, last = schedule.copy_value, schedule.last_slot
        boundary_slot = schedule.time_first_slot[graph.boundary]
        extra: list[int] = []
        seconds: list[float] = []
        tilings: dict[int, Tiling] = {}
        for slot, inputs in enumerate(schedule.slot_inputs):
            index = steps[first_step[slot]]
            if graph.is_kernel[index]:
                if slot and not graph.is_kernel[steps[first_step[slot - 1]]]:
                    extra[-1] += graph.ops[index].staging
                extra.append(graph.ops[index].workspace)
                seconds.append(graph.ops[index].seconds)
                if graph.ops[index].tilings:
                    tilings[slot] = graph.ops[index].tilings[0]
                continue
            protects_saved = slot > boundary_slot and not may_overwrite_saved
            first_overwritable = first_copy[boundary_slot + 1] if protects_saved else 0
            written = range(first_copy[slot], first_copy[slot + 1])
            key = (
                tuple(steps[first_step[slot] : first_step[slot + 1]]),
                tuple([value_of[copy] for copy in written if last[copy] > slot]),
                tuple([value_of[c] for c in inputs if last[c] == slot and c >= first_overwritable]),
            )
            cost = self._fused.get(key)
            if cost is None:
                cost = self._fused[key] = fused_cost(graph, *key)
            extra.append(cost.extra_bytes)
            seconds.append(cost.seconds)
        memory = held_bytes(graph, schedule) + np.array(extra, np.int64) + graph.reserve
        if offloads := offloads_of(graph, schedule):
            memory -= away_bytes(graph, offloads, len(memory))
        total = sum(seconds) + waiting_seconds(graph, offloads, seconds)
        plan = Plan(graph, schedule, memory, total, {}, seconds, tilings, offloads)
        return plan.handing_over(ready_slots(graph, schedule, [*graph.leaving]))
