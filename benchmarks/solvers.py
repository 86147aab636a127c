"""Every solver on eight models, as the log that ships with the package.

`compare` measures each set-up's memory and checks its gradients. All set-ups of a model are then
timed together in shuffled rounds, with plain compile entered twice to show the noise.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import example, results, solver_models
from benchmarks.kernels import build_on_first_call
from benchmarks.setups import PLAIN_AGAIN
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import OWN_KNAPSACKS, PEAK, resolve
from compile_budget.diagnostics.reporting import quiet
from compile_budget.log import Row
from compile_budget.log.schema import PLAIN
from compile_budget.tools.bench.measure import Forward, interleaved_seconds, timed
from compile_budget.tools.bench.rows import label_of
from compile_budget.tools.compare import ComparisonRun, Sweep
from compile_budget.units import MIB

SOLVERS = (PEAK, *OWN_KNAPSACKS)
BUDGETS = (0.7, 0.35, 0)
LIMITS = (0.75, 0.5)  # of plain compile's peak
# A model gets as many rounds as fit in this time, but no fewer and no more than these.
SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 110, 9, 31
Limits = Callable[[dict[str, int]], Sequence[dict[str, Any]]]  # from the baselines' peaks


def _limits(peaks: dict[str, int]) -> list[dict[str, Any]]:
    shares = [{"activation_memory_budget": budget} for budget in BUDGETS]
    return shares + [{"peak_memory": int(x * peaks[PLAIN]) // MIB * MIB} for x in LIMITS]


class Measured:
    """One model's set-ups, compiled, with their memory in a log of their own."""

    def __init__(self, name: str, folder: str, limits: Limits, checks_gradients: bool) -> None:
        self.name, self.log_dir = name, Path(tempfile.mkdtemp(dir=folder))
        self._workload = solver_models.load(name)
        self._forwards: dict[str, Forward] = {}
        shared = {"log_dir": self.log_dir, "name": name}
        sweep = Sweep(resolve(shared), 0, str, checks_gradients, self._forwards.__setitem__)
        comparison = ComparisonRun(sweep, self._workload)
        with quiet():
            setups = [
                resolve(shared | asked | {"solver": solver})
                for asked in limits(self._peaks(comparison.baselines()))
                for solver in SOLVERS
            ]
            self._peaks(comparison.solvers(setups))
        self._workload.clear_gradients()

    def _peaks(self, rows: Iterable[Row]) -> dict[str, int]:
        peaks = {}
        for row in rows:
            peak = peaks[row["solver"]] = row.get("peak_bytes", 0)
            said = row.get("error") or row.get("same_plan_as") or ""
            print(f"{self.name}, {label_of(row)}: {peak / MIB:.1f} MiB {said}", file=sys.stderr)
        return peaks

    def time_and_ship(self, rounds: int | None) -> None:
        forwards = self._forwards | {PLAIN_AGAIN: self._forwards[PLAIN]}
        # Loading a later model can fail Dynamo's guards, so the first round may compile again.
        first = interleaved_seconds(self._workload, forwards, 1)
        affordable = int(SECONDS / (len(forwards) * min(map(min, first.values()))))
        rounds = rounds or min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
        print(f"{self.name}: timing {len(forwards)} set-ups in {rounds} rounds", file=sys.stderr)
        timing = timed(self._workload, forwards, rounds)
        self._workload.clear_gradients()
        again = timing.columns(PLAIN_AGAIN, PLAIN)

        def with_its_time(row: Row) -> Row:
            if row["status"] != "ok":
                return row
            name = row["same_plan_as"] or label_of(row)
            against = {"timed_against": PLAIN, "self_ratio": again["time_ratio"]}
            return row | timing.columns(name, PLAIN) | against

        example.ship(self.name, self.log_dir, with_its_time)
        results.store("solvers", self.name, again)


def work(names: Any, rounds: int | None, all_compiled: Any, machine: Any) -> None:
    """Workers compile side by side. Each then times its models while the others sleep."""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    build_on_first_call(by_graph=True)
    models, failed = [], []
    with many_variants(), tempfile.TemporaryDirectory() as folder:
        for name in iter(names.get, None):
            try:
                models.append(Measured(name, folder, _limits, checks_gradients=True))
            except Exception:  # The other models' hour of work is kept.
                traceback.print_exc()
                failed.append(name)
        all_compiled.wait()
        with machine:
            for model in models:
                model.time_and_ship(rounds)
    if failed:
        raise RuntimeError(f"{', '.join(failed)} failed, as printed above.")


def measure(arguments: argparse.Namespace) -> None:
    names = arguments.models or [*solver_models.ON_A_CPU]
    if unknown := set(names) - solver_models.ON_A_CPU.keys():
        raise SystemExit(f"No model {min(unknown)!r}. Choose from {[*solver_models.ON_A_CPU]}.")
    jobs, context = min(arguments.jobs, len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        queue = manager.Queue()
        for name in (*names, *[None] * jobs):
            queue.put(name)
        shared = (queue, arguments.rounds, manager.Barrier(jobs), manager.Lock())
        for future in [pool.submit(work, *shared) for _ in range(jobs)]:
            future.result()
