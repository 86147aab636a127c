"""The code that has been compiled for a frame, and what is known of its graphs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from compile_budget.compat.guards import Guards, Variables
from compile_budget.config.options import Options
from compile_budget.planning.explain import timeline
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.graph import Freed
from compile_budget.verify.outlook import Caller, Outlook, Values

Sizes = tuple[Values, ...]  # for each part of a form
# Of a step's time, for pausing the backward wherever it can.
_EVERY_STAGE = 0.02


@dataclass(eq=False)
class Part:
    """One compile of one graph. The compiled code holds it, so it holds no model."""

    graph: str  # the digest of its structure, which all its compiles share
    name: str
    options: Options
    outlook: Outlook
    graph_id: str
    parameters: Sequence[int]  # positions of the trained ones among the inputs
    batch: Sequence[int]  # and of the batch
    is_lean: bool  # it was made before the step was known
    is_lowest: bool  # no plan was found that needs less
    is_dynamic: bool
    is_replayed: bool  # as a CUDA graph, from a pool of its own
    values: Values  # of the coming call
    has_run: bool = False

    @property
    def extra_seconds(self) -> float:
        is_paused = self.is_lean and self.parameters
        return self.outlook.extra_seconds + (_EVERY_STAGE * self.seconds if is_paused else 0)

    @property
    def seconds(self) -> float:
        return self.outlook.own.plan.seconds

    @functools.cached_property
    def temporaries_share(self) -> float:
        """Of its plan's peak."""
        plan = self.outlook.own.plan
        return timeline(plan, plan.memory)["temporaries"][plan.memory.argmax()] / (plan.peak or 1)

    @property
    def best_caller(self) -> Caller:
        return Caller(freed=tuple((position, 0) for position in self.parameters))

    def by_position(self, ranked: Freed) -> Freed:
        return tuple((self.parameters[rank], size) for rank, size in ranked)


@dataclass(eq=False)
class Form:
    """One compile of a frame. Under DDP it has a part for each bucket."""

    parts: list[Part] = field(default_factory=list)
    sources: dict[Any, CodeType] = field(default_factory=dict)  # how to read each symbol
    guards: Guards | None = None
    share: float = 1.0  # of the way from the leanest plans to plain compile's, that it was given
    is_farthest: bool = False  # It was made for the largest batch that can fit.
    is_for_hooks: bool = False  # someone else decides what is saved

    @property
    def is_alive(self) -> bool:
        return self.guards is not None and self.guards.is_alive

    @property
    def slowdown(self) -> float:
        total = sum(part.seconds for part in self.parts)
        return sum(part.extra_seconds for part in self.parts) / (total or 1)

    def sizes_in(self, variables: Variables) -> Sizes:
        assert self.guards is not None
        found = {x: int(self.guards.read(source, variables)) for x, source in self.sources.items()}
        planned = (part.outlook.planned for part in self.parts)
        return tuple(tuple((x, found.get(x, same)) for x, same in each) for each in planned)


@dataclass(eq=False)
class Known:
    """Of one graph, from all its compiles and calls."""

    lowest: Part  # by which its leanest plan is estimated
    latest: Part  # and plain compile's
    held: tuple[int, ...] | None = None  # None until a backward has been seen
    given: float = 1.0
    freed: Freed = ()  # by rank
    sizes: Counter[int] = field(default_factory=Counter)  # of its calls, in elements

    def add(self, part: Part) -> None:
        """A dynamic compile says more about other sizes than a static one."""
        if part.is_lowest and part.is_dynamic >= self.lowest.is_dynamic:
            self.lowest = part
        if part.is_dynamic >= self.latest.is_dynamic:
            self.latest = part

    def is_usual(self, elements: int) -> bool:
        return 2 * self.sizes[elements] > self.sizes.total()

    def caller_of(self, part: Part) -> Caller:
        """Until it is seen, the one under which the graph needs the least."""
        if self.held is None:
            return part.best_caller
        return Caller(self.held, self.given, part.by_position(self.freed))

    def footprint(self, part: Part, values: Values, has_slack: bool = True) -> Footprint:
        return _footprint(part.outlook, values, self.caller_of(part), has_slack)

    def at_least(self, part: Part, values: Values) -> Footprint:
        """In a kind of lap that is new, and may free its gradients."""
        return _footprint(part.outlook, values, part.best_caller, True)

    def ends(self, elements: float) -> tuple[Footprint, Footprint]:
        """The leanest plan's footprint, and plain compile's."""
        size, lowest, latest = max(round(elements), 1), self.lowest, self.latest
        return (
            _roughly(lowest.outlook, size, self.caller_of(lowest), False),
            _roughly(latest.outlook, size, self.caller_of(latest), True),
        )


@functools.lru_cache(1 << 12)
def _footprint(outlook: Outlook, values: Values, caller: Caller, has_slack: bool) -> Footprint:
    return outlook.footprint(values, caller, has_slack=has_slack)


@functools.lru_cache(1 << 12)
def _roughly(outlook: Outlook, elements: int, caller: Caller, is_plain: bool) -> Footprint:
    return outlook.roughly(elements, caller, is_plain)


def forget() -> None:
    _footprint.cache_clear()
    _roughly.cache_clear()
