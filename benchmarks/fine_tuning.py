"""`examples/finetune_gpt2.py` with checkpointing, and with the one line at 0.6 of that peak.

Where that is out of reach, it goes on with its lowest rows. Each runs in a new process, in which a
replacement of `posix_memalign` counts torch's memory.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

import compile_budget
from benchmarks import results
from compile_budget.units import MIB

SHARE = 0.6


def run_here(limit: int | None) -> dict[str, Any]:
    sys.path.insert(0, str(results.ROOT / "examples"))
    import finetune_gpt2 as example

    peak = ctypes.CDLL(None).peak_since_last_asked
    peak.restype = ctypes.c_size_t
    if limit:
        compile_budget.enable(device_memory=limit, on_miss="warn")
    trainer = example.trainer_of("output", is_checkpointed=not limit)
    for parameter in trainer.model.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, into the allocator
    peak()
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    seconds = np.diff(trainer.pop_callback(example.Stopwatch).times).tolist()
    return {"peak": peak(), "losses": losses, "seconds": seconds}


def _difference(ours: dict[str, Any], eager: dict[str, Any]) -> float:
    return float(np.abs(np.subtract(ours["losses"], eager["losses"])).max())


def measure(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/counting.so", results.ROOT / "tests/step/counting.c"
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        environment = os.environ | {"LD_PRELOAD": library, "PYTHONPATH": str(results.ROOT)}
        environment |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}

        def run(limit: int | None) -> dict[str, Any]:
            command = [sys.executable, "-m", __name__, json.dumps(limit)]
            output = subprocess.check_output(command, env=environment, cwd=folder, text=True)
            return json.loads(output.splitlines()[-1]) | {"limit": limit}

        runs = {"checkpointing": (eager := run(None))}
        for cache in ("cold", "warm"):
            runs[f"the one line, {cache}"] = run(int(SHARE * eager["peak"]))
    rows = [
        {
            "set-up": name,
            "limit, MiB": f"{found['limit'] / MIB:,.0f}" if found["limit"] else "",
            "peak, MiB": f"{found['peak'] / MIB:,.0f}",
            "first step, s": f"{found['seconds'][0]:.0f}",
            f"all {len(found['seconds'])} steps, s": f"{sum(found['seconds']):.0f}",
            "last loss": f"{found['losses'][-1]:.4f}",
            "largest difference in loss": f"{_difference(found, eager):.0e}",
        }
        for name, found in runs.items()
    ]
    results.store("tables", "fine-tuning", rows)


if __name__ == "__main__":
    print(json.dumps(run_here(json.loads(sys.argv[1]))))
