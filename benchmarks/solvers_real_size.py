"""The example log's models at real size, on the null driver: memory, and nothing else."""

import argparse
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import compile_budget
from benchmarks import example
from benchmarks.real_size import LLAMA_3, Job, built, without_a_mask
from benchmarks.solver_models import AT_REAL_SIZE
from benchmarks.solvers import Measured
from compile_budget.log.schema import CHECKPOINT
from compile_budget.units import MIB

MACHINE = "a CUDA driver that runs no kernels, under torch's real allocator"
ON_A_CARD = "Llama 3.2 1B, AdamW"
LLAMA_1B = LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
CARD_MIB, STEPS, ACCUMULATED, LONGEST = 24 << 10, 20, 2, 8192


def _limits(peaks: dict[str, int]) -> list[dict[str, Any]]:
    return [{"peak_memory": -(-peaks[CHECKPOINT] // MIB) * MIB}]


def compare(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, without_a_mask():
        log_dir = Measured(name, folder, _limits, checks_gradients=False).log_dir
        example.ship(name, log_dir, lambda row: row | {"machine": MACHINE})


def train_on_a_card(log_dir: str) -> None:
    """Batches of random length under `device_memory`, for the Device page."""
    os.environ["NULL_GPU_MIB"] = str(CARD_MIB)
    (model, _), draw = built(Job(LLAMA_1B, (1, 1))), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    with compile_budget.enable(device_memory="auto", name=ON_A_CARD, log_dir=log_dir):
        for _ in range(STEPS):
            for _ in range(ACCUMULATED):
                ids = torch.ones(2, 8 * draw.randint(16, LONGEST // 8), dtype=torch.long).cuda()
                with without_a_mask():
                    model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def measure(arguments: argparse.Namespace) -> None:
    if "NULL_CUDA" not in os.environ:
        raise SystemExit("This part is for the null driver. On a card, use compile-budget compare.")
    names = arguments.models or [*AT_REAL_SIZE, ON_A_CARD]
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
            jobs = ((train_on_a_card, folder) if x == ON_A_CARD else (compare, x) for x in names)
            for future in [pool.submit(*job) for job in jobs]:
                future.result()
        if ON_A_CARD in names:
            example.ship(ON_A_CARD, Path(folder))
