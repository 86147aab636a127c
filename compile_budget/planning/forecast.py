"""Predict a plan's footprint for a batch of another size than it was planned for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from compile_budget.planning.footprint import Footprint, callers_bytes, incoming_bytes
from compile_budget.planning.graph import Kind, Op, Value
from compile_budget.planning.simulator import Bytes, Plan, held_bytes

FIXED = -1  # the class of a value whose size does not follow the batch


class FootprintModel:
    """A plan's footprint as a function of how much its values grow.

    Values of one class grow by the same factor. `classes` gives each value's class, as a number
    from 0 or as `FIXED`. `given` is as in `footprint_of`.
    """

    def __init__(self, plan: Plan, classes: Sequence[int], given: int) -> None:
        self._boundary, self._spared = plan.boundary_slot, plan.spared
        numbers = range(max(classes, default=FIXED) + 1)
        callers_share = min(given / (incoming_bytes(plan) or 1), 1)

        def own_bytes(values: Sequence[Value]) -> Bytes:
            part = replace(plan, graph=replace(plan.graph, values=tuple(values), reserve=0))
            callers = callers_bytes(part, int(incoming_bytes(part) * callers_share))
            return held_bytes(part.graph, part.schedule) - part.away - callers

        def of_class(number: int) -> Bytes:
            pairs = zip(plan.graph.sizes, classes, strict=True)
            return own_bytes([Value(size * (own == number)) for size, own in pairs])

        shape = len(numbers), len(plan.memory)
        self._growing = np.array([*map(of_class, numbers)], float).reshape(shape)
        self._scratch = np.zeros(shape)
        extra = plan.memory + plan.spared + plan.away - plan.graph.reserve
        extra -= held_bytes(plan.graph, plan.schedule)
        for slot in np.flatnonzero(extra[:-1]).tolist():
            number, is_kernel = _class_of_slot(plan, classes, slot)
            if number != FIXED:
                (self._scratch if is_kernel else self._growing)[number, slot] += extra[slot]
        # A larger batch takes more tiles, not larger ones, and past some number their totals need
        # float32. Each entry has the slot, the class, the growth at which that happens, and the
        # bytes.
        self._jumps: list[tuple[int, int, float, int]] = []
        for slot, tiling in plan.tilings.items():
            most, size = _first_op(plan, slot).widening
            if size and tiling.tiles <= most:
                number, _ = _class_of_slot(plan, classes, slot)
                self._jumps += [(slot, number, most / tiling.tiles, size)] * (number != FIXED)
        own = plan.memory - callers_bytes(plan, given)
        self._fixed = own - self._growing.sum(axis=0) - self._scratch.sum(axis=0)

    def at(self, growth: Sequence[float], is_replanned: bool = False) -> Footprint:
        """Return the footprint when the values of each class grow by its factor in `growth`.

        A kernel's scratch or a tile need not shrink with the batch, unless `is_replanned`.
        """
        factors = np.array(growth[: len(self._growing)], float)
        own = self._fixed + factors @ self._growing
        own += (factors if is_replanned else factors.clip(min=1)) @ self._scratch
        for slot, number, most, size in () if is_replanned else self._jumps:
            own[slot] += size * (factors[number] > most)
        boundary = self._boundary
        backward, backward_freeing = (
            each[boundary + 1 :].max() for each in (own + self._spared, own)
        )
        parts = own[boundary], own[:boundary].max(initial=0), backward, backward_freeing
        return Footprint(*(max(round(part), 0) for part in parts))


def _first_op(plan: Plan, slot: int) -> Op:
    return plan.graph.ops[plan.schedule.steps[plan.schedule.slot_first_step[slot]]]


def _class_of_slot(plan: Plan, classes: Sequence[int], slot: int) -> tuple[int, bool]:
    """Return the class of the slot's largest value, and whether the slot is a kernel.

    A kernel's scratch may always grow, so its values of fixed size are ignored.
    """
    graph, schedule = plan.graph, plan.schedule
    is_kernel = _first_op(plan, slot).kind is Kind.KERNEL
    copies = (*schedule.slot_inputs[slot], *range(*schedule.slot_first_copy[slot : slot + 2]))
    values = [schedule.copy_value[copy] for copy in copies]
    values = [value for value in values if not is_kernel or classes[value] != FIXED]
    return classes[max(values, key=graph.sizes.__getitem__)] if values else FIXED, is_kernel
