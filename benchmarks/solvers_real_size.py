"""The example log's models at real size, on the null driver: memory, and nothing else."""

import argparse
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf

import compile_budget
from benchmarks import example
from benchmarks.quantized import qlora
from benchmarks.real_size import LLAMA_3, LLAMA_8B, Job, built, without_a_mask
from benchmarks.solver_models import AT_REAL_SIZE
from benchmarks.solvers import Measured
from compile_budget.log.schema import CHECKPOINT
from compile_budget.tools.estimate.answer import answer_to
from compile_budget.tools.estimate.question import question_of
from compile_budget.units import MIB

MACHINE = "a CUDA driver that runs no kernels, under torch's real allocator"
LLAMA_1B = LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
GPU_MIB, STEPS, ACCUMULATED = 24 << 10, 20, 2


class Run(NamedTuple):
    build: Callable[[], Any]
    batch_size: int
    longest: int
    host_memory: str = "0"


RUNS = {
    "Llama 3.2 1B, AdamW": Run(lambda: built(Job(LLAMA_1B, (1, 1)))[0], 2, 8192),
    "Llama 3.1 8B, QLoRA": Run(
        lambda: qlora("nf4, double", LLAMA_8B, "cuda", torch.bfloat16), 2, 16384
    ),
    "Llama 3.1 8B, LoRA, with the host": Run(
        lambda: built(Job(LLAMA_8B, (1, 1), has_lora=True))[0], 1, 65536, "64GiB"
    ),
}
ESTIMATE = "Mistral 7B, LoRA 16"


def _limits(peaks: dict[str, int]) -> list[dict[str, Any]]:
    return [{"peak_memory": -(-peaks[CHECKPOINT] // MIB) * MIB}]


def compare(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, without_a_mask():
        log_dir = Measured(name, folder, _limits, checks_gradients=False).log_dir
        example.ship(name, log_dir, lambda row: row | {"machine": MACHINE})


def train(name: str) -> None:
    """Batches of random length under `device_memory`, for the Fit and Device pages."""
    os.environ["NULL_GPU_MIB"] = str(GPU_MIB)
    run, draw = RUNS[name], random.Random(0)
    model, options = run.build(), {"name": name, "host_memory": run.host_memory}
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])
    with tempfile.TemporaryDirectory() as log_dir:
        with compile_budget.enable(device_memory="auto", log_dir=log_dir, **options):
            for number in range(1, STEPS * ACCUMULATED + 1):
                shape = run.batch_size, 8 * draw.randint(16, run.longest // 8)
                ids = torch.ones(shape, dtype=torch.long).cuda()
                with without_a_mask(), torch.autocast("cuda", torch.bfloat16, "QLoRA" in name):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                if number % ACCUMULATED == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        example.ship(name, Path(log_dir))


def estimate(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        hf.MistralConfig(sliding_window=None, vocab_size=32768).save_pretrained(folder)
        sizes = {"batch_size": 1, "length": 16384, "lora": 16, "card": "RTX-4090", "accumulate": 1}
        unset = dict.fromkeys(("device_memory", "host_memory", "dtype", "quantize", "optimizer"))
        answer_to(question_of(f"hf:{folder}", **sizes, **unset), Path(folder), name)
        example.ship(name, Path(folder))


def measure(arguments: argparse.Namespace) -> None:
    if "NULL_CUDA" not in os.environ:
        raise SystemExit("This part is for the null driver. On a GPU, use compile-budget compare.")
    parts = dict.fromkeys(AT_REAL_SIZE, compare) | dict.fromkeys(RUNS, train) | {ESTIMATE: estimate}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        for future in [pool.submit(parts[name], name) for name in arguments.models or parts]:
            future.result()
