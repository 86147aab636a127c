"""Check gradients and limits on a card, and time Llama 3.2 3B there. It needs no network.

The results go into benchmarks/results.json and the docs. On the null driver it is a rehearsal:
limits are checked, and nothing is stored.
"""

import argparse
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import figures, results
from benchmarks.breadth import peaks, warm_up
from benchmarks.real_size import LLAMA_3B, Job, built, step_of
from compile_budget.tools.bench.compiling import checkpointed
from compile_budget.tools.bench.measure import interleaved_seconds, step_peak
from compile_budget.tools.bench.workloads import Sizing, Workload, find
from compile_budget.tools.check import Manner, check
from compile_budget.units import GIB, MIB

IS_REHEARSAL = "NULL_CUDA" in os.environ
# Attention with dropout, convolutions with batch norm, and convolutions with skips.
CHECKED, SHARE = ("gpt2", "resnet", "unet"), 0.6  # of eager's peak, as the limit
JOB, ROUNDS = Job(LLAMA_3B, (2, 4096)), 15
PLAIN, CHECKPOINT, OURS = "plain compile", "eager, each block checkpointed", "ours, at that peak"
GIB_FOR_ALL_LAYERS = 60
# Eager and Inductor round differently, and we may differ from Inductor this much more.
ROUNDING = 3


def checked(name: str) -> dict[str, Any]:
    workload = find(name, Sizing(device="cuda"))()
    warm_up()
    limit = int(SHARE * step_peak(workload, workload.model))
    findings = [*check(workload, {"peak_memory": limit, "log_dir": None}, Manner())]
    return {
        "model": name,
        "limit, MiB": f"{limit / MIB:.0f}",
        "passed": all(finding.passed for finding in findings[IS_REHEARSAL:]),
        "findings": " ".join(finding.text for finding in findings[IS_REHEARSAL:]),
    }


def gradients(model: torch.nn.Module, step: Callable[[], None]) -> list[torch.Tensor]:
    step()
    found = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return found


def worst_error(given: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    pairs = zip(given, wanted, strict=True)
    return float(torch.stack([(a - b).float().norm() / b.float().norm() for a, b in pairs]).max())


def timed(layers: int) -> list[dict[str, Any]]:
    model, batch = built(JOB, layers)
    twin = checkpointed(model)

    def loss() -> torch.Tensor:
        return model(**batch).loss

    steps = {
        PLAIN: step_of(JOB, torch.compile(loss)),
        CHECKPOINT: step_of(JOB, lambda: twin(**batch).loss),
    }
    memory = {name: peaks(model, step) for name, step in steps.items()}
    options = {"peak_memory": memory[CHECKPOINT][1], "log_dir": None}
    steps[OURS] = step_of(JOB, torch.compile(loss, backend="budgeted", options=options))
    memory[OURS] = peaks(model, steps[OURS])

    wanted = gradients(model, steps[PLAIN])
    errors = {name: worst_error(gradients(model, step), wanted) for name, step in steps.items()}
    del wanted
    gc.collect()
    # Plain compile against itself shows the noise.
    steps[f"{PLAIN}, again"] = steps[PLAIN]
    seconds = interleaved_seconds(Stepped("", model, (), batch, None), steps, ROUNDS)
    is_right = IS_REHEARSAL or errors[OURS] <= ROUNDING * errors[CHECKPOINT]
    is_within = max(memory[OURS]) <= options["peak_memory"]
    return [
        {
            f"Llama 3.2 3B, {layers} layers, 2 x 4,096": name,
            "peak, GiB": f"{memory[name][1] / GIB:.2f}" if name in memory else "",
            "time": results.with_range(np.divide(seconds[name], seconds[PLAIN])),
            "gradient error": f"{errors[name]:.0e}" if name in errors else "",
            "passed": name != OURS or (is_right and is_within),
        }
        for name in steps
    ]


class Stepped(Workload):
    """Its set-ups are whole steps."""

    def step(self, forward: Callable[..., Any]) -> Any:
        return forward()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    parser.add_argument("--layers", type=int, help="by default all, or fewer on a small card")
    layers = parser.parse_args().layers
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device. To rehearse, run it through tests/nullcuda/run.py.")
    share = min(torch.cuda.mem_get_info()[0] / GIB / GIB_FOR_ALL_LAYERS, 1)
    layers = layers or max(int(share**2 * LLAMA_3B["num_hidden_layers"]), 1)
    with ProcessPoolExecutor(len(CHECKED), multiprocessing.get_context("spawn")) as pool:
        checks = [*pool.map(checked, CHECKED)]
    passed = [reported("card-checks", checks), reported("card", timed(layers))]
    sys.exit(None if all(passed) else "A check failed.")


def reported(name: str, rows: results.Rows) -> bool:
    print(figures.markdown(rows), flush=True)
    if not IS_REHEARSAL:
        results.store("tables", name, rows, "cuda")
        figures.rewrite(results.load())
    return all(row["passed"] for row in rows)


if __name__ == "__main__":
    main()
