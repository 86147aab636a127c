"""What a Trainer user waits for, and what choosing rows costs once the job has settled.

The job is Llama 3.1 8B with LoRA, on 24 padded batches of two sequences of up to 4,096 tokens.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import transformers as hf

import compile_budget
from benchmarks import results
from benchmarks.whole_device import model_of, padded, settings_in
from compile_budget.step.controller import Controller
from compile_budget.step.row_chooser import RowChooser

CHECKPOINTED, BLOCKS, ONE_LINE = "checkpointing", "plain compile of each block", "the one line"
ROUNDS, BATCHES, SETTLED = 3, 24, 8


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    """It adds each call's processor time to the last of the list."""

    def run(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[-1] += time.process_time() - start
        return result

    return run


def run_here(folder: str, setup: str, layers: int, seed: int) -> dict[str, Any]:
    """Each seed has other lengths and another learning rate."""
    if setup == ONE_LINE:
        compile_budget.enable(device_memory="24GiB", log_dir=f"{folder}/log")
    model, draw = model_of(layers), random.Random(seed)
    model.config.use_cache = False
    for block in model.base_model.model.model.layers if setup == BLOCKS else ():
        block.compile()
    arguments = hf.TrainingArguments(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=setup == CHECKPOINTED,
        num_train_epochs=1,
        learning_rate=1e-4 * (seed + 1),
        seed=seed,
        bf16=True,
        remove_unused_columns=False,
        **settings_in(folder),
    )
    data = [{"length": draw.randint(256, 4096)} for _ in range(2 * BATCHES)]
    trainer, total, choosing, modelled = (
        hf.Trainer(model, arguments, padded, data),
        [0.0],
        [0.0],
        [],
    )
    trainer.training_step, finish = timed(trainer.training_step, total), Controller.finish

    def noted(controller: Controller, *args: Any, **kwargs: Any) -> None:
        if controller._batch and controller._chooser.solution:
            modelled.append(controller._chooser.solution.seconds)
            choosing.append(0.0)
        finish(controller, *args, **kwargs)

    with (
        mock.patch.object(Controller, "finish", noted),
        mock.patch.object(RowChooser, "row_for", timed(RowChooser.row_for, choosing)),
    ):
        trainer.train()
    shares = np.divide(choosing[: len(modelled)], modelled)[SETTLED:]
    compiles = sys.modules["torch._dynamo.utils"].counters["inductor"]["fxgraph_cache_miss"]
    return {"seconds": total[0], "compiles": compiles, "shares": shares.tolist()}


def cold_and_warm(setup: str, layers: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        jobs = (json.dumps([folder, setup, layers, seed]) for seed in (0, 1))
        commands = ([sys.executable, "-m", __name__, job] for job in jobs)
        outputs = [subprocess.check_output(each, env=environment, text=True) for each in commands]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def measure(_: argparse.Namespace) -> None:
    setups = [(CHECKPOINTED, 32), (BLOCKS, 32), (ONE_LINE, 32), (ONE_LINE, 4)]
    rounds = [[cold_and_warm(*each) for each in setups] for _ in range(ROUNDS)]
    seconds = np.array([[[x["seconds"] for x in pair] for pair in each] for each in rounds])
    rows = [
        {
            "set-up": setup,
            "layers": layers,
            "cold": f"{np.median(seconds[:, place, 0]):.1f}",
            "cold, ratio": results.with_range(seconds[:, place, 0] / seconds[:, 1, 0]),
            "warm": f"{np.median(seconds[:, place, 1]):.1f}",
            "warm, ratio": results.with_range(seconds[:, place, 1] / seconds[:, 1, 1]),
            "graphs compiled when warm": max(each[place][1]["compiles"] for each in rounds),
        }
        for place, (setup, layers) in enumerate(setups)
    ]
    results.store("tables", "start", rows, "cuda")
    shares = [share for each in rounds for run in each[2] for share in run["shares"]]
    overhead = {"micro-batches": len(shares), "median": f"{np.median(shares):.2%}"}
    results.store("tables", "choosing", [overhead | {"highest": f"{max(shares):.2%}"}], "cuda")


if __name__ == "__main__":
    print(json.dumps(run_here(*json.loads(sys.argv[1]))))
