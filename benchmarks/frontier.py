"""The peak solver beside plain compile, per-block checkpointing and PyTorch's own budget.

For each model the baselines are measured first. The solver is then given their measured peaks
as limits, and 0.5 and 0.3 of plain compile's, and is asked for its lowest. All set-ups of a model
are timed together in shuffled rounds, with plain compile entered twice to show the noise.
"""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from benchmarks import held_out, results, solver_models
from benchmarks.flops import FlopCounter
from benchmarks.kernels import build_on_first_call
from benchmarks.setups import (
    AS_CHECKPOINT,
    BUDGET_ONE,
    CHECKPOINT,
    EAGER_CHECKPOINT,
    HALF,
    LOWEST,
    PLAIN,
    PLAIN_AGAIN,
    THREE_TENTHS,
    is_timed,
)
from compile_budget.backend import Backend
from compile_budget.codegen.compilers import stock_backend
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import resolve
from compile_budget.tools.bench.compiling import checkpointed, compiled
from compile_budget.tools.bench.gradients import SeededStepRunner, worst_difference
from compile_budget.tools.bench.measure import Forward, interleaved_seconds, step_peak
from compile_budget.tools.bench.models import BUILTINS
from compile_budget.tools.bench.workloads import Sizing, Workload, find
from compile_budget.units import MIB

DISTILGPT2 = "hf:distilbert/distilgpt2"
PRETRAINED = {
    DISTILGPT2: Sizing(2, 512),
    "hf:google/vit-base-patch16-224": Sizing(4),
    "hf:microsoft/resnet-50": Sizing(8),
}
OTHERS = {"convnext": solver_models.convnext, **held_out.MODELS}
# A pretrained model's step is several times as long. A noisy run gets as many rounds again.
ROUNDS, PRETRAINED_ROUNDS = 15, 7
TORCH_BUDGETS = (0.5, 0.3, 0.1)
# One of PyTorch's peaks is matched by a plan for a lower limit if that is this close.
CLOSE_ENOUGH = 0.75
_PREDICTIONS = ("fits", "predicted_peak_bytes", "estimated_seconds", "loss_chunks")


def load(name: str, device: str | None) -> Workload:
    sizing = replace(PRETRAINED.get(name, Sizing()), device=device)
    return replace(find(OTHERS.get(name, name), sizing)(), name=name)


class Setups:
    """One model, compiled in every way. `rival` names our plan for a baseline's peak or less."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self._check = workload, SeededStepRunner(workload)
        self.forwards: dict[str, Forward] = {}
        self.rows: dict[str, dict[str, Any]] = {}
        self._reference: Any = None

        # A model that sets itself up in its first call would give the first compile a graph break.
        self._check.run(workload.model)
        plain = self._add(PLAIN, workload.model, stock_backend(1.0, "inductor"))
        blocks = self._add(CHECKPOINT, checkpointed(workload.model), stock_backend(1.0, "inductor"))
        eager = self._measure(EAGER_CHECKPOINT, checkpointed(workload.model))
        if self._reference.drew_random_numbers:  # Eager draws other numbers than Inductor.
            eager["gradient_error"] = None
        dropouts = (x for x in workload.model.modules() if isinstance(x, torch.nn.Dropout))
        plain |= {
            "has_dropout": any(x.p for x in dropouts),
            "is_held_out": workload.name in held_out.MODELS,
        }
        theirs = {
            budget: self._add(f"torch {budget}", workload.model, stock_backend(budget, "inductor"))
            for budget in TORCH_BUDGETS
        }
        self._add_ours(BUDGET_ONE, activation_memory_budget=1)
        self._add_ours(LOWEST, activation_memory_budget=0)
        self._held_to(plain["peak"] // 2, HALF)
        self._held_to(plain["peak"] * 3 // 10, THREE_TENTHS)
        blocks["rival"] = self._held_to(blocks["peak"], AS_CHECKPOINT)
        for budget, row in sorted(theirs.items(), key=lambda pair: pair[1]["peak"]):
            self._find_rival(row, f"ours, as torch {budget}", list(theirs.values()))
        self._find_rival(eager, "ours, as eager checkpoint", [])
        self._reference = None

    def _add(self, name: str, model: Any, backend: Any) -> dict[str, Any]:
        return self._measure(name, compiled(model, backend))

    def _measure(self, name: str, forward: Forward) -> dict[str, Any]:
        self.forwards[name] = forward
        with FlopCounter() as counter:
            outcome = self._check.run(forward)
        self._reference = self._reference or outcome
        row = self.rows[name] = {
            "peak": step_peak(self.workload, forward),
            "flops": counter.flops,
            "gradient_error": worst_difference(outcome, self._reference)[0],
        }
        self.workload.clear_gradients()
        print(f"{self.workload.name}, {name}: {row['peak'] / MIB:.1f} MiB", file=sys.stderr)
        return row

    def _add_ours(self, name: str, **asked: Any) -> None:
        backend = Backend(resolve(asked | {"log_dir": None}))
        row = self._add(name, self.workload.model, backend)
        ((graph,),) = (record["graphs"] for record in backend.records)
        row |= {key: graph[key] for key in _PREDICTIONS} | {"limit": asked.get("peak_memory")}

    def _held_to(self, limit: int, name: str) -> str | None:
        """None if even the lowest plan is over the limit."""
        if limit < self.rows[LOWEST]["predicted_peak_bytes"]:
            return LOWEST if limit >= self.rows[LOWEST]["peak"] else None
        self._add_ours(name, peak_memory=limit)
        return name

    def _find_rival(self, row: dict[str, Any], name: str, theirs: list[dict[str, Any]]) -> None:
        peak = row["peak"]
        if peak >= self.rows[PLAIN]["peak"]:
            row["rival"] = BUDGET_ONE
            return
        limits = [(other.get("limit") or 0, label) for label, other in self.rows.items()]
        limit, row["rival"] = max(pair for pair in limits if pair[0] <= peak)
        backfired = any(other["peak"] < peak and other["flops"] <= row["flops"] for other in theirs)
        if not limit or (limit < CLOSE_ENOUGH * peak and not backfired):
            row["rival"] = self._held_to(peak, name)

    def timed(self, rounds: int) -> dict[str, dict[str, Any]]:
        # Loading a later model can fail Dynamo's guards, so the first round may compile again.
        interleaved_seconds(self.workload, self.forwards, 1)
        forwards = self.forwards | {PLAIN_AGAIN: self.forwards[PLAIN]}
        rows = {name: self.rows.get(name, {}) | {"seconds": ""} for name in forwards}
        for _ in range(2):
            for name, seconds in interleaved_seconds(self.workload, forwards, rounds).items():
                rows[name]["seconds"] += "".join(f"{each:.4f} " for each in seconds)
            if is_timed(rows):
                break
        self.workload.clear_gradients()
        return rows


def work(names: Any, arguments: argparse.Namespace, all_compiled: Any, machine: Any) -> None:
    """Workers compile side by side. Each then times its models while the others sleep."""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    build_on_first_call(by_graph=True)
    models, failed = {}, []
    with many_variants():
        for name in iter(names.get, None):
            try:
                models[name] = Setups(load(name, arguments.device))
            except Exception:  # The other models' hours of work are kept.
                traceback.print_exc()
                failed.append(name)
        all_compiled.wait()
        with machine:
            for name, setups in models.items():
                rounds = arguments.rounds or (PRETRAINED_ROUNDS if name in PRETRAINED else ROUNDS)
                print(f"{name}: timing {rounds} rounds", file=sys.stderr)
                results.store("frontier", name, setups.timed(rounds), arguments.device)
    if failed:
        raise RuntimeError(f"{', '.join(failed)} failed, as printed above.")


def measure(arguments: argparse.Namespace) -> None:
    names = arguments.models or [*PRETRAINED, *BUILTINS, *OTHERS]
    for name in names:
        find(OTHERS.get(name, name), Sizing(device=arguments.device))
    jobs, context = min(arguments.jobs, len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        queue = manager.Queue()
        for name in (*names, *[None] * jobs):
            queue.put(name)
        shared = (queue, arguments, manager.Barrier(jobs), manager.Lock())
        for future in [pool.submit(work, *shared) for _ in range(jobs)]:
            future.result()
