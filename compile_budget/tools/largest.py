"""Find the largest batch or length that fits: predict it from one trace, then confirm it."""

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

LARGEST = 1 << 24  # ends the search where memory barely grows with the size
LENGTH_STEP = 8  # Lengths are multiples of this, as batches are usually padded to be.
# Once a size has failed, the search follows this many predictions and then bisects. Good ones save
# compiles, but poor ones could creep towards the answer a compile at a time.
_MAX_GUESSES_BEFORE_BISECTING = 6
# The search ends when the predicted maximum is within this factor of a size that fits, as the
# last per cent is not worth another compile.
_MIN_GAIN_TO_PROBE = 1.01
# A trace with static sizes does not show what grows with the square of the length. So it is trusted
# only up to a few times its own length; a smaller factor would take more probes. Its exponent is
# fitted to the previous probe, on a grid from linear to quadratic in steps of 5%.
_MAX_EXTRAPOLATION, _EXPONENTS_TRIED = 4, 21
# Maps a size to the predicted bytes over the limit. It is exact at the size that was probed.
Excess = Callable[[int], float]


def largest_size(probe: Callable[[int], Excess | None], first: int, most: int) -> int:
    """Return the largest size up to `most` that fits, or 0 if none does. Try `first` first.

    `probe` runs one size, at the cost of a compile. It returns a prediction for all sizes, or None
    if it ran out of memory.
    """
    fitting, failing, size, guesses = 0, most + 1, min(first, most), 0
    while True:
        excess = probe(size)
        fitting, failing = (size, failing) if excess and excess(size) <= 0 else (fitting, size)
        guess, guesses = (fitting + failing) // 2, guesses + (failing <= most)
        at_most = failing - 1
        if excess and guesses <= _MAX_GUESSES_BEFORE_BISECTING:
            at_most = guess = fitting + bisect(range(fitting + 1, failing), 0.0, key=excess)
        if failing - fitting == 1 or (size == fitting and at_most <= fitting * _MIN_GAIN_TO_PROBE):
            return fitting
        size = max(guess, fitting + 1)


@dataclass
class LargestSizeSearch:
    """A search for the largest batch size, or with `is_length` the largest length, that fits.

    `source` is a workload as `workloads.find` takes it. `limit_of` returns the `peak_memory` for a
    loaded workload.
    """

    source: Any
    sizing: Sizing
    is_length: bool
    request: SearchSpec
    limit_of: Callable[[Workload], int]
    _confirmed: tuple[int, Workload, Profile] | None = None  # the last probe with static sizes
    _dynamic_dims: list[tuple[int, int]] | None = None  # pairs of an input's index and a dimension
    _previous_probe: tuple[int, float] | None = None  # its size and its lowest peak
    _input_exponent: float = 1.0  # The inputs grow with this power of the size.

    def load(self, size: int) -> Workload:
        change: dict[str, Any] = {self._keyword: size}
        return find(self.source, replace(self.sizing, **change))()

    def at(self, size: int) -> tuple[Workload, Profile | None]:
        """Return the workload at `size`, and its profile if the last probe confirmed that size."""
        if self._confirmed and self._confirmed[0] == size:
            return self._confirmed[1:]
        self._confirmed = None
        return self.load(size), None

    def find(self, first: int, most: int) -> int:
        """Return the largest size up to `most` that fits, or the smallest size if none does."""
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
        """Run a step at `size` and return its prediction, or None if the step cannot run.

        The first probe is traced with dynamic sizes, so that it predicts all of them. It finds the
        dynamic dimensions by comparing its inputs with those at the size `smaller`.
        """
        self._confirmed, is_first = None, self._dynamic_dims is None
        self.request.announce(
            f"{'predicting from' if is_first else 'confirming'} {self._keyword} {size}"
        )
        smaller_shapes = [x.shape for x in self.load(smaller).tensors] if is_first else []
        try:
            workload = self.load(size)
            if is_first:
                self._mark_dynamic(workload, smaller_shapes, size / smaller)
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
        peak_at, limit = _peak_curve(profile, lowest), self.limit_of(workload)
        inputs = sum(x.nbytes for x in workload.tensors) * self.request.counts_inputs
        is_dynamic = all(call.table.is_dynamic for call in calls_in(profile))
        max_trusted_size, power = LARGEST, self._input_exponent
        if self.is_length and not is_dynamic:
            max_trusted_size, (before, peak_before) = (
                _MAX_EXTRAPOLATION * size,
                self._previous_probe or (size, 0.0),
            )
            powers = np.linspace(power, 2 * power, _EXPONENTS_TRIED)
            power = min(powers, key=lambda x: abs(peak_at((before / size) ** x) - peak_before))
        self._previous_probe = size, peak_at(1)

        def excess(other: int) -> float:
            more_inputs = inputs * ((other / size) ** self._input_exponent - 1)
            over = peak_at((other / size) ** power) + more_inputs - limit
            return over if other <= max_trusted_size else math.inf

        return excess

    def _mark_dynamic(
        self, workload: Workload, smaller_shapes: list[torch.Size], ratio: float
    ) -> None:
        """Mark the input dimensions that follow the size as dynamic, and set their exponent."""
        tensors = workload.tensors
        self._dynamic_dims = [
            (index, dimension)
            for index, (tensor, other) in enumerate(zip(tensors, smaller_shapes, strict=False))
            for dimension, sizes in enumerate(zip(tensor.shape, other, strict=False))
            if len(set(sizes)) > 1
        ]
        if not self._dynamic_dims:
            raise UsageError(
                f"The workload's inputs do not change with its {self._keyword} argument. Make them "
                "follow it, or leave out --max-batch and --max-length."
            )
        for index, dimension in self._dynamic_dims:
            maybe_mark_dynamic(tensors[index], dimension)
        growths = (
            tensors[index].numel() / smaller_shapes[index].numel()
            for index, _ in self._dynamic_dims
        )
        self._input_exponent = max(round(math.log(max(growths), ratio)), 1)


def _peak_curve(profile: Profile, lowest: Spread) -> Callable[[float], float]:
    """Return a function from a factor on the inputs' size to the lowest predicted peak."""

    def peak_at(growth: float) -> float:
        found = spread_over(profile, 0, lowest.row["solver"], growth=growth)
        return float(found.row["predicted_peak_bytes"])

    return peak_at
