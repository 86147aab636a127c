"""Tiles on a CPU: against the hand recipe and PyTorch's fused loss, and their time to compile."""

import argparse
import copy
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from benchmarks import by_hand, results
from benchmarks.real_size import LLAMA_8B, Job, Lora, without_a_mask
from compile_budget.tools.bench.measure import interleaved_seconds, step_peak
from compile_budget.tools.bench.workloads import Sizing, find
from compile_budget.units import MIB

SCALE, LAYERS, ROUNDS = 32, 8, 11
_SCALED = ("hidden_size", "intermediate_size", "vocab_size")
SMALL = Job(
    {name: LLAMA_8B[name] // SCALE for name in _SCALED}
    | {"num_attention_heads": 4, "num_key_value_heads": 1},
    (1, 65536 // SCALE),
)
Loss = Callable[[torch.Tensor], torch.Tensor]


def scale_model(layers: int) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    config = hf.LlamaConfig(use_cache=False, num_hidden_layers=layers, **SMALL.sizes)
    model = hf.LlamaForCausalLM(config).train().requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    return model, torch.randint(config.vocab_size, SMALL.tokens)


def budgeted(loss: Loss, **options: Any) -> Loss:
    return torch.compile(loss, backend="budgeted", options={"log_dir": None, **options})


def compared(model: nn.Module, x: torch.Tensor, losses: Mapping[str, Loss]) -> results.Rows:
    """The first is eager. Ours is held to the second's peak, and times are ratios to that one's."""
    workload = find(lambda: (model, x, lambda loss: loss), Sizing(None, None, None, None))()
    (_, eager), (rival_name, rival) = losses.items()
    limit = step_peak(workload, rival)
    forwards = {**losses, "ours, at that peak": budgeted(eager, peak_memory=limit)}
    gradients, peaks = {}, {}
    for name, forward in forwards.items():
        workload.step(forward)
        peaks[name] = step_peak(workload, forward)
        trained = (p.grad.flatten() for p in model.parameters() if p.requires_grad)
        gradients[name] = torch.cat([*trained])
    seconds = interleaved_seconds(workload, forwards | {"again": rival}, ROUNDS)
    forwards, wanted = {**forwards, "again": rival}, gradients["eager"]

    def row(name: str, like: str) -> dict[str, str]:
        ratios = np.divide(seconds[name], seconds[rival_name])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        return {
            "set-up": name if name == like else f"{like}, again",
            "peak, MiB": f"{peaks[like] / MIB:.1f}",
            "time": f"{median:.2f} ({low:.2f}-{high:.2f})",
            "gradient error": f"{(gradients[like] - wanted).norm() / wanted.norm():.0e}",
        }

    return [row(name, rival_name if name == "again" else name) for name in forwards]


def model_rows() -> results.Rows:
    model, ids = scale_model(LAYERS)
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    losses = {"eager": lambda x: model(x, labels=x).loss, "by hand": by_hand.patched(twin)}
    with without_a_mask():
        return compared(model, ids, losses)


def loss_rows() -> results.Rows:
    """At an eighth of the real sizes, with the head trained."""
    width, classes = LLAMA_8B["hidden_size"] // 8, LLAMA_8B["vocab_size"] // 8
    model = nn.Sequential(nn.Embedding(16, width), nn.Linear(width, classes, bias=False))
    labels, options = torch.randint(classes, (4096,)), nn.LinearCrossEntropyOptions()
    losses = {
        "eager": lambda x: functional.cross_entropy(model(x), labels),
        "`linear_cross_entropy`": lambda x: functional.linear_cross_entropy(
            model[0](x), model[1].weight, labels, options=options
        ),
    }
    return compared(model, labels % 16, losses)


def first_step(options: Mapping[str, Any]) -> dict[str, str]:
    """In a process of its own, with empty caches."""
    with tempfile.TemporaryDirectory() as folder, without_a_mask():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        torch.set_num_threads(1)
        (model, ids), start = scale_model(2), time.perf_counter()
        budgeted(lambda x: model(x, labels=x).loss, log_dir=folder, **options)(ids).backward()
        seconds = time.perf_counter() - start
        has_tiles = os.path.exists(f"{folder}/tiles")
        tiles = pd.read_parquet(f"{folder}/tiles")["tiles"].sum() if has_tiles else 0
    return {"tiles in a step": str(tiles), "seconds": f"{seconds:.0f}"}


def compile_rows() -> results.Rows:
    setups = {
        "plain compile's graphs": {"activation_memory_budget": 1},
        "the lowest plan": {"activation_memory_budget": 0},
    }
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = pool.map(first_step, setups.values())
        return [{"set-up": name} | row for name, row in zip(setups, rows, strict=True)]


def measure(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    results.store("tables", "tiles-model", model_rows())
    results.store("tables", "tiles-loss", loss_rows())
    results.store("tables", "tiles-compiling", compile_rows())
