"""How long the first step takes in a new process, with empty caches and with full ones."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import results

MODELS = ("llama",)
WARM_ROUNDS, STARTS = 3, 11
SETUPS = {
    "plain": "torch.compile(model)",
    "torch 0.5": "torch._functorch.config.activation_memory_budget = 0.5; torch.compile(model)",
    "ours, 0.5": "torch.compile(model, backend='budgeted')",
}
FIRST_STEP = """
import sys, time, torch, torch._functorch.config
from benchmarks.compiling import built
torch.set_num_threads(1)
model, batch = built(sys.argv[1], sys.argv[2])
start = time.perf_counter()
{compile}(**batch).loss.backward()
print(time.perf_counter() - start)
"""


def built(name: str, device: str) -> tuple:
    """Imports none of the backend, whose loading is part of its first step."""
    from compile_budget.tools.bench.models import BUILTINS

    builtin = BUILTINS[name]
    model, batch = builtin.build(builtin.batch_size, builtin.length)
    return model.to(device), {key: tensor.to(device) for key, tensor in batch.items()}


def first_step(model: str, setup: str, folder: Path, device: str) -> float:
    cache = folder / f"cache{list(SETUPS).index(setup)}"
    places = {"TORCHINDUCTOR_CACHE_DIR": cache, "COMPILE_BUDGET_LOG_DIR": folder / "log"}
    environment = os.environ | {name: str(place) for name, place in places.items()}
    command = [sys.executable, "-c", FIRST_STEP.format(compile=SETUPS[setup]), model, device]
    return float(subprocess.check_output(command, env=environment, cwd=results.ROOT))


def compile_row(model: str, device: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain, theirs, ours = (first_step(model, setup, folder, device) for setup in SETUPS)
        warm = np.array(
            [
                [first_step(model, setup, folder, device) for setup in ("plain", "ours, 0.5")]
                for _ in range(WARM_ROUNDS)
            ]
        )
        logged = len(list(folder.glob("log/graphs/*.parquet")))
    return {
        "model": model,
        "cold, plain": f"{plain:.0f}",
        "cold, PyTorch's budget": f"{theirs:.0f}",
        "cold, ours": f"{ours:.0f}",
        "ours / PyTorch's budget": f"{ours / theirs:.2f}",
        "warm, plain": f"{np.median(warm[:, 0]):.1f}",
        "warm, ours": f"{np.median(warm[:, 1]):.1f}",
        "ours / plain": results.with_range(warm[:, 1] / warm[:, 0]),
        "runs logged": f"{logged} of {WARM_ROUNDS + 1}",
    }


def start_row(label: str, command: list) -> dict[str, str]:
    seconds = []
    for _ in range(STARTS):
        start = time.perf_counter()
        subprocess.check_output(command)
        seconds.append(time.perf_counter() - start)
    return {"command": f"`{label}`", "seconds": results.with_range(seconds)}


def measure(arguments: argparse.Namespace) -> None:
    program = Path(sys.executable).with_name("compile-budget")
    starts = [
        start_row("import compile_budget", [sys.executable, "-c", "import compile_budget"]),
        start_row("compile-budget --help", [program, "--help"]),
    ]
    results.store("tables", "starting", starts)
    rows = [compile_row(model, arguments.device or "cpu") for model in MODELS]
    results.store("tables", "compiling", rows, arguments.device)
