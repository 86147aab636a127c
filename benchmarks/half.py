"""What half of plain compile's peak costs on a CPU, and how well the step's time is estimated.

Each model is also held to the peak of compiled checkpointing. All its set-ups are timed together
in shuffled rounds, and the estimates come from the rates that the product measures itself.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import results
from benchmarks.frontier import load
from benchmarks.kernels import build_on_first_call
from compile_budget.backend import Backend
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import resolve
from compile_budget.tools.bench.compiling import checkpointed, compiled, plain_backend
from compile_budget.tools.bench.measure import interleaved_seconds, step_peak
from compile_budget.tools.bench.workloads import Workload

# Dropout would flatter us, as our masks are faster on a CPU than plain compile's.
MODELS = ("convnext", "llama", "resnet", "swin", "unet", "vit", "whisper")
AGAINST_CHECKPOINTING = ("convnext",)
ROUNDS = 21
PLAIN, AGAIN, HALF, CHECKPOINT, AT_ITS_PEAK = "plain", "again", "half", "checkpoint", "at its peak"


class Setups:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.forwards: dict[str, Any] = {}
        self.peaks: dict[str, int] = {}
        self.graphs: dict[str, Any] = {}
        self._add(PLAIN, workload.model, plain_backend("inductor"))
        self._add_ours(HALF, self.peaks[PLAIN] // 2)
        if workload.name in AGAINST_CHECKPOINTING:
            self._add(CHECKPOINT, checkpointed(workload.model), plain_backend("inductor"))
            self._add_ours(AT_ITS_PEAK, self.peaks[CHECKPOINT])

    def _add(self, name: str, model: Any, backend: Any) -> None:
        self.forwards[name] = forward = compiled(model, backend)
        self.workload.clear_gradients()
        self.workload.step(forward)
        self.peaks[name] = step_peak(self.workload, forward)

    def _add_ours(self, name: str, limit: int) -> None:
        backend = Backend(resolve({"peak_memory": limit, "log_dir": None}))
        self._add(name, self.workload.model, backend)
        ((self.graphs[name],),) = (record["graphs"] for record in backend.records)

    def row(self, rounds: int) -> dict[str, str]:
        forwards = self.forwards | {AGAIN: self.forwards[PLAIN]}
        interleaved_seconds(self.workload, forwards, 2)
        seconds = interleaved_seconds(self.workload, forwards, rounds)

        def ratio(first: str, second: str) -> str:
            return with_quartiles(np.divide(seconds[first], seconds[second]))

        graph, measured = self.graphs[HALF], np.median(seconds[HALF])
        return {
            "model": self.workload.name,
            "peak / plain": f"{self.peaks[HALF] / self.peaks[PLAIN]:.2f}",
            "FLOPs repeated": f"{graph['recomputed_flops'] / graph['flops']:.1%}",
            "time / plain": ratio(HALF, PLAIN),
            "plain against itself": ratio(AGAIN, PLAIN),
            "step, s": f"{measured:.3f}",
            "estimate's error": f"{graph['estimated_seconds'] / measured - 1:+.0%}",
            "time / checkpointing's, at its peak": ratio(AT_ITS_PEAK, CHECKPOINT)
            if CHECKPOINT in seconds
            else "",
        }


def with_quartiles(ratios: np.ndarray) -> str:
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def work(names: Any, rounds: int, all_compiled: Any, machine: Any) -> list[dict[str, str]]:
    """Workers compile side by side. Each then times its models while the others sleep."""
    with many_variants():
        try:
            workloads = [load(name, None) for name in names]
            # All come first, as a later model's imports would fail an earlier one's guards.
            for each in workloads:
                each.step(each.model)
            models = [*map(Setups, workloads)]
        finally:
            all_compiled.wait()
        with machine:
            return [each.row(rounds) for each in models]


def prepare() -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    build_on_first_call(by_graph=True)


def measure(arguments: argparse.Namespace) -> None:
    names, jobs = arguments.models or MODELS, arguments.jobs
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context, prepare) as pool:
        shared = (arguments.rounds or ROUNDS, manager.Barrier(jobs), manager.Lock())
        futures = [pool.submit(work, names[place::jobs], *shared) for place in range(jobs)]
        rows = sorted((row for x in futures for row in x.result()), key=lambda row: row["model"])
    print(*rows, sep="\n", file=sys.stderr)
    results.store("tables", "half", rows)
