"""What watching and measuring adds to a step in a steady state."""

import argparse
import copy
import tempfile
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import compile_budget
from benchmarks import results
from compile_budget import backend
from compile_budget.tools.bench.measure import interleaved_seconds
from compile_budget.tools.bench.workloads import Sizing, find

BLOCKS, WIDTH, ROUNDS = 32, 256, 600


def stack(batch_size: int = 256) -> tuple[nn.Module, torch.Tensor]:
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(BLOCKS))
    return nn.Sequential(*blocks), torch.randn(batch_size, WIDTH)


class Bare(backend.CompiledGraph):
    def __call__(self, *args: Any) -> Any:
        return self.table.runners[0].function(*args)


def compiled(workload: Any, is_by_block: bool, is_watched: bool, **options: Any) -> Any:
    """Each gets modules of its own, since a step's plan belongs to them, but shares the weights."""
    shared = {id(parameter): parameter for parameter in workload.model.parameters()}
    model = copy.deepcopy(workload.model, shared)
    budgeted = partial(
        torch.compile, backend="budgeted", options={"peak_memory": "1GiB", **options}
    )
    model = nn.Sequential(*map(budgeted, model)) if is_by_block else budgeted(model)
    compile_budget.plan_step(lambda: workload.step(model))

    def warm_up() -> None:
        bare = mock.patch.object(backend, "CompiledGraph", Bare)
        with nullcontext() if is_watched else bare:
            for _ in range(3):
                workload.clear_gradients()
                workload.step(model)

    return model, warm_up


def row_for(is_by_block: bool, device: str | None, log_dir: str) -> dict[str, str]:
    workload = find(stack, Sizing(None, None, device, None))()
    setups = {
        name: compiled(workload, is_by_block, name == "watched", name=name, log_dir=log_dir)
        for name in ("bare", "watched", "bare again")
    }
    for _, warm_up in setups.values():  # After all the planning, which drops compiled code.
        warm_up()
    seconds = interleaved_seconds(
        workload, {name: each[0] for name, each in setups.items()}, ROUNDS
    )

    def ratio(name: str) -> str:
        low, median, high = np.percentile(np.divide(seconds[name], seconds["bare"]), [25, 50, 75])
        return f"{median:.3f} ({low:.3f}-{high:.3f})"

    return {
        "compiled": f"{BLOCKS} blocks, one by one" if is_by_block else "whole",
        "step": f"{np.median(seconds['bare']) * 1e3:.0f} ms",
        "watched": ratio("watched"),
        "unwatched, against itself": ratio("bare again"),
    }


def measure(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rows = [row_for(is_by_block, arguments.device, folder) for is_by_block in (False, True)]
    results.store("tables", "monitoring", rows, arguments.device)
