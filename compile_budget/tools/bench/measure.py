"""Measure the peak memory and the time of a training step."""

from __future__ import annotations

import gc
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from compile_budget.device import device_at
from compile_budget.log import Row
from compile_budget.tools.bench.workloads import Workload

Forward = Callable[..., Any]
# The time between samples of the resident set size. A longer one misses brief peaks, and a shorter
# one takes more time from the compile that is being measured.
_RSS_SAMPLE_SECONDS = 0.02


def is_out_of_memory(error: Exception) -> bool:
    """Return whether the host or the device ran out of memory, also inside a compile."""
    cause = getattr(error, "inner_exception", error)
    return isinstance(
        cause, (MemoryError, torch.OutOfMemoryError)
    ) or "can't allocate memory" in str(cause)


def step_peak(workload: Workload, forward: Forward) -> int:
    """Run a step and return the allocator's peak in bytes above the step's start.

    Gradients therefore count, and parameters do not.
    """
    for _ in range(device_at(workload.device).steps_to_settle()):
        workload.clear_gradients()
        workload.step(forward)
    workload.clear_gradients()
    gc.collect()
    return device_at(workload.device).peak_bytes(lambda: workload.step(forward))


def interleaved_seconds(
    workload: Workload, forwards: Mapping[str, Forward], rounds: int
) -> dict[str, list[float]]:
    """Return the time of each set-up's step in each round.

    A round runs every set-up once, in shuffled order, so that drift hits all alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in forwards}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(forwards), len(forwards)):
            workload.clear_gradients()
            start = _clock(workload.device)
            workload.step(forwards[name])
            seconds[name].append(_clock(workload.device) - start)
    return seconds


class Timing(NamedTuple):
    """The step times of several set-ups that were timed in the same rounds."""

    seconds: dict[str, list[float]]
    cpu_share: float  # CPU time over wall time. Under 1, the process had to wait for a core.

    def columns(self, name: str, against: str) -> Row:
        """Return the timing columns of `measurements` for `name`, with ratios to `against`."""
        own, reference = self.seconds[name], self.seconds[against]
        return {
            "rounds": len(own),
            "cpu_share": self.cpu_share,
            **quartiles("step_seconds", own),
            **quartiles("time_ratio", np.divide(own, reference)),
        }


def timed(workload: Workload, forwards: Mapping[str, Forward], rounds: int) -> Timing:
    """Time the set-ups in interleaved rounds, and note how much of a core the process got."""
    wall, cpu = time.perf_counter(), time.process_time()
    seconds = interleaved_seconds(workload, forwards, rounds)
    return Timing(seconds, (time.process_time() - cpu) / (time.perf_counter() - wall))


def _clock(device: torch.device) -> float:
    device_at(device).synchronize()
    return time.perf_counter()


def quartiles(column: str, samples: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Return the median under the key `column`, and the quartiles under its `_q1` and `_q3`."""
    q1, median, q3 = np.percentile(samples, [25, 50, 75]).tolist()
    return {column: median, f"{column}_q1": q1, f"{column}_q3": q3}


class RssSampler:
    """A context manager that samples this process's resident set size in a thread."""

    def __init__(self) -> None:
        self._samples: list[tuple[float, int]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> RssSampler:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        process, is_last = psutil.Process(), False
        while not is_last:
            is_last = self._done.wait(_RSS_SAMPLE_SECONDS)
            self._samples.append((time.perf_counter(), process.memory_info().rss))

    def peak(self) -> int:
        return max(size for _, size in self._samples)

    def peak_during(self, start: float, end: float) -> int:
        """Return the largest sample between two readings of `time.perf_counter`.

        The first sample after the period counts too, so that a short one has a figure.
        """
        later = [(at, size) for at, size in self._samples if at >= start]
        inside = sum(at <= end for at, _ in later)
        return max(size for _, size in later[: inside + 1])
