"""What one step showed of one of its graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch

from compile_budget.aot.choice import Choice
from compile_budget.aot.choose import Chooser
from compile_budget.aot.modes import real_tensors
from compile_budget.aot.signature import paired, sizes_given, symbols_in
from compile_budget.aot.sizes import planned_sizes
from compile_budget.options import Options
from compile_budget.planning.parts import Shapes, Signature


@dataclass(eq=False)
class Surveyed:
    name: str
    options: Options
    signature: Signature
    owners: Sequence[object]  # the models that it ran inside
    sizes: Mapping[int, Sequence[Any]]  # as traced, by the position of the input
    choice: Choice  # the lean plan that ran, and the menus
    calls: int = 0
    largest: Shapes = ()
    # For each backward, the bytes of incoming gradients that the caller made.
    given: list[int] = field(default_factory=list)
    # For each backward, which of the returned tensors were still in memory.
    alive: list[set[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.returned = sorted(self.choice.translation.returned)
        self.largest = self.signature.shapes

    @property
    def device(self) -> torch.device:
        return self.choice.translation.device.place

    @property
    def is_dynamic(self) -> bool:
        return bool(symbols_in(self.sizes.values()))

    @property
    def held(self) -> tuple[int, ...]:
        return tuple(sorted(set.intersection(*self.alive))) if self.alive else ()

    def count_call(self, args: Sequence[Any]) -> None:
        self.calls += 1
        self._grow_to(tuple(sizes_given(args[position]) for position in self.sizes))

    def absorb(self, other: Surveyed) -> None:
        self.calls += other.calls
        self.given += other.given
        self.alive += other.alive
        self.owners = [*self.owners, *other.owners]
        self._grow_to(other.largest)

    def plan_for_largest(self) -> None:
        if self.largest != self.signature.shapes:
            choice, translation = self.choice, self.choice.translation
            with planned_sizes(paired(self.sizes.values(), self.largest)), real_tensors():
                chooser = Chooser(translation.joint, translation.fuses, None)
                self.choice = chooser.choose(choice.options, choice.goal)
            self.signature = self.signature._replace(shapes=self.largest)

    def _grow_to(self, shapes: Shapes) -> None:
        pairs = zip_longest(self.largest, shapes[: len(self.largest)])
        self.largest = tuple(tuple(map(max, ours, theirs or ours)) for ours, theirs in pairs)
