"""Describe one micro-batch and its calls, and keep the history of the micro-batches before it."""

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
from compile_budget.step.optimizers import local_shard
from compile_budget.step.plan_table import PlanTable, TableRow
from compile_budget.step.recompute import Saved

# How many micro-batches a plan is evaluated on before it is compiled. More would represent changing
# lengths better, but each one costs a solve for every candidate plan.
_MOST_RECENT = 6
# Inputs whose growths are within this ratio count as growing together. It is above 1 because
# shifted labels grow a little faster than their text.
_SAME_GROWTH_RATIO = 1.05
Shapes = tuple[tuple[int, ...], ...]


class Site(NamedTuple):
    """The identity of a call, by which it is recognised in the next micro-batch."""

    place: Hashable  # a block's name, or a graph's kind
    occurrence: int  # how many calls of that place came before it in the micro-batch


class Waiting:
    """A token that autograd holds for as long as a call's backward can run."""

    backward: int | None = None  # the number of the last backward that reached it


@dataclass(eq=False)
class GraphCall:
    """One call of a block or a graph. It holds no tensor."""

    site: Site
    table: PlanTable
    size: Size
    module: str = ""
    input_bytes: int = 0  # of the activation that it is given
    is_chained: bool = False  # The call before returned that activation, and can recompute it.
    # For a call that is only expected, this share of its size is certain.
    least_share: float = 1.0
    # The rest is set when it runs.
    row: TableRow | None = None
    kept: int = 0  # bytes, by its row's estimate
    output_bytes: int = 0
    input_is_dropped: bool = False
    input_was_dropped: bool = False  # For the log, it stays set once the input is restored.
    input_position: int = 0
    source_position: int = 0  # of its input among the outputs of the call before
    saved_reference: weakref.ref[Saved] | None = None
    waiting_reference: weakref.ref[Waiting] | None = None

    @property
    def saved(self) -> Saved | None:
        return self.saved_reference() if self.saved_reference else None

    @property
    def is_waiting(self) -> bool:
        """Return whether the call's backward can still run and has not begun."""
        waiting = self.waiting_reference() if self.waiting_reference else None
        return waiting is not None and waiting.backward is None

    def flops_in(self, row: TableRow) -> tuple[float, float, float]:
        """Return the FLOPs that the call needs, that this row repeats, and of its forward."""
        work = row.runner.work
        growth = self.table.growth(work, self.size)
        return growth * work.flops, growth * row.repeated_flops, growth * work.replay_flops

    @property
    def checkpoint_flops(self) -> float:
        """Return the FLOPs that it repeats under gradient checkpointing, which skips the head."""
        works = (x.work for x in self.table.runners if x.is_eager and not self.table.is_head)
        work = next(works, None) if self.table.is_block else None
        return work.replay_flops * self.table.growth(work, self.size) if work else 0.0

    def expected_again(self, size: Size, table: PlanTable | None = None) -> GraphCall:
        """Return a call like this one that has not run yet, at another size or in another table."""
        input_bytes = self.input_bytes * size.elements // self.size.elements
        return GraphCall(
            self.site, table or self.table, size, self.module, input_bytes, self.is_chained
        )


@dataclass(eq=False)
class History:
    """What is known of the micro-batches of one model under one limit."""

    # The key is whether a micro-batch starts with gradients.
    models: dict[bool, MemoryModel] = field(default_factory=lambda: defaultdict(MemoryModel))
    recent: deque[Sequence[GraphCall]] = field(default_factory=lambda: deque(maxlen=_MOST_RECENT))
    # For each recent micro-batch, the number of elements in each of the model's inputs.
    inputs: deque[Sequence[int]] = field(default_factory=lambda: deque(maxlen=_MOST_RECENT))
    trained: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    # Other code holds these calls' inputs, so dropping them frees nothing.
    unchained: set[Site] = field(default_factory=set)
    # Other code holds these calls' inputs until the backward, so they are not offloaded.
    sharing: set[Site] = field(default_factory=set)
    measured: dict[Hashable, int] = field(default_factory=dict)  # the highest peak, by shapes
    # Under `device_memory`, the room that was measured to be needed, by shapes and calls.
    needs: dict[Hashable, int] = field(default_factory=dict)
    tries: Counter[Hashable] = field(default_factory=Counter)  # failed attempts to measure
    to_measure: int = 0  # how many more micro-batches are measured, whatever their size
    count: int = 0
    follows_fixed_plans: bool = True  # The last micro-batch matched the step that was planned for.
    has_missed: bool = False  # A measured peak was over `peak_memory`.
    measuring_failed: bool = False  # The last whole micro-batch that was recorded gave no readings.
    was_just_measured: bool = False  # The last micro-batch was recorded to its end.
    is_first_on_the_device: bool = False  # No step had run there before the last one.
    # Misses up to these figures have been reported to the user.
    reported_need: int = 0
    reported_elements: int = 0
    reported_peak: float = 0
    reported_read_bytes: int = 0
    # The tokens of the last logged outline, keyed like `models`.
    outlined: dict[bool, int] = field(default_factory=dict)
    read_share: float = 0  # the highest measured `read_bytes` for each input element

    def note_parameters(self, values: Iterable[Any]) -> None:
        """Remember the trainable parameters among these values."""
        for value in values:
            if isinstance(value, torch.nn.Parameter) and value.requires_grad and value.is_leaf:
                self.trained[value] = None

    def gradients(self) -> list[torch.Tensor]:
        return [local_shard(x.grad) for x in self.trained if x.grad is not None]


class Room(NamedTuple):
    """The bytes that a micro-batch may allocate beyond resident memory and earlier gradients."""

    whole: int
    usable: int  # less what the allocator loses between blocks


@dataclass(eq=False)
class MicroBatch:
    """One forward and backward, from a model's call or its first compiled call to the end."""

    name: str
    options: Options
    step_id: str | None  # of a limit on the whole step
    history: History
    shapes: Shapes
    main_shape: tuple[int, ...]  # as a user would name the batch, and so without a width
    elements: int
    has_a_length: bool  # The batch consists of sequences.
    trains: bool
    earlier: Sequence[GraphCall]  # calls from before that still wait for their backward
    gradients: int = 0  # bytes of its model's gradients at its start
    missing_gradients: int = 0  # bytes of the trained parameters that have no gradient yet
    # A parameter has a post-accumulate-grad hook, which may free its gradient.
    has_hooks: bool = False
    # Under `device_memory`: the limit in bytes, what was allocated at the start apart from
    # gradients, and the gradients of all models.
    limit: int = 0
    resident: int = 0
    all_gradients: int = 0
    room: Room = Room(0, 0)  # noqa: RUF009
    calls: list[GraphCall] = field(default_factory=list)
    occurrences: Counter[Hashable] = field(default_factory=Counter)
    read_bytes: int = 0  # of lazy outputs that the script has read whole
    is_in_the_model: bool = False  # An adopted model's forward is running.
    follows_its_fixed_plans: bool = (
        True  # Its calls so far match the step that their `FixedPlan` is for.
    )
    backward_has_begun: bool = False
    is_retained: bool = False  # Its backward runs with `retain_graph`.
    has_failed: bool = False
    is_replanned: bool = False  # A plan was compiled for it.
    runs_new_code: bool = False  # One of its plans ran for the first time.
    # If it is timed: the device's moments at its start and at the end of its backward.
    start: Any = None
    end: Any = None

    @property
    def accumulates(self) -> bool:
        return self.gradients > 0

    @property
    def model(self) -> MemoryModel:
        """Return the memory model for this micro-batch, which is false until one is measured."""
        return self.history.models[self.accumulates]

    @property
    def has_a_limit(self) -> bool:
        return bool(self.options.peak_memory or self.options.device_memory)

    @property
    def counts_gradients(self) -> bool:
        """Return whether the limit covers earlier gradients, as a bare `peak_memory` does not."""
        return bool(self.options.device_memory or self.step_id)

    @property
    def kind(self) -> Hashable:
        """Return a key that is equal for micro-batches that should have the same peak."""
        return self.shapes, self.accumulates, self.has_hooks

    @property
    def is_over(self) -> bool:
        """Return whether the model has returned, and the backward has begun or can never run."""
        is_done = self.backward_has_begun or not any(
            call.is_waiting for call in reversed(self.calls)
        )
        return is_done and not self.is_in_the_model

    def next_site(self, place: Hashable) -> Site:
        return Site(place, self.occurrences[place])

    def expected_after(self, call: GraphCall, alike: Sequence[str]) -> list[GraphCall]:
        """Return the calls that are likely to follow `call`, scaled from the last micro-batch.

        Without a last one, they are the blocks named in `alike`: the later ones of its kind.
        """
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
        """Return the likely and the least factor by which a call of the last batch has grown.

        It may follow the `known` call, which has grown by `growth`, or another of the model's
        inputs, as the text does beside the images. The one that it has followed best decides.
        """
        history, now = self.history, self.input_elements
        if len(now) != len(history.inputs[-1]):
            return growth, min(growth, 1)
        growths = [growth, *(x / y for x, y in zip(now, history.inputs[-1], strict=True))]
        if max(growths) <= _SAME_GROWTH_RATIO * min(growths):
            return growth, growth
        shares = []
        for calls, inputs in zip(history.recent, history.inputs, strict=True):
            sizes = {x.site: x.size.elements for x in calls}
            if len(inputs) == len(now) and {call.site, known.site} <= sizes.keys():
                shares.append([sizes[call.site] / x for x in (sizes[known.site], *inputs)])
        spreads = [max(each) / min(each) for each in zip(*shares, strict=True)]
        best = next(
            place for place, x in enumerate(spreads) if x <= _SAME_GROWTH_RATIO * min(spreads)
        )
        is_certain = len({*map(tuple, shares)}) > 2 and spreads[best] == 1
        return growths[best], growths[best] if is_certain else min(growths)


def handed_to(call: GraphCall | None) -> int:
    """Return the bytes of input that a call takes from the call before it."""
    return call.input_bytes if call and call.is_chained else 0


def keys_of(call: GraphCall | None, following: GraphCall | None) -> Sequence[Hashable]:
    """Return the memory model's keys for what lies after a call, or before the first."""
    if call is None:
        return ("start",)
    site, kind = (following.site, following.table.kind) if following else (None, None)
    return (call.site, site), (call.table.kind, kind), ("before", kind)
