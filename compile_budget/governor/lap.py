"""One micro-batch, from its first compiled call to the end of its backward."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from compile_budget.governor.forms import Part
from compile_budget.planning.footprint import Footprint
from compile_budget.runtime.sightings import Sightings
from compile_budget.verify.outlook import Values

if TYPE_CHECKING:
    from compile_budget.governor.recording import Recording

# A GAN trains its critic a few times while the generator's call waits.
_MOST_TURNS = 6


class Need(NamedTuple):
    """At a lap's peak."""

    gradients: int
    activations: int
    outside: int


class Use(NamedTuple):
    """A graph's largest call so far."""

    part: Part
    values: Values
    elements: int
    footprint: Footprint


@dataclass(eq=False)
class Lap:
    resident: int  # all that was allocated at its start, but for gradients
    gradients: int
    kind: int  # equal for laps that start with about as many gradients
    uses: dict[str, Use] = field(default_factory=dict)  # by graph, in the order of their calls
    # The autograd nodes whose backward has not yet run, each with its graph and what it keeps.
    waiting: weakref.WeakKeyDictionary[Any, tuple[str, int]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    first_node: weakref.ref[Any] | None = None
    is_in_a_call: bool = False
    turns: int = 0  # how many backwards have begun
    is_turning: bool = False  # No call has followed the last.
    is_strange: bool = False  # it has left every known pattern
    decided: dict[Hashable, bool] = field(default_factory=dict)
    checked: dict[tuple[Part, Values], Footprint] = field(default_factory=dict)
    history: int = 0  # equal for laps whose calls so far were the same
    shapes: tuple[tuple[int, ...], ...] = ()
    has_a_length: bool = False  # Its batch is of sequences.
    recording: Recording | None = None
    sightings: dict[str, Sightings] = field(default_factory=dict)
    most_live: dict[str, int] = field(default_factory=dict)  # by graph, as the patterns have it
    need: Need = Need(0, 0, 0)  # noqa: RUF009
    is_replanned: bool = False
    runs_new_code: bool = False
    has_failed: bool = False

    @property
    def first(self) -> Part:
        return next(iter(self.uses.values())).part

    @property
    def has_turned(self) -> bool:
        return self.turns > 0

    @property
    def is_over(self) -> bool:
        """Any call may wait for ever, as it does if its result is kept and gets no gradient."""
        is_done = self.turns > (_MOST_TURNS if self._first_call_waits else 0)
        return bool(self.uses) and not self.is_in_a_call and (is_done or not self.waiting)

    @property
    def is_whole(self) -> bool:
        """Whether it can be learnt from."""
        is_complete = self.first_node is None or (self.has_turned and not self._first_call_waits)
        return is_complete and not self.has_failed

    @property
    def _first_call_waits(self) -> bool:
        first = self.first_node() if self.first_node else None
        return first is not None and first in self.waiting

    def follows(self, other: Lap) -> bool:
        """Whether it starts with a call that the other made."""
        return next(iter(self.checked)) in other.checked

    @property
    def is_mixed(self) -> bool:
        """Whether some graph ran under several plans."""
        return len({part for part, _ in self.checked}) > len(self.uses)

    @property
    def live(self) -> Counter[str]:
        return Counter(graph for graph, _ in self.waiting.values())

    @property
    def kept(self) -> int:
        return sum(kept for _, kept in self.waiting.values())


def with_use(uses: dict[str, Use], use: Use) -> dict[str, Use]:
    earlier = uses.get(use.part.graph, use)
    elements = max(earlier.elements, use.elements)
    most = Footprint(*map(max, earlier.footprint, use.footprint))
    return uses | {use.part.graph: use._replace(elements=elements, footprint=most)}
