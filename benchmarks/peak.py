"""The peak solver beside per-block checkpointing and PyTorch's own budget, under Inductor.

    python benchmarks/peak.py [--device cuda] [--rounds 21] [WORKLOAD ...]

For each model the baselines are measured first. The solver is then given their measured peaks
as limits, and half of plain compile's, and is asked for its lowest. All set-ups of a model
are timed together in shuffled rounds.
"""

import argparse
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from compile_budget.aot.dynamo import many_variants
from compile_budget.aot.opcosts import cost_of
from compile_budget.aot.sizes import Layouts
from compile_budget.backend import Backend
from compile_budget.bench.checkpointing import checkpointed
from compile_budget.bench.gradients import GradientCheck, worst_difference
from compile_budget.bench.measure import interleaved_seconds, step_peak
from compile_budget.bench.models import BUILTINS
from compile_budget.bench.workloads import Sizing, Workload, find
from compile_budget.options import resolve
from compile_budget.planning.costs import CPU
from compile_budget.units import MIB

TORCH_BUDGETS = (0.5, 0.3, 0.1)
# One of PyTorch's peaks is matched by a plan for a lower limit if that is this close.
CLOSE_ENOUGH = 0.75


@dataclass
class Setup:
    forward: Any
    peak: int = 0
    flops: float = 0
    gradient_error: float = 0
    limit: int | None = None
    graph: dict[str, Any] = field(default_factory=dict)
    rival: str = ""  # for a baseline, the plan of ours that is held to its peak or less
    seconds: Any = None


class Stock:
    """Unmodified Inductor, counting the FLOPs of the graphs that it is given."""

    def __init__(self, budget: float) -> None:
        self.budget, self.flops = budget, 0

    def __call__(self, module: Any, inputs: Any) -> Any:
        settings = {"activation_memory_budget": self.budget, "enable_autograd_cache": False}
        with torch._functorch.config.patch(settings):
            return compile_fx(module, inputs, self.counted)

    def counted(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        layouts, calls = Layouts(), (n for n in module.graph.nodes if n.op == "call_function")
        self.flops += sum(cost_of(node, layouts, CPU, fuses=True).flops for node in calls)
        return compile_fx_inner(module, *args, **kwargs)


def compile_model(workload: Workload) -> dict[str, Setup]:
    check, setups, outcomes = GradientCheck(workload), {}, []

    def add(name: str, model: Any, backend: Any) -> Setup:
        setup = setups[name] = Setup(torch.compile(model, backend=backend, dynamic=False))
        outcome = check.run(setup.forward)
        outcomes[:] = outcomes or [outcome]
        setup.gradient_error, _ = worst_difference(outcome, outcomes[0])
        setup.peak = step_peak(workload, setup.forward)
        setup.flops = getattr(backend, "flops", 0)
        print(f"{workload.name}, {name}: {setup.peak / MIB:.1f} MiB", file=sys.stderr)
        return setup

    def add_ours(name: str, limit: int | None) -> str:
        asked = {"peak_memory": limit} if limit else {"activation_memory_budget": 0}
        backend = Backend(resolve(asked | {"log_dir": None}))
        setup = add(name, workload.model, backend)
        (record,) = backend.records
        setup.limit, setup.graph = limit, record["graphs"][0]
        setup.flops = setup.graph["flops"] + setup.graph["recomputed_flops"]
        return name

    plain = add("plain", workload.model, Stock(1.0))
    blocks = add("checkpoint", checkpointed(workload.model), Stock(1.0))
    theirs = [add(f"torch {budget}", workload.model, Stock(budget)) for budget in TORCH_BUDGETS]
    add_ours("peak, half", plain.peak // 2)
    blocks.rival = add_ours("peak, as checkpoint", blocks.peak)
    for budget, setup in sorted(zip(TORCH_BUDGETS, theirs, strict=True), key=lambda p: p[1].peak):
        under = [(s.limit, name) for name, s in setups.items() if s.limit and s.limit <= setup.peak]
        limit, setup.rival = max(under, default=(0, ""))
        backfired = any(other.peak < setup.peak and other.flops <= setup.flops for other in theirs)
        if limit < CLOSE_ENOUGH * setup.peak and not backfired:
            setup.rival = add_ours(f"peak, as torch {budget}", setup.peak)
    add_ours("peak, lowest", None)
    return setups


def work(
    names: list[str], arguments: Any, compiled: Any, machine: Any
) -> dict[str, dict[str, Setup]]:
    """Workers compile side by side. Each then times its models while the others sleep."""
    torch.set_num_threads(1)
    logging.getLogger("compile_budget").setLevel(logging.DEBUG)
    sizing = Sizing(arguments.batch_size, device=arguments.device)
    with many_variants():
        try:
            workloads = {name: find(name, sizing)() for name in names}
            results = {name: compile_model(workload) for name, workload in workloads.items()}
        finally:
            compiled.wait()
        with machine:
            for name, setups in results.items():
                forwards = {label: setup.forward for label, setup in setups.items()}
                for label, seconds in interleaved_seconds(
                    workloads[name], forwards, arguments.rounds
                ).items():
                    setups[label].seconds, setups[label].forward = np.array(seconds), None
    return results


def ratio(first: Setup, second: Setup) -> float:
    return float(np.median(first.seconds / second.seconds))


def with_quartiles(first: Setup, second: Setup) -> str:
    q1, median, q3 = np.percentile(first.seconds / second.seconds, [25, 50, 75])
    return f"{median:.2f} ({q1:.2f}-{q3:.2f})"


def print_model(model: str, setups: dict[str, Setup]) -> None:
    plain = setups["plain"]
    for name, setup in setups.items():
        cells = [
            model,
            name + ("" if setup.graph.get("fits", True) else " (does not fit)"),
            f"{setup.limit / MIB:.1f}" if setup.limit else "",
            f"{setup.graph['predicted_peak_bytes'] / MIB:.1f}" if setup.graph else "",
            f"{setup.peak / MIB:.1f}",
            f"{setup.peak / plain.peak:.2f}",
            with_quartiles(setup, plain)
            if setup is not plain
            else f"{np.median(plain.seconds) * 1e3:.0f} ms",
            f"{setup.flops / plain.flops - 1:.1%}",
            f"{setup.gradient_error:.0e}" if setup.gradient_error else "0",
            with_quartiles(setups[setup.rival], setup) if setup.rival else "",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def print_targets(models: list[dict[str, Setup]]) -> None:
    ours = [setup for setups in models for setup in setups.values() if setup.graph]
    limited = [setup for setup in ours if setup.limit and setup.graph["fits"]]
    errors = [abs(setup.graph["predicted_peak_bytes"] / setup.peak - 1) for setup in ours]
    lowest = [m["peak, lowest"].peak / m["checkpoint"].peak for m in models]
    level = [ratio(m["peak, as checkpoint"], m["checkpoint"]) for m in models]
    extra = [
        mean(ratio(m[name], m["plain"]) - 1 for m in models)
        for name in ("peak, as checkpoint", "checkpoint")
    ]
    versus = [
        ratio(m[s.rival], s) for m in models for name, s in m.items() if name.startswith("torch")
    ]
    half = [ratio(m["peak, half"], m["plain"]) for m in models]
    held = sum(setup.peak <= setup.limit for setup in limited)
    lines = {
        "at or under a limit said to fit": f"{held} of {len(limited)}",
        "predicted against measured": f"mean {mean(errors):.1%}, worst {max(errors):.1%}",
        "lowest peak / checkpointing's": summary(lowest),
        "time / checkpointing's, at its peak": summary(level),
        "mean extra time there": f"{extra[0]:.1%} against its {extra[1]:.1%}",
        "time / PyTorch's budget's, at its peak": summary(versus),
        "time / plain compile's, at half its peak": summary(half),
    }
    print("", *(f"{what}: {figure}" for what, figure in lines.items()), sep="\n")


def summary(ratios: list[float]) -> str:
    return f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BUILTINS))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--jobs", type=int, default=2, help="processes that compile at once")
    arguments = parser.parse_args()
    names, jobs = arguments.workloads, min(arguments.jobs, len(arguments.workloads))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        shared = (arguments, manager.Barrier(jobs), manager.Lock())
        futures = [pool.submit(work, names[job::jobs], *shared) for job in range(jobs)]
        models = {name: setups for future in futures for name, setups in future.result().items()}
    print(
        "| model | set-up | limit, MiB | predicted, MiB | measured, MiB | peak / plain "
        "| time / plain | FLOPs recomputed | gradient error | our time / its time |\n"
        + "| --- " * 10
        + "|"
    )
    for name in names:
        print_model(name, models[name])
    print_targets(list(models.values()))


if __name__ == "__main__":
    main()
