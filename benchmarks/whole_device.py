"""Trainer and SFTTrainer on Llama 3.1 8B with LoRA, with one line added, on a GPU of a given size.

The scripts never call `torch.compile`. Weights are random, so this is for the null driver.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import peft
import torch
import transformers as hf

import compile_budget
from benchmarks import results
from benchmarks.longest import longest_that
from benchmarks.real_size import LLAMA_8B, RANK, without_a_mask
from compile_budget.step.call_log import recomputed_share
from compile_budget.step.step_log import StepLog
from compile_budget.units import GIB

ONE_LINE, CHECKPOINTED, DEFAULTS = "one line", "`gradient_checkpointing=True`", "its defaults"
BATCH, LONGEST, STEPS, ACCUMULATED = 2, 8192, 50, 4
SFT_LENGTH, _LENGTH_STEP = 28672, 1024


def model_of(layers: int) -> Any:
    config = hf.LlamaConfig(**LLAMA_8B | {"num_hidden_layers": layers, "pad_token_id": 0})
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, task_type="CAUSAL_LM"))


def padded(examples: list[dict[str, int]]) -> dict[str, torch.Tensor]:
    lengths = torch.tensor([example["length"] for example in examples])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return {"input_ids": mask, "attention_mask": mask, "labels": mask.where(mask > 0, -100)}


def settings_in(folder: str) -> dict[str, Any]:
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return quiet | {"output_dir": folder, "dataloader_pin_memory": False}


def trainer_job(folder: str, layers: int, longest: int, is_checkpointed: bool) -> None:
    draw = random.Random(0)
    data = [{"length": draw.randint(16, longest)} for _ in range(BATCH * STEPS * ACCUMULATED - 1)]
    arguments = hf.TrainingArguments(
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        gradient_checkpointing=is_checkpointed,
        num_train_epochs=1,
        eval_strategy="steps",
        eval_steps=STEPS // 2,
        bf16=True,
        remove_unused_columns=False,
        **settings_in(folder),
    )
    training, evaluation = [*data, {"length": longest}], [*data[:15], {"length": longest}]
    hf.Trainer(model_of(layers), arguments, padded, training, evaluation).train()


def sft_job(folder: str, layers: int, length: int) -> None:
    import datasets
    import trl
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = datasets.Dataset.from_dict({"input_ids": [[1] * length] * 4})
    arguments = trl.SFTConfig(
        per_device_train_batch_size=1, max_length=length, max_steps=4, **settings_in(folder)
    )
    trl.SFTTrainer(
        model_of(layers), arguments, train_dataset=data, processing_class=tokenizer
    ).train()


def run_here(job: str, setup: str, layers: int, length: int) -> dict[str, Any]:
    shares, device_step = [], StepLog.device_step

    def noted(step_log: StepLog, batch: Any, *more: Any) -> None:
        shares.extend([recomputed_share(batch.calls)] * batch.trains)
        device_step(step_log, batch, *more)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(StepLog, "device_step", noted):
        log = os.environ.get("COMPILE_BUDGET_LOG_DIR", f"{folder}/log")
        line = (
            compile_budget.enable(device_memory="auto", log_dir=log) if setup == ONE_LINE else None
        )
        try:
            with line or contextlib.nullcontext():
                if job == "Trainer":
                    trainer_job(folder, layers, length, is_checkpointed=setup == CHECKPOINTED)
                else:
                    without_a_mask()(sft_job)(folder, layers, length)
        except torch.OutOfMemoryError as error:
            print(error, file=sys.stderr)
            return {"ends": "out of memory"}
        found = {"ends": "yes", "allocated": f"{torch.cuda.max_memory_allocated() / GIB:.2f}"}
        return found | (_from_the_log(log, shares) if line else {})


def _from_the_log(log: str, shares: list[float]) -> dict[str, Any]:
    """The first optimizer step is left out of the FLOPs."""
    shares = shares[min(ACCUMULATED, len(shares) // 2) :]
    return {
        "compiles": len(pd.read_parquet(f"{log}/graphs")),
        "FLOPs repeated": f"{np.mean(shares):.1%} ({min(shares):.0%}-{max(shares):.0%})",
    }


def run_on(gpu_gib: int, job: str, setup: str, length: int, layers: int = 32) -> dict[str, Any]:
    command = [sys.executable, "-m", __name__, json.dumps([job, setup, layers, length])]
    environment = os.environ | {"NULL_GPU_MIB": str(gpu_gib << 10)}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    tokens = length * (BATCH if job == "Trainer" else 1)
    row = {"script": job, "set-up": setup, "GPU": gpu_gib, "most tokens": f"{tokens:,}"}
    row |= dict.fromkeys(("ends", "allocated", "compiles", "FLOPs repeated"), "")
    return row | json.loads(output.stdout.splitlines()[-1])


def longest_by_default() -> list[dict[str, Any]]:
    """The longest that ends, and the next."""
    run = functools.cache(lambda length: run_on(24, "SFTTrainer", DEFAULTS, length))
    most = longest_that(lambda x: run(x)["ends"] == "yes", _LENGTH_STEP, SFT_LENGTH // _LENGTH_STEP)
    return [run(most), run(most + _LENGTH_STEP)]


def measure(arguments: argparse.Namespace) -> None:
    with ThreadPoolExecutor(arguments.jobs) as pool:
        tight = pool.submit(run_on, 24, "Trainer", ONE_LINE, LONGEST)
        roomy = pool.submit(run_on, 141, "Trainer", ONE_LINE, LONGEST)
        sft = pool.submit(run_on, 24, "SFTTrainer", ONE_LINE, SFT_LENGTH)
        checkpointed = pool.submit(run_on, 24, "Trainer", CHECKPOINTED, LONGEST)
        defaults = pool.submit(longest_by_default)
        rows = [x.result() for x in (checkpointed, tight, roomy)] + defaults.result()
        results.store("tables", "whole-device", [*rows, sft.result()], "cuda")


if __name__ == "__main__":
    print(json.dumps(run_here(*json.loads(sys.argv[1]))))
