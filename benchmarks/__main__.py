"""Measure, store the results in benchmarks/results.json, and rewrite the docs' figures from them.

Run it on an idle machine. With no part named, it runs all but those that need CUDA.
"""

import argparse
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import figures, results

PARTS = (
    "frontier",
    "half",
    "solvers",
    "logits",
    "losses",
    "monitoring",
    "fine_tuning",
    "stages",
    "tiles",
    "compiling",
    "planning",
    "costs",
    "knapsack",
    "real_knapsacks",
    "dashboard",
)
CUDA_PARTS = (
    "breadth",
    "real_size",
    "whole_steps",
    "whole_device",
    "long_context",
    "longest",
    "never_worse",
    "estimates",
    "databases",
    "solvers_real_size",
    "first_step",
    "start",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    known = (*PARTS, *CUDA_PARTS, "none")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument(
        "--models",
        nargs="+",
        help="workloads for frontier, models for solvers, or cases for databases",
    )
    parser.add_argument("--rounds", type=positive, help="timed rounds for frontier and solvers")
    parser.add_argument("--device", help="for frontier, logits, losses, monitoring and compiling")
    parser.add_argument("--jobs", type=positive, default=2, help="processes that compile at once")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"unknown part {min(unknown)!r}. Choose from: {', '.join(known)}.")
    for part in arguments.parts or PARTS:
        if part != "none":
            print(f"Measuring {part}", file=sys.stderr)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measure = importlib.import_module(f"benchmarks.{part}").measure
                process.submit(measure, arguments).result()
    stored = results.load()
    figures.rewrite(stored)
    if "frontier" in (arguments.parts or PARTS) or "none" in arguments.parts:
        from benchmarks import chart  # The CUDA environment has no matplotlib.

        chart.draw(stored["frontier"], results.ROOT / "docs" / "frontier.png")


if __name__ == "__main__":
    main()
