"""One limit on a whole step, as the parts that its graphs may use."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from compile_budget.planning.footprint import Footprint

Shapes = tuple[tuple[int, ...], ...]


class Signature(NamedTuple):
    """Recognises a graph in a later compile or another process."""

    structure: str  # a digest of all but the batch's sizes
    shapes: Shapes  # of the inputs that are not parameters or buffers

    def covers(self, other: Signature) -> bool:
        return self.structure == other.structure and all(
            small <= large
            for ours, theirs in zip(self.shapes, other.shapes, strict=False)
            for large, small in zip(ours, theirs, strict=False)
        )

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class Part:
    signature: Signature
    room: Footprint
    given: int  # bytes of incoming gradients that the caller makes
    most_live: int  # how many of its calls wait for their backward at once
    held: tuple[int, ...]  # which of the returned tensors the caller holds until the backward


@dataclass(frozen=True)
class StepLimit:
    step_id: str
    peak_memory: int
    fits: bool
    parts: tuple[Part, ...]

    def part_for(self, signature: Signature) -> Part | None:
        """The smallest part that covers the graph, or else the largest with its structure."""
        alike = [part for part in self.parts if part.signature.structure == signature.structure]
        alike.sort(key=lambda part: part.signature.elements)
        covering = (part for part in alike if part.signature.covers(signature))
        return next(covering, alike[-1] if alike else None)
