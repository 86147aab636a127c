"""Whether the `max_length` of `compile-budget estimate` trains, and whether 15% more does not.

Each job trains under the one line with peft and autocast. Weights are random, so this is for the
null driver.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
import transformers as hf

import compile_budget
from benchmarks import results
from benchmarks.quantized import qlora
from benchmarks.real_size import LLAMA_3B, LLAMA_8B, RANK

MORE, STEPS = 1.15, 3
COMMAND = [sys.executable, "-c", "from compile_budget.cli import main; main()", "estimate"]


class Case(NamedTuple):
    family: str
    sizes: dict[str, Any]
    limit: str
    has_lora: bool = True
    is_quantized: bool = False
    batch_size: int = 1
    accumulate: int = 1
    host_memory: str = "0"


_QWEN3 = {"hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8}
_NEOX = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
CASES = {
    "Llama 3.1 8B, LoRA": Case("llama", LLAMA_8B, "24GiB"),
    "Llama 3.1 8B, QLoRA": Case("llama", LLAMA_8B, "16GiB", is_quantized=True),
    "Llama 3.2 3B, all weights, accumulating": Case(
        "llama", LLAMA_3B, "40GiB", False, accumulate=2
    ),
    "Mistral 7B, LoRA, with the host": Case(
        "mistral", {"sliding_window": None}, "24GiB", host_memory="32GiB"
    ),
    "Qwen3, LoRA, batches of 4": Case("qwen3", _QWEN3, "16GiB", batch_size=4),
    "Gemma 2 2B, LoRA": Case("gemma2", {}, "16GiB"),
    "Phi-3 mini, LoRA": Case("phi3", {}, "16GiB"),
    "GPT-NeoX, all weights": Case("gpt_neox", _NEOX | {"num_hidden_layers": 24}, "24GiB", False),
    "OLMo 2 7B, LoRA": Case("olmo2", {}, "40GiB"),
}


def config_of(case: Case) -> Any:
    return hf.AutoConfig.for_model(case.family, **case.sizes, use_cache=False)


def flags_of(case: Case) -> list[str]:
    flags = {
        "--device-memory": case.limit,
        "--batch-size": case.batch_size,
        "--accumulate": case.accumulate,
        "--host-memory": case.host_memory,
        "--lora": case.has_lora and RANK,
        "--quantize": case.is_quantized and "nf4",
    }
    return [*(f"{name}={value}" for name, value in flags.items() if value), "--json"]


def _model_of(case: Case) -> Any:
    if case.is_quantized:
        return qlora("nf4", case.sizes, "cuda", torch.bfloat16)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config_of(case), dtype=torch.bfloat16).train()
        lora = peft.LoraConfig(r=RANK, target_modules="all-linear")
        return peft.get_peft_model(model, lora) if case.has_lora else model


def trains(case: Case, length: int, **options: Any) -> bool:
    model, ids = _model_of(case), torch.zeros(case.batch_size, length, dtype=torch.long).cuda()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)
    options |= {"device_memory": case.limit, "host_memory": case.host_memory, "log_dir": None}
    # It looks at values to see that the text is not packed, and the null driver has none.
    unpacked = mock.patch(
        "transformers.masking_utils.find_packed_sequence_indices", return_value=None
    )
    try:
        with compile_budget.enable(**options), unpacked:
            for number in range(1, STEPS * case.accumulate + 1):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                if number % case.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    except torch.OutOfMemoryError as error:
        print(f"{length}: {error}", file=sys.stderr)
        return False
    return True


def estimated(case: Case) -> tuple[int, float]:
    """Return the length, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        config_of(case).save_pretrained(folder)
        start = time.perf_counter()
        output = subprocess.check_output([*COMMAND, f"hf:{folder}", *flags_of(case)])
    return json.loads(output)["max_length"], time.perf_counter() - start


def measure(arguments: argparse.Namespace) -> None:
    rows, spawn = [], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool:
        for name, case in CASES.items():
            length, seconds = estimated(case)
            ends = pool.map(trains, [case] * 2, [length, int(MORE * length)])
            said = dict(zip(("it trains", "15% more trains"), ends, strict=True))
            rows.append(
                {"job": name, "limit": case.limit, "`max_length`": f"{length:,}"}
                | {label: "yes" if has_ended else "no" for label, has_ended in said.items()}
                | {"seconds": f"{seconds:.0f}"}
            )
            print(rows[-1], flush=True)
    results.store("tables", "estimates", rows, "cuda")
