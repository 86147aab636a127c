"""Which of a frame's compiled forms a batch gets, or whether it is worth another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compile_budget.governor.forms import Form, Part, Sizes
from compile_budget.governor.lap import Lap, Use, with_use
from compile_budget.governor.lessons import Lessons
from compile_budget.governor.prospect import Prospect

MOST_COMPILES = 6
# Dynamo's own guards may split the sizes in two, and each half needs a plan for its longest batch.
_HALVES = 2
LONGEST = 4  # A plan's tiles suit batches up to this multiple of its own size.
_HOPELESS = 2  # times the room
_AS_LOW = 1.02  # as a plan that is made for this very batch
# The graphs that come later in a lap can do with a little less than their share.
_OF_THEIR_SHARE = 0.8
_NO_GAIN = 0.005  # of the step's time
# Headroom, so that a plan still fits when what lies beside it varies.
_AIM = 0.985
HEADROOM = 1.25  # for batches that have not come yet


class Room(NamedTuple):
    """For a lap, on top of what stays on the device."""

    whole: int
    usable: int  # less what the allocator loses between blocks
    is_settled: bool  # The optimizers' state, and whether gradients accumulate, are known.

    @property
    def aim(self) -> int:
        return int(self.usable * _AIM)


class Decision(NamedTuple):
    form: Form | None  # None for a new compile
    is_for_speed: bool = False  # and not because nothing fits


class _Judged(NamedTuple):
    form: Form
    is_ready: bool  # for more than a lean plan
    suits: bool
    need: int
    share: float
    is_roomy: bool  # Plain compile would fit any batch so far.
    is_final: bool  # A new plan would need no less.
    is_strained: bool  # Its tiles were made for far shorter batches.


def decide(
    lessons: Lessons,
    lap: Lap,
    room: Room,
    rivals: Sequence[tuple[Form, Sizes]],
    all_: Sequence[Form],
) -> Decision:
    """`rivals` could run this batch. `all_` are all the compiles of their graphs."""
    judged = [_judge(lessons, lap, room, *rival) for rival in rivals]
    lowest = min(judged, key=lambda each: each.need)
    suiting = [each for each in judged if each.suits]
    best = min(suiting, key=lambda each: (each.is_strained, each.form.slowdown), default=lowest)
    if not suiting:
        is_lean = all(x.is_lowest or not x.outlook.trains for x in lowest.form.parts)
        can_run = is_lean and lowest.need <= room.usable
        is_spent = len(all_) >= MOST_COMPILES or not lowest.is_ready
        if not (lowest.is_final or (can_run and is_spent) or len(rivals) >= MOST_COMPILES):
            return Decision(None)
    if best.is_strained and len(all_) < MOST_COMPILES:
        return Decision(None)
    if best.is_ready and _may_gain(best, judged, all_):
        return Decision(None, is_for_speed=True)
    return Decision(best.form)


def _may_gain(best: _Judged, judged: Sequence[_Judged], all_: Sequence[Form]) -> bool:
    if best.form.slowdown < _NO_GAIN or best.share < 0:
        return False
    shares = (x.form.share for x in judged if x.suits or x.form.share <= best.share)
    tried = max(shares, default=-1.0)
    if not any(part.is_dynamic for form in all_ for part in form.parts):
        is_more = best.share >= min(tried + 0.05, 1) and tried < 1
        return is_more and len(judged) < MOST_COMPILES - 1
    left = MOST_COMPILES - len(all_)
    left -= 0 if best.is_roomy else max(_HALVES - sum(form.is_farthest for form in all_), 0)
    if best.share >= 1:
        return tried < 1 and left > 0
    # Time falls steeply with the first room that a plan gets, and then slowly.
    left -= not any(form.share >= 1 for form in all_)
    return best.share > 2.5 * max(tried, 0) + 0.02 and left > 0


def _judge(lessons: Lessons, lap: Lap, room: Room, form: Form, sizes: Sizes) -> _Judged:
    uses, is_ready, suits, need, shares = lap.uses, room.is_settled, True, 0, []
    is_roomy, is_final, is_strained = True, True, False
    for part, values in zip(form.parts, sizes, strict=True):
        elements, known = part.outlook.elements_at(values), lessons.graphs[part.graph]
        footprint = known.footprint(part, values)
        prospect = Prospect(lessons, lap, uses, part.graph, elements)
        least = footprint if prospect.is_familiar else known.at_least(part, values)
        need = max(need, sum(prospect.least_with(least, may_free=False)))
        is_ready = is_ready and prospect.is_familiar
        if is_ready:
            shares.append(prospect.share(room.aim))
            suits &= prospect.most_with(footprint, _OF_THEIR_SHARE * shares[-1]) <= room.usable
            is_roomy = is_roomy and is_roomy_for(lessons, lap, uses, part.graph, elements, room)
        stretch = elements / part.outlook.elements_at(part.outlook.planned)
        anew = part.outlook.roughly(elements, known.caller_of(part))
        # The search goes further for a batch that would not fit otherwise.
        is_as_low = stretch <= _AS_LOW and footprint.peak <= _AS_LOW * anew.peak
        is_as_low |= stretch <= LONGEST and anew.peak > _HOPELESS * room.whole
        is_final &= part.is_lowest and (is_as_low or _has_no_choice(part))
        is_strained |= stretch > LONGEST and bool(part.outlook.own.plan.tilings)
        uses = with_use(uses, Use(part, values, elements, footprint))
    share = shares[0] if is_ready else -1.0
    return _Judged(form, is_ready, is_ready and suits, need, share, is_roomy, is_final, is_strained)


def is_roomy_for(
    lessons: Lessons, lap: Lap, uses: dict[str, Use], graph: str, elements: int, room: Room
) -> bool:
    growth = HEADROOM * max(elements, *lessons.graphs[graph].sizes, 0) / elements
    return Prospect(lessons, lap, uses, graph, elements, growth).share(room.aim) >= 1


def _has_no_choice(part: Part) -> bool:
    return not (part.outlook.trains or part.outlook.own.plan.tilings)
