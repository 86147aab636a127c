"""Why a step cannot fit, and what would be enough."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compile_budget.governor.choosing import Room
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.lap import Lap, Need, Use
from compile_budget.governor.lessons import Lessons
from compile_budget.governor.prospect import Prospect
from compile_budget.units import format_bytes

_LABELS = {
    "parameters": "parameters",
    "state": "optimizer state",
    "other": "buffers and other tensors",
    "gradients": "gradients",
    "activations": "activations",
    "outside": "outside the compiled graphs",
    "gaps": "the allocator's gaps",
}
_HALVINGS = 12
_MARGIN = 0.95  # A smaller batch's plan is estimated, not made.
_NOTABLE = 0.25


class Shortfall(NamedTuple):
    resident: int
    need: Need  # at least
    enough: int  # for the lap, with what may lie outside the graphs
    use: Use | None = None  # None if it is the optimizer's step that does not fit
    shapes: tuple[tuple[int, ...], ...] = ()
    has_a_length: bool = False
    most: float = 0.0  # of this batch, the share that would fit


def highest(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The highest number between these for which it holds, or else the lowest."""
    if holds(high):
        return high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def of_a_lap(
    lessons: Lessons, lap: Lap, use: Use, need: Need, has_hooks: bool, room: Room
) -> Shortfall:
    known = lessons.graphs[use.part.graph]

    def enough_for(share: float) -> int:
        prospect = Prospect(lessons, lap, lap.uses, use.part.graph, use.elements, share)
        lean, _ = known.ends(share * use.elements)
        most = prospect.most_with(lean, 0) if prospect.is_familiar else 0
        return max(most, sum(prospect.least_with(lean, has_hooks)))

    most = _MARGIN * highest(lambda share: enough_for(share) <= room.aim, 0, 1)
    enough = max(enough_for(1), sum(need))
    return Shortfall(lap.resident, need, enough, use, lap.shapes, lap.has_a_length, most)


def parts_of(holdings: Holdings, resident: int, need: Need) -> dict[str, int]:
    """They add up to the predicted peak."""
    parameters = min(holdings.parameters, resident)
    state = min(holdings.state, resident - parameters)
    other = resident - parameters - state
    found = {"parameters": parameters, "state": state + holdings.coming_state, "other": other}
    return found | need._asdict()


def message_of(
    shortfall: Shortfall, parts: Mapping[str, int], limit: int, enough: int, remedies: list[str]
) -> str:
    labels = _LABELS | ({} if shortfall.use else {"outside": "the optimizer's temporaries"})
    sizes = (f"{labels[part]} {format_bytes(size)}" for part, size in parts.items())
    shape = " x ".join(map(str, main_shape(shortfall.shapes)))
    who = f"A batch of {shape}" if shape else "This batch"
    changes = [*remedies, f"device_memory='{format_bytes(enough, round_up=True)}'"]
    return (
        f"device_memory {format_bytes(limit)} cannot be met. "
        f"{who if shortfall.use else 'The optimizer step'} needs "
        f"{format_bytes(sum(parts.values()))}: {', '.join(sizes)}. "
        f"{'Any of these' if remedies else 'This'} would be enough: {'; '.join(changes)}."
        f"{_beyond_us(shortfall, parts, bool(remedies))}"
    )


def remedies_for(
    shortfall: Shortfall, excess: int, holdings: Holdings, can_use_the_host: bool
) -> Iterator[str]:
    if not shortfall.use:
        if holdings.remedy and holdings.temporaries >= excess:
            yield f"{holdings.remedy} in the optimizer"
        return
    shape = main_shape(shortfall.shapes)
    if shape and (size := int(shape[0] * shortfall.most)):
        yield f"a batch size of {size}, with more gradient accumulation"
    if shortfall.has_a_length and (length := int(shape[1] * shortfall.most)):
        yield f"a length of {length}"
    plan = shortfall.use.part.outlook.own.plan
    kept = shortfall.use.footprint.kept
    if can_use_the_host and not plan.trips and excess <= kept // 2:
        yield f"host_memory='{format_bytes(4 * kept, round_up=True)}'"


def main_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return max(shapes, key=len, default=())


def _beyond_us(shortfall: Shortfall, parts: Mapping[str, int], has_remedies: bool) -> str:
    need = shortfall.need
    if shortfall.use and need.outside > _NOTABLE * sum(need):
        return (
            " No plan can lower what lies outside the graphs, such as a loss that is computed from "
            "the model's logits. Compute it inside the model's forward."
        )
    if has_remedies:
        return ""
    if parts["other"] > _NOTABLE * sum(parts.values()):
        return (
            " Other tensors include what the step has made before its first compiled call. Call "
            "the whole model through its forward, so that all of it is planned."
        )
    return (
        " No batch is small enough. Train fewer parameters, keep them in a narrower dtype, or "
        "update them during the backward."
    )
