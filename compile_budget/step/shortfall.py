"""Find out whether a step cannot fit, and word the message that says what would be enough."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from compile_budget.config.options import PEAK
from compile_budget.device.protocol import Device
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.problem import Need, Problem
from compile_budget.step.resident import Resident
from compile_budget.units import format_bytes

_LABELS = {
    "parameters": "parameters",
    "state": "optimizer state",
    "other": "buffers and other tensors",
    "gradients": "gradients",
    "activations": "activations",
    "temporaries": "temporaries",
    "outside": "outside the planned calls",
    "gaps": "the allocator's gaps",
}
# This finds the share of the batch that fits to 1 in 4,096, far finer than the margin below.
_BISECTION_STEPS = 12
# The suggested batch is this share of the largest that is predicted to fit, because its plan is
# only estimated and has not been compiled.
_SUGGESTED_SIZE_SHARE = 0.95
# A part that no plan can lower is explained once it is over this share of the total. A smaller one
# is unlikely to be the cause.
_NOTABLE_PART_SHARE = 0.25
# On a GPU, a batch is tried if checkpointing's estimate is within this ratio of the room. An eager
# row's estimate adds all the scratch memory and slack that may occur, so it errs high.
EAGER_ERROR_RATIO = 1.05
# Nothing confines a CPU's allocator, so there only the error of scaling a measurement is granted.
_CPU_ERROR_RATIO = 1.001


class Shortfall(NamedTuple):
    """What a micro-batch or an optimizer step needs beyond its limit, and what would fit."""

    resident: int
    need: Need  # a lower bound
    enough: int  # a room that would do, with what may lie outside the calls
    most: float | None = None  # the share of this batch that would fit. None for an optimizer.
    host: int = 0  # the `host_memory` that would be enough, if any
    may_shrink: bool = False  # No share was found to fit, but nothing rules out a smaller batch.
    is_incomplete: bool = False  # Some blocks have neither run nor been traced, and count as free.


def shortfall_of(problem: Problem, device: Device) -> Shortfall | None:
    """Return the shortfall if the micro-batch is sure not to fit, and otherwise None."""
    batch, tables = problem.batch, {call.table for call in problem.calls}
    found = problem.at_least().solve(hoped=problem.tables_that_may_go_lower())
    gaps = device.least_unusable_bytes(found.peak) if batch.options.device_memory else 0
    if found.peak + gaps <= batch.room.whole:
        return None
    # What may fit with checkpointing is always tried. A GPU's allocator holds the limit meanwhile.
    error = _CPU_ERROR_RATIO if device.is_host else EAGER_ERROR_RATIO
    has_blocks = batch.options.device_memory and problem.calls[0].table.is_block
    if has_blocks and problem.peak_under_checkpointing() <= error * batch.room.whole:
        return None

    def peak_at(share: float) -> int:
        return replace(problem.scaled(share), is_hypothetical=True).solve().peak

    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if peak_at(middle) <= problem.room else (low, middle)
    need = found.need()
    has_no_host = not any(table.options.host_memory for table in tables)
    may_offload = device.link and has_no_host and batch.options.solver == PEAK
    host = _enough_host_memory(problem, found.peak, need) if may_offload else 0
    need = need._replace(gradients=need.gradients + batch.all_gradients)
    enough = max(peak_at(1) + batch.all_gradients, sum(need))
    # Estimates never fall below the smallest measurement, so only a lower bound can rule it out.
    may_shrink = not low and problem.scaled(high).at_least().solve().peak <= problem.room
    is_incomplete = any(x.estimate is None and not x.excess for y in tables for x in y.runners)
    most = _SUGGESTED_SIZE_SHARE * low
    return Shortfall(batch.resident, need, enough, most, host, may_shrink, is_incomplete)


def _enough_host_memory(problem: Problem, peak: int, need: Need) -> int:
    """Return a `host_memory` under which the micro-batch would fit, or 0 if none is known."""
    inputs = sum(call.input_bytes for call in problem.calls)
    if problem.calls[0].table.is_block:
        with_host = replace(problem, is_hypothetical=True, host_memory=inputs)
        return inputs if with_host.solve().peak <= problem.room else 0
    # A whole graph would need a new plan to tell, so its figure is a generous guess.
    return 4 * need.activations if peak - problem.room <= need.activations // 2 else 0


def parts_of(resident: Resident, total: int, need: Need) -> dict[str, int]:
    """Return the named parts of the predicted peak. `total` is all that stays on the device."""
    parameters = min(resident.parameters, total)
    state = min(resident.state, total - parameters)
    other = total - parameters - state
    found = {"parameters": parameters, "state": state + resident.coming_state, "other": other}
    return found | need._asdict()


def message_of(
    shortfall: Shortfall,
    batch: MicroBatch,
    parts: Mapping[str, int],
    enough: int,
    remedy: str | None,
) -> str:
    """Return the message that lists the parts of the peak and the changes that would be enough.

    `enough` is a limit that would do. `remedy` is an argument that avoids optimizer temporaries.
    """
    option = "device_memory" if batch.options.device_memory else "peak_memory"
    labels = _LABELS | (
        {"temporaries": "the optimizer's temporaries"} if shortfall.most is None else {}
    )
    sizes = (f"{labels[part]} {format_bytes(size)}" for part, size in parts.items())
    shape = " x ".join(map(str, batch.main_shape))
    who = (
        "The optimizer step"
        if shortfall.most is None
        else f"A batch of {shape}"
        if shape
        else "This batch"
    )
    remedies = [f"{remedy} in the optimizer"] if remedy else [*_remedies(shortfall, batch)]
    changes = [*remedies, f"{option}='{format_bytes(enough, round_up=True)}'"]
    return (
        f"{option} {format_bytes(batch.limit or batch.options.peak_memory or 0)} cannot be met. "
        f"{who} needs {format_bytes(sum(parts.values()))}: {', '.join(sizes)}. "
        f"{'Any of these' if remedies else 'This'} would be enough: {'; '.join(changes)}."
        f"{_further_advice(shortfall, parts, bool(remedies))}"
    )


def _remedies(shortfall: Shortfall, batch: MicroBatch) -> Iterator[str]:
    shape, most = batch.main_shape, shortfall.most or 0
    if shape and (size := int(shape[0] * most)):
        yield f"a batch size of {size}, with more gradient accumulation"
    if batch.has_a_length and (length := int(shape[1] * most)):
        yield f"a length of {length}"
    if shortfall.host:
        yield f"host_memory='{format_bytes(shortfall.host, round_up=True)}'"


def _further_advice(shortfall: Shortfall, parts: Mapping[str, int], has_remedies: bool) -> str:
    """Return a sentence on what no plan can lower, or "" if there is nothing to add."""
    need = shortfall.need
    if shortfall.is_incomplete:
        return " That leaves out the inside of blocks that have not run yet, so it may take more."
    if shortfall.may_shrink and not has_remedies:
        return " A smaller batch may fit too."
    if need.outside > _NOTABLE_PART_SHARE * sum(need):
        return (
            " No plan can lower what lies outside the blocks and the compiled graphs, such as a "
            "loss that works on the whole logits."
        )
    if has_remedies:
        return ""
    if parts.get("other", 0) > _NOTABLE_PART_SHARE * sum(parts.values()):
        return (
            " Other tensors include what the step has made before it called the model. Call "
            "the whole model through its forward, so that all of it is planned."
        )
    return (
        " No batch is small enough. Train fewer parameters, keep them in a narrower dtype, or "
        "update them during the backward."
    )
