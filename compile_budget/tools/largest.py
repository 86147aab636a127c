"""The largest batch or length that fits: predicted from one trace, and then confirmed."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from compile_budget.compat.private import maybe_mark_dynamic
from compile_budget.config.options import PEAK
from compile_budget.errors import UsageError
from compile_budget.step.plan_step import Spread, calls_in, spread_over
from compile_budget.step.profile import Profile
from compile_budget.tools.bench.measure import is_out_of_memory
from compile_budget.tools.bench.workloads import Sizing, Workload, find, left_as_found
from compile_budget.tools.search import SearchSpec, profile_of

LARGEST = 1 << 24
LENGTH_STEP = 8
_GUESSES_BEFORE_HALVING = 6
_NEAR_ENOUGH = 1.01
# A trace with fixed sizes does not show what grows with the square of a length. It is trusted only
# so far, and with that one of so many powers which best explains the probe before.
_MOST_STRETCH, _POWERS = 4, 21
# For any size, the predicted bytes over the limit. It is exact for the size that it was made at.
Excess = Callable[[int], float]


def largest_size(probe: Callable[[int], Excess | None], first: int, most: int) -> int:
    """0 if none fits. Each probe costs a compile, and gives None if it runs out of memory."""
    fitting, failing, size, guesses = 0, most + 1, min(first, most), 0
    while True:
        excess = probe(size)
        fitting, failing = (size, failing) if excess and excess(size) <= 0 else (fitting, size)
        guess, guesses = (fitting + failing) // 2, guesses + (failing <= most)
        at_most = failing - 1
        if excess and guesses <= _GUESSES_BEFORE_HALVING:
            at_most = guess = fitting + bisect(range(fitting + 1, failing), 0.0, key=excess)
        if failing - fitting == 1 or (size == fitting and at_most <= fitting * _NEAR_ENOUGH):
            return fitting
        size = max(guess, fitting + 1)


@dataclass
class Largest:
    """`limit_of` gives a workload's `peak_memory`."""

    source: Any
    sizing: Sizing
    is_length: bool
    request: SearchSpec
    limit_of: Callable[[Workload], int]
    _confirmed: tuple[int, Workload, Profile] | None = None
    _changing: list[tuple[int, int]] | None = None  # each tensor and dimension
    _last: tuple[int, float] | None = None  # a size and its lowest peak
    _power: float = 1.0  # of the size, with which the inputs grow

    def load(self, size: int) -> Workload:
        change: dict[str, Any] = {self._keyword: size}
        return find(self.source, replace(self.sizing, **change))()

    def at(self, size: int) -> tuple[Workload, Profile | None]:
        """With its profile, if that was the last one made."""
        if self._confirmed and self._confirmed[0] == size:
            return self._confirmed[1:]
        self._confirmed = None
        return self.load(size), None

    def find(self, first: int, most: int) -> int:
        step = LENGTH_STEP if self.is_length else 1
        start = max(first // step, 2)

        def probe(steps: int) -> Excess | None:
            excess = self._probe(steps * step, steps // 2 * step)
            return excess and (lambda other: excess(other * step))

        found = largest_size(probe, start, most // step) * step
        return max(found, step)

    @property
    def _keyword(self) -> str:
        return "length" if self.is_length else "batch_size"

    def _probe(self, size: int, smaller: int) -> Excess | None:
        """The first is traced with dynamic sizes, and so speaks for all."""
        self._confirmed, is_first = None, self._changing is None
        self.request.announce(
            f"{'predicting from' if is_first else 'confirming'} {self._keyword} {size}"
        )
        others = [x.shape for x in self.load(smaller).tensors] if is_first else []
        try:
            workload = self.load(size)
            if is_first:
                self._mark(workload, others, size / smaller)
            with left_as_found(workload):
                profile = profile_of(workload, self.request)
        except IndexError as error:
            if is_first or not self.is_length:
                raise
            self.request.announce(f"the model does not take that length: {error}")
            return None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        self._confirmed = None if is_first else (size, workload, profile)
        # No solver goes lower than `peak`, and simulating the others takes longer than it does.
        solvers = [PEAK] if PEAK in self.request.solvers else self.request.solvers
        spreads = (spread_over(profile, 0, solver) for solver in solvers)
        lowest = min(spreads, key=lambda spread: spread.row["predicted_peak_bytes"])
        peak_at, limit = _curve(profile, lowest), self.limit_of(workload)
        inputs = sum(x.nbytes for x in workload.tensors) * self.request.counts_inputs
        is_dynamic = all(call.table.is_dynamic for call in calls_in(profile))
        trusted, power = LARGEST, self._power
        if self.is_length and not is_dynamic:
            trusted, (before, peak_before) = _MOST_STRETCH * size, self._last or (size, 0.0)
            powers = np.linspace(power, 2 * power, _POWERS)
            power = min(powers, key=lambda x: abs(peak_at((before / size) ** x) - peak_before))
        self._last = size, peak_at(1)

        def excess(other: int) -> float:
            more_inputs = inputs * ((other / size) ** self._power - 1)
            over = peak_at((other / size) ** power) + more_inputs - limit
            return over if other <= trusted else math.inf

        return excess

    def _mark(self, workload: Workload, others: list[torch.Size], ratio: float) -> None:
        tensors = workload.tensors
        self._changing = [
            (place, dimension)
            for place, (tensor, other) in enumerate(zip(tensors, others, strict=False))
            for dimension, sizes in enumerate(zip(tensor.shape, other, strict=False))
            if len(set(sizes)) > 1
        ]
        if not self._changing:
            raise UsageError(
                f"The workload's inputs do not change with its {self._keyword} argument. Make them "
                "follow it, or leave out --max-batch and --max-length."
            )
        for place, dimension in self._changing:
            maybe_mark_dynamic(tensors[place], dimension)
        growths = (tensors[place].numel() / others[place].numel() for place, _ in self._changing)
        self._power = max(round(math.log(max(growths), ratio)), 1)


def _curve(profile: Profile, lowest: Spread) -> Callable[[float], float]:
    """Return the lowest peak for inputs that are so many times as large."""

    def peak_at(growth: float) -> float:
        found = spread_over(profile, 0, lowest.row["solver"], growth=growth)
        return float(found.row["predicted_peak_bytes"])

    return peak_at
