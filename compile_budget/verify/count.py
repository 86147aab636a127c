"""What a compiled graph really allocates.

The simulator models the compiler. This is the check on that model: no plan is said to fit until
the code that will run has been counted.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from compile_budget.codegen.compilers import Half
from compile_budget.device.protocol import Change, Device
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.simulator import Bytes, Plan
from compile_budget.scratch.calls import Call
from compile_budget.scratch.workspace import Basis, workspace_of
from compile_budget.translate.translation import Translation
from compile_budget.verify.dry_run import Event, dry_step


class Count(NamedTuple):
    """The most that is allocated in each part of the step."""

    forward: int
    turn: int
    backward: int
    least_peak: int  # if the allocator hands out no more than it must
    footprint: Footprint
    unknown: frozenset[str]  # kernels whose scratch cannot be found out
    without_room: frozenset[str]  # and those that too little memory was free to try

    def over(self, plan: Plan) -> Bytes:
        """The plan's timeline, cut down or raised to these figures."""
        memory, turn = plan.memory.copy(), plan.turn_slot
        for part, most in zip(np.split(memory, [turn, turn + 1]), self[:3], strict=True):
            if len(part):
                part[part.argmax()] = most
                part.clip(max=most, out=part)
        return memory


def count_of(
    translation: Translation, plan: Plan, halves: Sequence[Half], allowance: int, given: int
) -> Count:
    """Trials may take `allowance`. The caller makes `given` bytes of the incoming gradients."""
    device, graph = translation.device, plan.graph
    step = dry_step(translation, graph.released, *halves)
    events, turn, back = step.events, step.turn, step.backward
    levels, least = _levels(events, device), _levels(events, device, has_slack=False)

    calls = {i: x for i, x in enumerate(events, 1) if isinstance(x, Call) and x.device is device}
    keys = {index: repr(call) for index, call in calls.items()}
    distinct = {keys[index]: call for index, call in calls.items()}
    found = {key: workspace_of(call, allowance) for key, call in distinct.items()}
    most = levels + graph.reserve
    for index, key in keys.items():
        scratch = found[key].scratch
        most[index] += device.rounded(scratch.bytes) + device.slack(*scratch)
        least[index] += scratch.bytes
    for series in (most, least):
        series[-1] += graph.ops[graph.groups[-1][0]].workspace

    incoming, held = (_levels(events, device, blocks) for blocks in (step.incoming, step.held))
    own = most - held - (incoming - max(int(incoming[back]) - given, 0)).clip(min=0)
    forward, backward = int(most[: turn + 1].max()), int(most[back:].max())
    kept = int(levels[back] - held[back] - incoming[back])
    footprint = Footprint(kept, forward, int(own[back:].max()))
    if any(half.is_replayed for half in halves):
        # A CUDA graph's pool is held for good, whatever lies in it.
        pool = device.pool_bytes(_changes(events[:turn]), _changes(events[turn:]))
        pool = pool + graph.reserve if pool else 0
        backward, footprint = max(backward, pool), Footprint(*(max(x, pool) for x in footprint))

    def named(basis: Basis) -> frozenset[str]:
        return frozenset(str(distinct[key].op) for key in found if found[key].basis is basis)

    return Count(
        forward=forward,
        turn=int(most[turn : back + 1].max()),
        backward=backward,
        least_peak=int(least.max()),
        footprint=footprint,
        unknown=named(Basis.UNKNOWN),
        without_room=named(Basis.NO_ROOM),
    )


def _changes(events: Sequence[Event]) -> list[Change]:
    return [event for event in events if isinstance(event, Change)]


def _levels(
    events: Sequence[Event],
    device: Device,
    blocks: Collection[int] | None = None,
    has_slack: bool = True,
) -> Bytes:
    """Of these blocks, before the first event and after each."""
    changes = np.zeros(len(events) + 1, np.int64)
    for index, event in enumerate(events, 1):
        if isinstance(event, Change) and (blocks is None or event.block in blocks):
            size = device.rounded(abs(event.bytes)) + has_slack * device.slack(abs(event.bytes))
            changes[index] = size if event.bytes > 0 else -size
    return changes.cumsum()
