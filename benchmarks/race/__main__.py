"""Race the one line against eager, checkpointing, Liger, compiled blocks and PyTorch's budget.

On a GPU it times them, and checks our gradients and limits. On the null driver it counts their
work instead. It needs no network, and writes what it finds to race.json. A whole run at full size
also goes into benchmarks/results.json and the docs.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import figures, results
from benchmarks.race.job import race
from compile_budget.units import GIB

JOBS = ("full", "lora", "vit", "resnet")
IS_NULL = "NULL_CUDA" in os.environ
# It leaves a notebook a minute of its ten for the install.
SMALL_SECONDS = 9 * 60
GIB_FOR_FULL_SIZE = 39
SPAWN = multiprocessing.get_context("spawn")


def raced(names: list[str], is_small: bool, seconds: float) -> tuple[Any, results.Rows, bool]:
    """Return the device, the rows, and whether no job has crashed. Each gets its own process."""
    end, has_crashed = time.monotonic() + seconds, False
    with SPAWN.Manager() as manager:
        found = manager.dict()
        for place, name in enumerate(names):
            share = (end - time.monotonic()) / (len(names) - place)
            process = SPAWN.Process(target=race, args=(name, is_small, share, found))
            process.start()
            process.join(share if math.isfinite(share) else None)
            has_crashed |= bool(process.exitcode)
            if process.is_alive():
                print(f"{name} is stopped, as its {share:.0f} s are over.", file=sys.stderr)
                process.kill()
                process.join()
        return found.get("device"), [x for y in names for x in found.get(y, ())], not has_crashed


def checks() -> results.Rows:
    from benchmarks.race.checks import CHECKED, checked

    with ProcessPoolExecutor(len(CHECKED), SPAWN) as pool:
        return [*pool.map(checked, CHECKED)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument(
        "--small",
        action="store_true",
        help="few layers in float16, for ten minutes on 16 GB; the default on a GPU under 40 GB",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device. To count, run it through tests/nullcuda/run.py.")
    gpu = torch.cuda.get_device_properties(0)
    is_small = arguments.small or gpu.total_memory < GIB_FOR_FULL_SIZE * GIB or gpu.major < 8
    is_whole = not is_small and arguments.jobs == [*JOBS]
    device, rows, has_ended = raced(
        arguments.jobs, is_small, SMALL_SECONDS if is_small else math.inf
    )
    tried = {row["job"] for row in rows if row.pop("tried")}
    untried = [name for name in arguments.jobs if name not in tried]
    tables = {"race-counts" if IS_NULL else "race": rows}
    tables |= {"gpu-checks": checks()} if is_whole and not IS_NULL else {}
    failed = [row for each in tables.values() for row in each if not row.pop("passed")]
    report = {"device": device, "is_small": is_small, "failed": failed, "untried": untried} | tables
    Path("race.json").write_text(json.dumps(report, indent=1) + "\n")
    print(*map(figures.markdown, tables.values()), sep="\n")
    if failed or not has_ended:
        sys.exit(f"These failed:\n{figures.markdown(failed)}" if failed else "A job has crashed.")
    if untried:
        sys.exit(f"The one line ended no turn of {', '.join(untried)}. Give --jobs {untried[0]}.")
    if is_whole:
        for name, each in tables.items():
            results.store("tables", name, each, "cuda")
        figures.rewrite(results.load())


if __name__ == "__main__":
    main()
