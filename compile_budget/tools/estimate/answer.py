"""Put the figures of an estimate together, in the form that `--json` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics.records import step_row
from compile_budget.log import new_id
from compile_budget.log.appending import append
from compile_budget.state import state
from compile_budget.tools.estimate.fit import (
    CHECKPOINTING,
    OURS,
    PLAIN,
    SHORTEST,
    FitResult,
    Fitter,
)
from compile_budget.tools.estimate.job import META, Job, job_of
from compile_budget.tools.estimate.question import NF4, Question
from compile_budget.tools.estimate.resident import USUAL_OPTIMIZER, resident_of
from compile_budget.units import GIB

FORMAT = 1  # the version of the JSON
KEYS = {OURS: "one_line", CHECKPOINTING: "checkpointing", PLAIN: "plain"}
_SUGGESTED_LORA_RANK = 16  # a common choice, for when LoRA is suggested as a remedy
# Speeds are shown at this many powers of four below the longest length. Each costs a simulation.
_LENGTHS_SHOWN = 3
# The sizes of host memory to suggest, from a laptop's 16 GiB to a large server's 1 TiB.
_SUGGESTED_HOST_BYTES = tuple(GIB << power for power in (4, 6, 8, 10))


def answer_to(
    question: Question, log_dir: Path | None = None, name: str | None = None
) -> dict[str, Any]:
    """Estimate the job that `question` describes, and return the dict that `--json` prints.

    With a `log_dir`, the job is also logged for the dashboard, under `name` if that is given.
    """
    state.rates[device_at(META).label] = question.card.rates
    job = job_of(question)
    with many_variants(), torch.enable_grad():
        fitter = Fitter(job, question)
        longest = {setup: fitter.longest(setup) for setup in KEYS}
        lengths = _lengths_to_show(job, longest[OURS])
        setups = {
            key: {
                "max_length": longest[setup],
                "max_batch_size": fitter.largest_batch(setup),
                **_figures(job, job.length, fitter.at(setup, job.batch_size, job.length)),
                "lengths": [_figures(job, x, fitter.at(setup, job.batch_size, x)) for x in lengths],
            }
            for setup, key in KEYS.items()
        }
        ours = setups[KEYS[OURS]]
        remedies = [] if ours["fits"] else [*_remedies(job, question, fitter)]
        if log_dir and (outline := fitter.outline(longest[OURS])):
            options = Options(host_memory=question.host_memory)
            row = step_row(name or _name_of(question), options, META, new_id()) | outline
            row |= {
                "is_estimate": True,
                "card": question.card.name,
                "device_memory": question.limit,
            }
            append(log_dir, {"outlines": [row]})
    parameters = [*job.workload.model.parameters()]
    has_own_optimizer = job.workload.optimizer and not question.lora
    return {
        "format": FORMAT,
        "workload": question.workload,
        "parameters": sum(x.numel() for x in parameters),
        "trained_parameters": sum(x.numel() for x in parameters if x.requires_grad),
        "dtype": job.dtype,
        "lora": question.lora,
        "quantize": question.quantize,
        "optimizer": question.optimizer
        or (type(job.workload.optimizer).__name__ if has_own_optimizer else USUAL_OPTIMIZER),
        "accumulate": question.accumulate,
        "device_memory": question.limit,
        "host_memory": question.host_memory,
        "card": question.card.name,
        "card_source": question.card.source,
        "batch_size": job.batch_size,
        "length": job.length,
        "context_length": job.context,
        "is_text": job.is_text,
        **{name: ours[name] for name in ("fits", "max_length", "max_batch_size")},
        "setups": setups,
        "remedies": remedies,
        "line": _enable_call(question),
    }


def _name_of(question: Question) -> str:
    facts = f"LoRA {question.lora}" * bool(question.lora), question.quantize, question.optimizer
    return ", ".join(filter(None, (question.workload, *facts)))


def _lengths_to_show(job: Job, longest: int | None) -> list[int]:
    if job.length is None or not longest:
        return []
    highest = int(math.log(longest, 4))
    powers = (4**power for power in range(highest - _LENGTHS_SHOWN + 1, highest + 1))
    return sorted({job.length, longest, *(x for x in powers if x >= SHORTEST)})


def _figures(job: Job, length: int | None, outcome: FitResult) -> dict[str, Any]:
    """Return the JSON object for one set-up at one length."""
    samples = job.batch_size or len(job.workload.tensors[0])
    if job.is_text:
        samples *= length or max(x.shape[1] for x in job.workload.tensors if x.ndim == 2)
    speed = "tokens" if job.is_text else "samples"
    return {
        "length": length,
        "fits": outcome.fits,
        "peak_bytes": outcome.peak,
        "memory": outcome.parts,
        "recomputed_share": outcome.recomputed_share if outcome.fits else None,
        f"estimated_{speed}_per_second": samples / outcome.seconds if outcome.fits else None,
        "rows": outcome.rows,
    }


def _remedies(job: Job, question: Question, fitter: Fitter) -> Iterator[str]:
    """Yield the flags with which the batch that was asked for would fit, the mildest first."""

    def fits(rank: int = 0, host_memory: int | None = None, **changes: Any) -> bool:
        model, optimizer = job.workload.model, job.workload.optimizer
        resident = resident_of(model, optimizer, replace(question, **changes), rank)
        given = resident if rank or changes else None
        return fitter.at(OURS, job.batch_size, job.length, given, host_memory).fits

    def least_host(rank: int = 0, **changes: Any) -> str | None:
        sizes = (
            x
            for x in _SUGGESTED_HOST_BYTES
            if x > question.host_memory and fits(rank, x, **changes)
        )
        return next((f"--host-memory {size // GIB}GiB" for size in sizes), None)

    rank, lora = (
        (0, "") if question.lora else (_SUGGESTED_LORA_RANK, f"--lora {_SUGGESTED_LORA_RANK}")
    )
    four_bits = f"{lora} --quantize {NF4}".strip()
    optimizers = ("adamw-8bit", "paged-adamw-8bit", "sgd")
    found = [
        least_host(),
        next((f"--optimizer {x}" for x in optimizers if fits(optimizer=x)), None),
        lora if rank and fits(rank) else None,
        four_bits if not question.quantize and fits(rank, quantize=NF4) else None,
    ]
    if not any(found) and (host := least_host(rank, quantize=NF4)):
        found.append(f"{four_bits} {host}")
    yield from filter(None, found)


def _enable_call(question: Question) -> str:
    host = f', host_memory="{question.host_text}"' if question.host_memory else ""
    return f'compile_budget.enable(device_memory="{question.device_memory}"{host})'
