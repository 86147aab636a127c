"""Measure, store the results in benchmarks/results.json, and rewrite the docs' figures from them.

Run it on an idle machine. With no part named, it runs the CPU parts that the docs publish.
"""

import argparse
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import figures, results

PARTS = ("solvers", "real_knapsacks", "dashboard")
CUDA_PARTS = ("longest", "never_worse", "start", "estimates", "solvers_real_size")
# The docs have no place for these, so their tables are only printed.
OTHER_PARTS = (
    *("frontier", "half", "monitoring", "fine_tuning", "compiling", "planning", "costs"),
    *("knapsack", "breadth", "whole_device", "databases"),
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    known = (*PARTS, *CUDA_PARTS, *OTHER_PARTS, "none")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument(
        "--models",
        nargs="+",
        help="workloads for frontier, models for solvers, or cases for databases",
    )
    parser.add_argument("--rounds", type=positive, help="timed rounds for frontier and solvers")
    parser.add_argument("--device", help="for frontier, monitoring and compiling")
    parser.add_argument("--jobs", type=positive, default=2, help="processes that compile at once")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"unknown part {min(unknown)!r}. Choose from: {', '.join(known)}.")
    before = figures.tables(results.load())
    for part in arguments.parts or PARTS:
        if part != "none":
            print(f"Measuring {part}", file=sys.stderr)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measure = importlib.import_module(f"benchmarks.{part}").measure
                process.submit(measure, arguments).result()
    stored = results.load()
    figures.rewrite(stored)
    for name, rows in figures.tables(stored).items():
        if rows != before.get(name):
            print(f"{name}\n\n{figures.markdown(rows)}")


if __name__ == "__main__":
    main()
