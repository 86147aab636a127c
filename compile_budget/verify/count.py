"""Count the memory that a compiled graph really allocates.

The simulator models the compiler. This is the check on that model: no plan is said to fit until the
code that will run has been counted.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from compile_budget.codegen.compilers import CompiledHalf
from compile_budget.device.protocol import Change, Device
from compile_budget.emit.gradient_map import GradientMap
from compile_budget.partition.choice import Choice
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.handovers import peak_with
from compile_budget.planning.simulator import Bytes, Plan
from compile_budget.scratch.calls import KernelCall
from compile_budget.scratch.workspace import Basis, workspace_of
from compile_budget.verify.dry_run import Event, dry_forward, dry_step
from compile_budget.verify.staging import BackwardMemory, Stages


class Count(NamedTuple):
    """The counted memory of a compiled graph, in bytes.

    The first three fields are the peaks in the forward, at the forward/backward boundary and in the
    backward.
    """

    forward: int
    boundary: int
    backward: int
    least_peak: int  # the peak if the allocator never hands out a larger cached block
    unstaged_peak: int  # the peak if no gradient is freed during the backward
    footprint: Footprint
    stages: Stages | None
    unknown: frozenset[str]  # kernels whose scratch memory cannot be measured
    without_room: frozenset[str]  # kernels that too little memory was free to measure

    def over(self, plan: Plan) -> Bytes:
        """Return the plan's memory for each slot, adjusted to peak at the three counted figures."""
        memory, boundary = plan.memory.copy(), plan.boundary_slot
        for part, most in zip(np.split(memory, [boundary, boundary + 1]), self[:3], strict=True):
            if len(part):
                part[part.argmax()] = most
                part.clip(max=most, out=part)
        return memory


def count_of(
    choice: Choice, halves: Sequence[CompiledHalf], gradient_map: GradientMap | None, allowance: int
) -> Count:
    """Count the memory of a compiled forward and backward, and choose the backward's stages.

    Measuring a kernel's scratch memory may take up to `allowance` bytes.
    """
    device, graph, quota = choice.translation.device, choice.plan.graph, choice.request.quota
    step = dry_step(choice.translation, graph, gradient_map, *halves)
    events, boundary, backward_start = step.events, step.boundary, step.backward
    levels, (most, least, kernels) = (
        _levels(events, device),
        _with_scratch(events, device, allowance),
    )
    most += graph.reserve
    for each in (most, least):
        each[-1] += graph.ops[graph.groups[-1][0]].workspace

    # A footprint leaves out what the caller pays for: the outputs that it holds, and the incoming
    # gradients that it computes.
    incoming, held = (_levels(events, device, blocks) for blocks in (step.incoming, step.held))
    given = quota.given if quota else 0
    callers = held + (incoming - max(int(incoming[backward_start]) - given, 0)).clip(min=0)
    whole = BackwardMemory(step, device, most, levels + graph.reserve)
    own = whole._replace(peaks=most - callers, levels=whole.levels - callers)

    freed, before = dict(graph.freed), int(most[: backward_start + 1].max())
    limit = choice.request.options.peak_memory
    series, aim = (
        (own, quota.bounds.backward_freeing) if quota else (whole, max(limit or 0, before))
    )
    ends = series.ends(freed, aim, is_exact=limit is not None)
    stages = gradient_map and Stages(gradient_map, series.groups(ends), ())
    if stages and not freed:
        room = (
            quota.bounds.backward if quota else limit or 0
        ) - choice.request.capture.parameter_bytes
        everything = dict.fromkeys(stages.gradient_map.readers, 0)
        optional = series.ends(everything, room if quota else max(room, before), is_exact=False)
        stages = stages._replace(optional=series.groups(optional))

    forward, backward = int(most[: boundary + 1].max()), peak_with(whole.segments(freed), ends)
    kept = int(levels[backward_start] - held[backward_start] - incoming[backward_start])
    backward_freeing = peak_with(own.segments(freed), ends)
    footprint = Footprint(kept, forward, int(own.peaks[backward_start:].max()), backward_freeing)
    tight = BackwardMemory(step, device, least, _levels(events, device, has_slack=False), False)
    if any(half.is_replayed for half in halves):
        # A CUDA graph holds its whole pool all the time, whatever is live in it.
        pool = device.pool_bytes(_changes(events[:boundary]), _changes(events[boundary:]))
        pool = pool + graph.reserve if pool else 0
        backward, footprint = max(backward, pool), Footprint(*(max(x, pool) for x in footprint))

    return Count(
        forward=forward,
        boundary=int(most[boundary : backward_start + 1].max()),
        backward=backward,
        least_peak=max(
            int(least[: backward_start + 1].max()), peak_with(tight.segments(freed), ends)
        ),
        unstaged_peak=max(int(most.max()), backward * (not freed)),
        stages=stages,
        footprint=footprint,
        unknown=frozenset(kernels[Basis.UNKNOWN]),
        without_room=frozenset(kernels[Basis.NO_ROOM]),
    )


def forward_peak(
    forward: CompiledHalf, device: Device, allowance: int
) -> tuple[int, dict[Basis, set[str]]]:
    """Return the peak of a graph without gradients, and its kernels' names grouped by `Basis`."""
    events = dry_forward(device.place, forward)
    pool = device.pool_bytes(_changes(events), ()) if forward.is_replayed else None
    most, _, kernels = _with_scratch(events, device, allowance)
    return max(int(most.max()), pool or 0), kernels


def _with_scratch(
    events: Sequence[Event], device: Device, allowance: int
) -> tuple[Bytes, Bytes, dict[Basis, set[str]]]:
    """Return the memory at each event, scratch included, with and without the allocator's slack.

    The third result has the kernels' names, grouped by how their scratch memory is known.
    """
    most, least = _levels(events, device), _levels(events, device, has_slack=False)
    calls = {
        i: x for i, x in enumerate(events, 1) if isinstance(x, KernelCall) and x.device is device
    }
    keys = {index: repr(call) for index, call in calls.items()}
    distinct = {keys[index]: call for index, call in calls.items()}
    found = {key: workspace_of(call, allowance) for key, call in distinct.items()}
    kernels: dict[Basis, set[str]] = {basis: set() for basis in Basis}
    for index, key in keys.items():
        scratch = found[key].scratch
        most[index] += device.rounded(scratch.bytes) + device.slack(*scratch)
        least[index] += scratch.bytes
        kernels[found[key].basis].add(str(calls[index].op))
    return most, least, kernels


def _changes(events: Sequence[Event]) -> list[Change]:
    return [event for event in events if isinstance(event, Change)]


def _levels(
    events: Sequence[Event],
    device: Device,
    blocks: Collection[int] | None = None,
    has_slack: bool = True,
) -> Bytes:
    """Return the bytes allocated before the first event and after each, in `blocks` if given."""
    changes = np.zeros(len(events) + 1, np.int64)
    for index, event in enumerate(events, 1):
        if isinstance(event, Change) and (blocks is None or event.block in blocks):
            size = device.rounded(abs(event.bytes)) + has_slack * device.slack(abs(event.bytes))
            changes[index] = size if event.bytes > 0 else -size
    return changes.cumsum()
