"""Check the flags of `compile-budget estimate`, before anything heavy is imported."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from compile_budget.config.options import checked
from compile_budget.errors import UsageError
from compile_budget.tools.estimate.gpus import DEFAULT_GPU, GpuSpec, gpu_named

NF4 = "nf4"
DTYPES = ("bfloat16", "float16", "float32")
# The largest LoRA rank, batch size and length that the flags take. They lie far beyond real jobs,
# and the last two also end the search for what fits.
LARGEST_RANK, LARGEST_BATCH, LONGEST = 1 << 12, 1 << 20, 1 << 24


class OptimizerState(NamedTuple):
    """The device memory that an optimizer needs, relative to the weights that it trains."""

    copies: float  # of each trained weight, in its dtype
    bytes_per_element: float = 0.0  # for state whose size does not depend on that dtype
    # How many float32 copies of the largest weight its step allocates. Fused kernels need none.
    temporaries: int = 0


# An 8-bit state has a float32 scale for each 256 elements. Paged state waits on the host.
OPTIMIZERS = {
    "adamw": OptimizerState(2),
    "adam": OptimizerState(2),
    "sgd-momentum": OptimizerState(1),
    "adamw-8bit": OptimizerState(0, 2 * (1 + 4 / 256)),
    "paged-adamw-8bit": OptimizerState(0, 2 * 4 / 256),
    "adafactor": OptimizerState(0, temporaries=3),
    "sgd": OptimizerState(0),
}


@dataclass(frozen=True)
class Question:
    """The training job to estimate and the GPU to run it on, as the checked flags give them."""

    workload: str
    limit: int  # `device_memory` in bytes
    device_memory: str  # as the user wrote it, for the `enable` call that is printed
    card: GpuSpec  # the GPU whose rates are assumed
    host_memory: int = 0
    host_text: str | None = None  # `host_memory` as the user wrote it
    batch_size: int | None = None
    length: int | None = None
    dtype: str | None = None
    lora: int | None = None
    quantize: str | None = None
    optimizer: str | None = None
    accumulate: int = 1


def question_of(
    workload: str,
    device_memory: str | None,
    card: str | None,
    host_memory: str | None,
    batch_size: int | None,
    length: int | None,
    dtype: str | None,
    lora: int | None,
    quantize: str | None,
    optimizer: str | None,
    accumulate: int,
) -> Question:
    """Return the `Question` for the command's flags, or raise `UsageError` if one is wrong."""
    gpu = gpu_named(card) if card else DEFAULT_GPU
    limit = _limit(device_memory, gpu if card else None)
    if dtype is not None and dtype not in DTYPES:
        raise UsageError(f"Unknown --dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    if dtype == "bfloat16" and not gpu.has_bfloat16:
        raise UsageError(f"A {gpu.name} has no bfloat16. Give --dtype float16.")
    if quantize is not None and quantize.lower() != NF4:
        raise UsageError(f"Unknown --quantize {quantize!r}. The one choice is {NF4}.")
    if quantize and not lora:
        raise UsageError("4-bit weights cannot be trained themselves. Add --lora, as in --lora 16.")
    return Question(
        workload,
        limit,
        (device_memory or "auto").strip(),
        gpu,
        checked("host_memory", host_memory or 0),
        host_memory and host_memory.strip(),
        batch_size,
        length,
        dtype,
        lora,
        quantize and NF4,
        optimizer and _optimizer_named(optimizer),
        accumulate,
    )


def _limit(device_memory: str | None, gpu: GpuSpec | None) -> int:
    """Return the limit in bytes. A percentage or "auto" needs a GPU, which also caps a size."""
    asked = checked("device_memory", device_memory) or "auto"
    if isinstance(asked, int):
        if gpu and asked > gpu.mib << 20:
            raise UsageError(
                f"A {gpu.name} has {gpu.mib:,} MiB, which is less than --device-memory. "
                "Leave that out, or name a larger --card."
            )
        return min(asked, gpu.limit) if gpu else asked
    if gpu is None:
        raise UsageError(
            "Say how large the GPU is, as in --device-memory 24GiB, or name it, as in --card H100."
        )
    share = 1 if asked == "auto" else float(asked.rstrip("%")) / 100
    return min(int(share * (gpu.mib << 20)), gpu.limit)


def _optimizer_named(name: str) -> str:
    """Return the key in `OPTIMIZERS` for `name`, which may be Trainer's, as adamw_torch_fused."""

    def normalized(text: str) -> str:
        return re.sub(r"torch|fused|bnb|[\W_]", "", text.lower())

    found = next((known for known in OPTIMIZERS if normalized(known) == normalized(name)), None)
    if found is None:
        raise UsageError(f"Unknown --optimizer {name!r}. Choose from: {', '.join(OPTIMIZERS)}.")
    return found
