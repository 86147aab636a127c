"""Whether limits hold, and how close predictions come, on many kinds of model on CUDA.

It needs only memory figures, so the null driver serves as well as a GPU.
"""

import argparse
import gc
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.utils.checkpoint import checkpoint

import compile_budget
from benchmarks import results
from compile_budget.device import device_at
from compile_budget.units import MIB

LAYERS, SHARE = 2, 0.7  # of plain compile's peak, as the limit
PRECISIONS = ("bfloat16", "autocast")


class Figures(NamedTuple):
    plain: int
    limit: int
    fits: bool
    predicted: int
    first: int  # the step that compiles
    later: int

    @property
    def error(self) -> float:
        return self.predicted / self.later - 1


def warm_up() -> None:
    """cuBLAS takes its workspaces at a thread's first matmul, and keeps them."""
    layer = torch.nn.Linear(64, 64, device="cuda")
    forward = partial(layer, torch.ones(64, 64, device="cuda"))
    checkpoint(lambda: forward().tanh(), use_reentrant=False).sum().backward()


def peaks(model: torch.nn.Module, step: Callable[[], object]) -> tuple[int, int]:
    """Of the first step, and of one in the steady state."""
    warm_up()
    device, found = device_at(torch.device("cuda", 0)), []
    while len(found) < 2 + device.steps_to_settle():
        model.zero_grad()
        gc.collect()
        found.append(device.peak_bytes(step))
    model.zero_grad()
    return found[0], found[-1]


def figures_of(name: str, precision: str, is_masked: bool, share: float = SHARE) -> Figures:
    from benchmarks.cuda_models import KINDS

    kind, dtype = KINDS[name], torch.bfloat16 if precision == "bfloat16" else torch.float32

    def prepared(**arguments: Any) -> tuple[torch.nn.Module, Callable[[], None]]:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        with torch.device("cuda"):
            model, batch = kind.build(LAYERS, is_masked)
        model.to(dtype).train()
        is_float = [k for k, x in batch.items() if torch.is_tensor(x) and x.is_floating_point()]
        batch |= {key: batch[key].to(dtype) for key in is_float}

        def loss() -> Any:
            return model(**batch)["loss"]

        for block in kind.blocks(model) if kind.blocks else ():
            block.compile(**arguments)
        forward = loss if kind.blocks else torch.compile(loss, **arguments)

        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
                value = forward()
            value.backward()

        return model, step

    _, plain = peaks(*prepared(options=kind.options))
    # Blocks that are compiled one by one leave the loss and its logits out of our hands.
    limit = int((0.9 if kind.blocks else share) * plain)
    with tempfile.TemporaryDirectory() as log:
        options = kind.options | {"peak_memory": limit, "log_dir": log}
        model, step = prepared(backend="budgeted", options=options)
        if kind.blocks:
            plan = compile_budget.plan_step(step)
            return Figures(plain, limit, plan.fits, plan.predicted_peak_bytes, *peaks(model, step))
        measured = peaks(model, step)
        (graph,) = pd.read_parquet(f"{log}/graphs").itertuples()
    return Figures(plain, limit, bool(graph.fits), int(graph.predicted_peak_bytes), *measured)


def row(name: str, cases: list[Figures]) -> dict[str, str]:
    fitting = [case for case in cases if case.fits]
    return {
        "model": name,
        "cases": str(len(cases)),
        "said to fit": str(len(fitting)),
        "did fit": str(sum(case.later <= case.limit for case in fitting)),
        "in the first step too": str(sum(max(x.first, x.later) <= x.limit for x in fitting)),
        "largest plain peak, MiB": f"{max(case.plain for case in cases) / MIB:,.0f}",
        "mean error": f"{np.mean([abs(case.error) for case in cases]):.1%}",
        "worst error": f"{max((case.error for case in cases), key=abs):+.1%}",
    }


def measure(arguments: argparse.Namespace) -> None:
    from benchmarks.cuda_models import KINDS

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        started = {
            (name, precision, is_masked): pool.submit(figures_of, name, precision, is_masked)
            for name, kind in KINDS.items()
            for precision in PRECISIONS
            for is_masked in (False, True)[: 1 + kind.takes_a_mask]
        }
        found = {}
        for case, future in started.items():
            found[case] = future.result()
            print(*case, found[case], file=sys.stderr)
    rows = [row(name, [x for case, x in found.items() if case[0] == name]) for name in KINDS]
    results.store("tables", "breadth", [*rows, row("all", [*found.values()])], "cuda")
