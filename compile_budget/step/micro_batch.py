"""The calls of one micro-batch, and what the micro-batches before it have shown."""

from __future__ import annotations

import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.config.options import Options
from compile_budget.ir.formulas import Size
from compile_budget.step.memory_model import MemoryModel
from compile_budget.step.optimizers import local
from compile_budget.step.plan_table import PlanTable, TableRow
from compile_budget.step.recompute import Saved

_RECENT = 6  # micro-batches, on which a plan is weighed before it is compiled
_ALIKE = 1.05  # Shifted labels grow a little faster than their text.
Shapes = tuple[tuple[int, ...], ...]


class Site(NamedTuple):
    """Recognises a call in the next micro-batch."""

    place: Hashable  # a block's name, or a graph's kind
    occurrence: int


class Waiting:
    """Autograd holds it for as long as a call's backward can run."""

    backward: int | None = None  # the number of the last backward that reached it


@dataclass(eq=False)
class GraphCall:
    """One call of a block or a graph. It holds no tensor."""

    site: Site
    table: PlanTable
    size: Size
    module: str = ""
    input_bytes: int = 0  # of the activation that it is given
    is_chained: bool = False  # The call before made that, and can make it again.
    least_share: float = 1.0  # of its size that is certain, while that is only expected
    # The rest is set when it runs.
    row: TableRow | None = None
    kept: int = 0  # by its row's estimate
    output_bytes: int = 0
    input_is_dropped: bool = False
    input_was_dropped: bool = False
    input_position: int = 0
    source_position: int = 0  # of its input among the outputs of the call before
    saved_reference: weakref.ref[Saved] | None = None
    waiting_reference: weakref.ref[Waiting] | None = None

    @property
    def saved(self) -> Saved | None:
        return self.saved_reference() if self.saved_reference else None

    @property
    def is_waiting(self) -> bool:
        waiting = self.waiting_reference() if self.waiting_reference else None
        return waiting is not None and waiting.backward is None

    def flops_in(self, row: TableRow) -> tuple[float, float, float]:
        """Return those that it needs, those that the row repeats, and those of its forward."""
        work = row.runner.work
        growth = self.table.growth(work, self.size)
        return growth * work.flops, growth * row.repeated_flops, growth * work.replay_flops

    @property
    def checkpoint_flops(self) -> float:
        """Return those that it repeats under gradient checkpointing, which leaves the head out."""
        works = (x.work for x in self.table.runners if x.is_eager and not self.table.is_head)
        work = next(works, None) if self.table.is_block else None
        return work.replay_flops * self.table.growth(work, self.size) if work else 0.0

    def expected_again(self, size: Size, table: PlanTable | None = None) -> GraphCall:
        input_bytes = self.input_bytes * size.elements // self.size.elements
        return GraphCall(
            self.site, table or self.table, size, self.module, input_bytes, self.is_chained
        )


@dataclass(eq=False)
class History:
    """What is known of the micro-batches of one model under one limit."""

    # By whether a micro-batch starts with gradients.
    models: dict[bool, MemoryModel] = field(default_factory=lambda: defaultdict(MemoryModel))
    recent: deque[Sequence[GraphCall]] = field(default_factory=lambda: deque(maxlen=_RECENT))
    # For each of those, the elements of each of the model's inputs.
    inputs: deque[Sequence[int]] = field(default_factory=lambda: deque(maxlen=_RECENT))
    trained: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    unchained: set[Site] = field(default_factory=set)  # Other code holds their inputs.
    sharing: set[Site] = field(default_factory=set)  # It does so even in the backward.
    measured: dict[Hashable, int] = field(default_factory=dict)  # the highest peak, by shapes
    # Under `device_memory`, the room that was measured to be needed, by shapes and calls.
    needs: dict[Hashable, int] = field(default_factory=dict)
    tries: Counter[Hashable] = field(default_factory=Counter)  # that measured nothing
    to_measure: int = 0  # how many more micro-batches are measured, whatever their size
    count: int = 0
    keeps_promises: bool = True  # The last micro-batch was one that its plans were made for.
    has_missed: bool = False
    is_blind: bool = False  # The last attempt to measure failed.
    has_news: bool = False  # The last micro-batch was measured.
    is_first_on_the_device: bool = False  # The last micro-batch was.
    # The user knows of a miss up to these figures.
    told_need: int = 0
    told_elements: int = 0
    told_peak: float = 0
    told_read: int = 0
    outlined: dict[bool, int] = field(default_factory=dict)  # the tokens, as `models` is keyed
    read_share: float = 0  # the most `read_bytes` of a measured one, for each of its elements

    def note_parameters(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.nn.Parameter) and value.requires_grad and value.is_leaf:
                self.trained[value] = None

    def gradients(self) -> list[torch.Tensor]:
        return [local(x.grad) for x in self.trained if x.grad is not None]


class Room(NamedTuple):
    """For a micro-batch, on top of what stays on the device and of the gradients so far."""

    whole: int
    usable: int  # less what the allocator loses between blocks


@dataclass(eq=False)
class MicroBatch:
    """It lasts from a model's call, or its first compiled call, to the end of the backward."""

    name: str
    options: Options
    step_id: str | None  # of a limit on the whole step
    history: History
    shapes: Shapes
    main_shape: tuple[int, ...]  # as a user would name the batch, and so without a width
    elements: int
    has_a_length: bool  # Its batch is of sequences.
    trains: bool
    earlier: Sequence[GraphCall]  # calls from before that still wait for their backward
    gradients: int = 0  # the bytes of its model's own, at its start
    missing_gradients: int = 0
    has_hooks: bool = False  # which run once a gradient is accumulated, and may free it
    # Under `device_memory`: that in bytes, all that was allocated but for gradients, and those.
    limit: int = 0
    resident: int = 0
    all_gradients: int = 0
    room: Room = Room(0, 0)  # noqa: RUF009
    calls: list[GraphCall] = field(default_factory=list)
    occurrences: Counter[Hashable] = field(default_factory=Counter)
    read_bytes: int = 0  # of lazy outputs that the script has read whole
    is_in_the_model: bool = False
    is_as_promised: bool = True
    has_turned: bool = False
    is_retained: bool = False
    has_failed: bool = False
    is_replanned: bool = False  # A plan was compiled for it.
    runs_new_code: bool = False
    # If it is timed: the device's moments at its start and at the end of its backward.
    start: Any = None
    end: Any = None

    @property
    def accumulates(self) -> bool:
        return self.gradients > 0

    @property
    def model(self) -> MemoryModel:
        return self.history.models[self.accumulates]

    @property
    def has_a_limit(self) -> bool:
        return bool(self.options.peak_memory or self.options.device_memory)

    @property
    def counts_gradients(self) -> bool:
        """A bare `peak_memory` leaves out those of earlier steps."""
        return bool(self.options.device_memory or self.step_id)

    @property
    def kind(self) -> Hashable:
        return self.shapes, self.accumulates, self.has_hooks

    @property
    def is_over(self) -> bool:
        is_done = self.has_turned or not any(call.is_waiting for call in reversed(self.calls))
        return is_done and not self.is_in_the_model

    def next_site(self, place: Hashable) -> Site:
        return Site(place, self.occurrences[place])

    def expected_after(self, call: GraphCall, alike: Sequence[str]) -> list[GraphCall]:
        """Return the calls that are likely to follow. `alike` are the later blocks of its kind."""
        if not self.history.recent:
            sites = (Site(name, call.site.occurrence) for name in alike)
            return [
                GraphCall(x, call.table, call.size, str(x.place), call.input_bytes, is_chained=True)
                for x in sites
            ]
        last = self.history.recent[-1]
        places = {each.site: place for place, each in enumerate(last)}
        known = next((x for x in (call, *reversed(self.calls)) if x.site in places), None)
        rest = last[places[known.site] + 1 :] if known else last
        like = last[places[known.site]] if known else last[0]
        growth = (known or call).size.elements / like.size.elements
        scaled: dict[Hashable, tuple[Size, float]] = {}
        expected = []
        for each in rest:
            if each.site == call.site or each.site.occurrence < self.occurrences[each.site.place]:
                continue
            if known and (each.table, each.size) == (like.table, like.size):
                expected.append(each.expected_again(known.size, known.table))
                continue
            if (key := (each.table, each.size)) not in scaled:
                likely, least = self._growth_of(each, like, growth)
                scaled[key] = each.table.scaled(each.size, likely), least / likely
            expected.append(each.expected_again(scaled[key][0]))
            expected[-1].least_share = scaled[key][1]
        return expected

    @property
    def input_elements(self) -> list[int]:
        return [max(math.prod(shape), 1) for shape in self.shapes]

    def _growth_of(self, call: GraphCall, known: GraphCall, growth: float) -> tuple[float, float]:
        """Return how much a call of the last micro-batch is likely to have grown, and at least.

        It may follow the known call, which has grown so much, or another of the model's inputs,
        as the text does beside the images. The one that it has followed best so far decides.
        """
        history, now = self.history, self.input_elements
        if len(now) != len(history.inputs[-1]):
            return growth, min(growth, 1)
        growths = [growth, *(x / y for x, y in zip(now, history.inputs[-1], strict=True))]
        if max(growths) <= _ALIKE * min(growths):
            return growth, growth
        shares = []
        for calls, inputs in zip(history.recent, history.inputs, strict=True):
            sizes = {x.site: x.size.elements for x in calls}
            if len(inputs) == len(now) and {call.site, known.site} <= sizes.keys():
                shares.append([sizes[call.site] / x for x in (sizes[known.site], *inputs)])
        spreads = [max(each) / min(each) for each in zip(*shares, strict=True)]
        best = next(place for place, x in enumerate(spreads) if x <= _ALIKE * min(spreads))
        is_certain = len({*map(tuple, shares)}) > 2 and spreads[best] == 1
        return growths[best], growths[best] if is_certain else min(growths)


def handed_to(call: GraphCall | None) -> int:
    """Return the bytes that it gets from the call before."""
    return call.input_bytes if call and call.is_chained else 0


def keys_of(call: GraphCall | None, following: GraphCall | None) -> Sequence[Hashable]:
    """Return the memory model's keys for what lies after a call, or before the first."""
    if call is None:
        return ("start",)
    site, kind = (following.site, following.table.kind) if following else (None, None)
    return (call.site, site), (call.table.kind, kind), ("before", kind)
