"""The longest sequence on which Llama 3.1 8B trains with LoRA, on GPUs of two sizes.

Ours must end on a GPU of that size. The others need only allocate no more than it has, so the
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
from benchmarks.quantized import qlora
from benchmarks.real_size import LLAMA_8B, Job, built, without_a_mask
from compile_budget.errors import BudgetError
from compile_budget.units import GIB, MIB

GPUS = {"24 GiB": 24 * GIB, "80 GB": 80 * 10**9}
HOSTS = {"24 GiB": 64 * GIB, "80 GB": 192 * GIB}
BFLOAT16, NF4 = "bfloat16", "4 bits"
CHECKPOINTED, BY_HAND = "checkpointing", "by hand"
ONE_LINE, WITH_THE_HOST = "the one line", "with `host_memory`"
THEIR_GRAIN = 1024
# Each of our tries is a new process, so that search is coarser.
OUR_GRAINS, THEIR_MOST_GRAINS = {"24 GiB": 2048, "80 GB": 8192}, 63
STEPS = 3
_DOES_NOT_FIT = 3


def trainer(weights: str, setup: str) -> Callable[[int], None]:
    if weights == NF4:
        model = qlora("nf4, double", LLAMA_8B, "cuda", torch.bfloat16).get_base_model()
    else:
        model, _ = built(Job(LLAMA_8B, (1, 1), has_lora=True))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    loss: Any = by_hand.patched(model) if setup == BY_HAND else lambda x: model(x, labels=x).loss
    if setup == CHECKPOINTED:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def train(length: int) -> None:
        ids = torch.zeros(1, length, dtype=torch.long, device="cuda")
        for _ in range(STEPS):
            # peft keeps its adapters in float32.
            with torch.autocast("cuda", torch.bfloat16, weights == NF4):
                value = loss(ids)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def longest_that(fits: Callable[[int], bool], grain: int, most_grains: int) -> int:
    lengths = range(grain, (most_grains + 1) * grain, grain)
    return grain * bisect.bisect(lengths, False, key=lambda length: not fits(length))


def longest_near(fits: Callable[[int], bool], grain: int, guess: int) -> int:
    """It takes two tries if the guess is right."""
    low, high, step = guess // grain, guess // grain + 1, 1
    while low and not fits(low * grain):
        low, high, step = max(low - step, 0), low, 2 * step
    while step == 1 and fits(high * grain):
        low, high = high, high + max(high - guess // grain, 1)
    return low * grain + longest_that(lambda x: fits(low * grain + x), grain, high - low - 1)


def theirs(weights: str, setup: str, gpu: str) -> int:
    train = without_a_mask()(trainer(weights, setup))

    def fits(length: int) -> bool:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        train(length)
        return torch.cuda.max_memory_allocated() <= GPUS[gpu]

    return longest_that(fits, THEIR_GRAIN, THEIR_MOST_GRAINS * OUR_GRAINS[gpu] // THEIR_GRAIN)


def ours(weights: str, setup: str, gpu: str) -> int:
    host = HOSTS[gpu] * (setup == WITH_THE_HOST)

    def fits(length: int) -> bool:
        command = [sys.executable, "-m", __name__, weights, str(length), str(host)]
        environment = os.environ | {"NULL_GPU_MIB": str(GPUS[gpu] // MIB)}
        status = subprocess.run(command, env=environment, check=False).returncode
        if status not in (0, _DOES_NOT_FIT):
            raise RuntimeError(f"{length} tokens on {gpu} failed, as printed above.")
        return status == 0

    stored = results.load()["tables"]["longest"]
    last = next(x[setup] for x in stored if (x["weights"], x["GPU"]) == (weights, gpu))
    return longest_near(fits, OUR_GRAINS[gpu], int(last.replace(",", "")))


def measure(arguments: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        searches = {CHECKPOINTED: theirs, BY_HAND: theirs, ONE_LINE: ours, WITH_THE_HOST: ours}
        started = {
            (weights, gpu): {x: pool.submit(y, weights, x, gpu) for x, y in searches.items()}
            for weights in (BFLOAT16, NF4)
            for gpu in GPUS
        }
        rows = [
            {"weights": weights, "GPU": gpu} | {x: f"{y.result():,}" for x, y in own.items()}
            for (weights, gpu), own in started.items()
        ]
    results.store("tables", "longest", rows, "cuda")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as log,
        compile_budget.enable(device_memory="auto", log_dir=log, host_memory=int(sys.argv[3])),
    ):
        try:
            without_a_mask()(trainer(sys.argv[1], ONE_LINE))(int(sys.argv[2]))
        except (BudgetError, torch.OutOfMemoryError) as error:
            print(f"{sys.argv[1:]}: {error!r}", file=sys.stderr)
            sys.exit(_DOES_NOT_FIT)
