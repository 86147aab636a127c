"""The longest sequence on which Llama 3.1 8B trains with LoRA, on cards of two sizes.

Ours must end on a card of that size. The others need only allocate no more than it has, so the
allocator's gaps count against us alone. Weights are random, so this is for the null driver.
"""

import argparse
import bisect
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import compile_budget
from benchmarks import by_hand, results
from benchmarks.real_size import LLAMA_8B, Job, built, without_a_mask
from compile_budget.errors import BudgetError
from compile_budget.units import GIB, MIB

CARDS = {"24 GiB": 24 * GIB, "80 GB": 80 * 10**9}
CHECKPOINTED, BY_HAND, ONE_LINE = "checkpointing", "by hand", "the one line"
THEIR_GRAIN = 1024
# Each of our tries is a new process, so that search is coarser: six tries for a card.
OUR_GRAINS, OUR_MOST_GRAINS = {"24 GiB": 2048, "80 GB": 8192}, 63
STEPS = 3
_DOES_NOT_FIT = 3


def trainer(setup: str) -> Callable[[int], None]:
    model, _ = built(Job(LLAMA_8B, (1, 1), has_lora=True))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    loss: Any = by_hand.patched(model) if setup == BY_HAND else lambda x: model(x, labels=x).loss
    if setup == CHECKPOINTED:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def train(length: int) -> None:
        ids = torch.zeros(1, length, dtype=torch.long, device="cuda")
        for _ in range(STEPS):
            loss(ids).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def longest_that(fits: Callable[[int], bool], grain: int, most_grains: int) -> int:
    lengths = range(grain, (most_grains + 1) * grain, grain)
    return grain * bisect.bisect(lengths, False, key=lambda length: not fits(length))


def theirs(setup: str, card: str) -> int:
    train = without_a_mask()(trainer(setup))

    def fits(length: int) -> bool:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        train(length)
        return torch.cuda.max_memory_allocated() <= CARDS[card]

    return longest_that(fits, THEIR_GRAIN, OUR_MOST_GRAINS * OUR_GRAINS[card] // THEIR_GRAIN)


def ours(card: str) -> int:
    def fits(length: int) -> bool:
        command = [sys.executable, "-m", __name__, str(length)]
        environment = os.environ | {"NULL_GPU_MIB": str(CARDS[card] // MIB)}
        status = subprocess.run(command, env=environment, check=False).returncode
        if status not in (0, _DOES_NOT_FIT):
            raise RuntimeError(f"{length} tokens on {card} failed, as printed above.")
        return status == 0

    return longest_that(fits, OUR_GRAINS[card], OUR_MOST_GRAINS)


def measure(arguments: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        started = {
            card: {setup: pool.submit(theirs, setup, card) for setup in (CHECKPOINTED, BY_HAND)}
            | {ONE_LINE: pool.submit(ours, card)}
            for card in CARDS
        }
        rows = [
            {"card": card} | {setup: f"{each.result():,}" for setup, each in searches.items()}
            for card, searches in started.items()
        ]
    results.store("tables", "longest", rows, "cuda")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as log,
        compile_budget.enable(device_memory="auto", log_dir=log),
    ):
        try:
            without_a_mask()(trainer(ONE_LINE))(int(sys.argv[1]))
        except (BudgetError, torch.OutOfMemoryError) as error:
            print(f"{sys.argv[1]} tokens: {error!r}", file=sys.stderr)
            sys.exit(_DOES_NOT_FIT)
