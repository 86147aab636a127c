"""One limit on a whole step, as a quota for each of its graphs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from compile_budget.planning.footprint import Footprint
from compile_budget.planning.graph import Freed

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
class Quota:
    signature: Signature
    bounds: Footprint
    given: int  # bytes of incoming gradients that the caller makes
    most_live: int  # how many of its calls wait for their backward at once
    held: tuple[int, ...]  # which of the returned tensors the caller holds until the backward
    freed: Freed = ()  # by rank among the trained parameters, which dynamic sizes do not change


@dataclass(frozen=True)
class StepLimit:
    step_id: str
    peak_memory: int
    fits: bool
    quotas: tuple[Quota, ...]
    is_on_trial: bool = False  # `tune` must see a miss, which the controller would mend.

    def covers(self, signature: Signature) -> bool:
        quota = self.quota_for(signature)
        return quota is not None and quota.signature.covers(signature)

    def quota_for(self, signature: Signature) -> Quota | None:
        """The smallest quota that covers the graph, or else the largest with its structure."""
        alike = [quota for quota in self.quotas if quota.signature.structure == signature.structure]
        alike.sort(key=lambda quota: quota.signature.elements)
        covering = (quota for quota in alike if quota.signature.covers(signature))
        return next(covering, alike[-1] if alike else None)
