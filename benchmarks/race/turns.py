"""Run one job's set-ups in turns, in one process."""

import gc
import math
import os
import random
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from benchmarks import results
from benchmarks.race.counts import Counts, counts_of
from benchmarks.race.jobs import Job
from benchmarks.race.setups import RESERVED, Setup, rival_of, setups_of
from benchmarks.real_size import without_a_mask
from compile_budget.compat.dynamo import many_variants
from compile_budget.units import GIB

IS_NULL = "NULL_CUDA" in os.environ
ROUNDS, TIMED_STEPS = 3, 3
# The first step of the one line shows what lies outside the blocks, and three more may get a plan.
_STEPS_TO_SETTLE = 5
# Of a job's time. No further set-up is compiled after it, so that the later rounds have the rest.
_SHARE_FOR_COMPILES = 0.6
_LOSS_SCALE = 1024  # without which float16 gradients would vanish
_SAMPLE = 1 << 14  # elements of each gradient
# Eager and Inductor round differently. We may be this many times further off than any rival.
_ROUNDING, _LEAST_ERROR = 3, 0.02
_OUT_OF_MEMORY = "out of memory"


@dataclass
class Entry:
    setup: Setup
    allocated: int = 0
    reserved: int = 0
    seconds: list[float] = field(default_factory=list)  # for each round
    gradients: Any = None
    counts: Counts | None = None
    failure: str = ""


class Race:
    def __init__(self, name: str, job: Job) -> None:
        self._name, self._job, self._entries = name, job, dict[str, Entry]()
        self._weights = torch.cuda.memory_allocated()

    def run(self, seconds: float, report: Callable[[results.Rows], None]) -> None:
        """It reports after each turn, so that a run that is stopped has lost little."""
        start, shuffler = time.monotonic(), random.Random(0)
        with many_variants(), without_a_mask():
            for name, build in setups_of(self._job).items():
                setup = build(self._job, self._peaks())
                entry = self._entries[name] = Entry(setup or Setup(self._job.model))
                if setup is None:
                    entry.failure = "its limit is not known"
                elif time.monotonic() - start > _SHARE_FOR_COMPILES * seconds:
                    entry.failure = "no time was left"
                else:
                    self._turn(entry)
                report(self.rows())
            for _ in range(0 if IS_NULL else ROUNDS - 1):
                running = [x for x in self._entries.values() if not x.failure]
                for entry in shuffler.sample(running, len(running)):
                    self._turn(entry)
                    report(self.rows())

    def _peaks(self) -> dict[str, int]:
        ended = {x: y for x, y in self._entries.items() if not y.failure}
        peaks = {"": self._weights} | {x: y.allocated for x, y in ended.items()}
        rival = ended.get(rival_of(self._job))
        return peaks | ({RESERVED: rival.reserved} if rival else {})

    def _rivals(self) -> list[Entry]:
        return [x for x in self._entries.values() if x.seconds and not x.setup.is_ours]

    def _step(self, setup: Setup) -> float:
        job = self._job
        job.model.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", job.autocast, job.autocast is not None):
            loss = setup.loss()
        (loss * _LOSS_SCALE if job.autocast is torch.float16 else loss).backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def _turn(self, entry: Entry) -> None:
        setup = entry.setup
        try:
            with setup.around():
                for _ in range(_STEPS_TO_SETTLE if setup.is_ours else 1):
                    self._step(setup)
                torch.cuda.reset_peak_memory_stats()
                times = [self._step(setup) for _ in range(1 if IS_NULL else TIMED_STEPS)]
                entry.seconds.append(statistics.median(times))
                entry.allocated = max(entry.allocated, torch.cuda.max_memory_allocated())
                entry.reserved = max(entry.reserved, torch.cuda.max_memory_reserved())
                if IS_NULL:
                    entry.counts = counts_of(lambda: self._step(setup))
            entry.gradients = self._gradients()
        except torch.OutOfMemoryError:
            entry.failure = _OUT_OF_MEMORY
        except Exception as error:  # The other set-ups' figures are still of use.
            traceback.print_exc()
            entry.failure = f"failed with {type(error).__name__}"
        self._job.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def _gradients(self) -> torch.Tensor:
        found = (x.grad for x in self._job.model.parameters() if x.grad is not None)
        return torch.cat([x.flatten()[:: 1 + x.numel() // _SAMPLE].float().cpu() for x in found])

    def _error_of(self, entry: Entry) -> float:
        """It is against the first rival that fitted, which as a rule is checkpointing."""
        wanted = next((x.gradients for x in self._rivals()), None)
        if IS_NULL or wanted is None or entry.gradients is None:
            return math.nan
        return float((entry.gradients - wanted).norm() / wanted.norm())

    def _passes(self, entry: Entry) -> bool:
        """Only our own set-ups can fail the race, by a crash, a miss or wrong gradients."""
        limit, rivals = entry.setup.limit or math.inf, self._rivals()
        if not entry.setup.is_ours:
            return True
        if entry.failure == _OUT_OF_MEMORY:
            return all(x.reserved > limit for x in rivals)
        if entry.failure:
            return not entry.failure.startswith("failed")
        most = max(_ROUNDING * np.nanmax([0, *map(self._error_of, rivals)]), _LEAST_ERROR)
        is_right = IS_NULL or not rivals or self._error_of(entry) <= most
        return is_right and entry.reserved <= limit

    def rows(self) -> results.Rows:
        return [
            {"job": self._name, "set-up": name}
            | {"peak, GiB": entry.failure or f"{entry.allocated / GIB:.2f}"}
            | (_counted(entry) if IS_NULL else self._timed(entry))
            | {"passed": self._passes(entry), "tried": entry.setup.is_ours and bool(entry.seconds)}
            for name, entry in self._entries.items()
        ]

    def _timed(self, entry: Entry) -> dict[str, str]:
        rival = self._entries.get(rival_of(self._job))
        pairs = zip(entry.seconds, rival.seconds if rival else (), strict=False)
        ratios = [] if entry.failure else [own / theirs for own, theirs in pairs]
        return {
            "step, ms": "" if entry.failure else f"{1e3 * statistics.median(entry.seconds):.0f}",
            "time / the rival's": results.with_range(ratios) if ratios else "",
            "rounds": str(len(ratios)),
            "gradient error": "" if entry.failure else f"{self._error_of(entry):.0e}",
        }


def _counted(entry: Entry) -> dict[str, str]:
    flops, moved, kernels = entry.counts or (0, 0, 0)
    figures = {"TFLOP": f"{flops / 1e12:.1f}", "GB moved": f"{moved / 1e9:,.0f}"}
    return {
        x: y if entry.counts else "" for x, y in (figures | {"kernels": f"{kernels:,}"}).items()
    }
