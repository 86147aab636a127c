"""Represent one limit on a whole step as a quota for each of its graphs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from compile_budget.planning.footprint import Footprint
from compile_budget.planning.graph import Freed

Shapes = tuple[tuple[int, ...], ...]


class Signature(NamedTuple):
    """What identifies a graph in a later compile or in another process."""

    structure: str  # a digest of all but the batch's sizes
    shapes: Shapes  # the shapes of the inputs that are not parameters or buffers

    def covers(self, other: Signature) -> bool:
        """Return whether `other` is the same graph, with inputs no larger in any dimension."""
        return self.structure == other.structure and all(
            small <= large
            for ours, theirs in zip(self.shapes, other.shapes, strict=False)
            for large, small in zip(ours, theirs, strict=False)
        )

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class Quota:
    """One graph's part of a step's limit: bounds on its footprint, and how it is called."""

    signature: Signature
    bounds: Footprint
    given: int  # bytes of incoming gradients that the caller allocates
    most_live: int  # how many of its calls wait for their backward at once
    held: tuple[int, ...]  # which of the returned tensors the caller holds until the backward
    # Parameters are numbered by rank among the trained ones, which dynamic sizes do not change.
    freed: Freed = ()


@dataclass(frozen=True)
class StepLimit:
    """A limit on the peak of a whole step, with the quotas that its graphs are planned for."""

    step_id: str
    peak_memory: int
    fits: bool
    quotas: tuple[Quota, ...]
    # Set while `tune` tries the limit. It must see a miss, which the controller would otherwise
    # fix.
    is_on_trial: bool = False

    def covers(self, signature: Signature) -> bool:
        """Return whether some quota is for this graph, at these sizes or larger ones."""
        quota = self.quota_for(signature)
        return quota is not None and quota.signature.covers(signature)

    def quota_for(self, signature: Signature) -> Quota | None:
        """Return the smallest quota that covers the graph, or else the largest for that graph."""
        alike = [quota for quota in self.quotas if quota.signature.structure == signature.structure]
        alike.sort(key=lambda quota: quota.signature.elements)
        covering = (quota for quota in alike if quota.signature.covers(signature))
        return next(covering, alike[-1] if alike else None)
