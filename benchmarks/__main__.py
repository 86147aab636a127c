"""Measure, store the results in benchmarks/results.json, and rewrite the docs' figures from them.

Run it on an idle machine. With no part named, it runs them all.
"""

import argparse
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import chart, figures, results

PARTS = ("frontier", "logits", "losses", "compiling", "planning", "knapsack", "dashboard")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}, or none")
    parser.add_argument("--models", nargs="+", help="workloads for frontier")
    parser.add_argument("--rounds", type=positive, help="timed rounds for frontier")
    parser.add_argument("--device", help="for frontier, logits, losses and compiling")
    parser.add_argument("--jobs", type=positive, default=2, help="processes that compile at once")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, "none"}:
        parser.error(f"unknown part {min(unknown)!r}. Choose from: {', '.join(PARTS)}, none.")
    for part in arguments.parts or PARTS:
        if part != "none":
            print(f"Measuring {part}", file=sys.stderr)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measure = importlib.import_module(f"benchmarks.{part}").measure
                process.submit(measure, arguments).result()
    stored = results.load()
    for page, text in figures.pages(stored).items():
        page.write_text(text)
    chart.draw(stored["frontier"], results.ROOT / "docs" / "frontier.png")


if __name__ == "__main__":
    main()
