"""The ways to run a job. Each has a twin of the model, so that all share one set of weights."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import compile_budget
from benchmarks.race.jobs import Job
from compile_budget.codegen.compilers import stock_backend
from compile_budget.integrations.blocks import blocks_of
from compile_budget.tools.bench.compiling import copy_sharing_tensors

EAGER, CHECKPOINTING, LIGER, PLAIN = (
    "eager",
    "checkpointing",
    "Liger, checkpointing",
    "plain compile",
)
AT_THE_RIVALS_PEAK = "the one line, at the rival's peak"
# Of the set-ups that have run, of the weights under "", and what the rival reserved.
Peaks, RESERVED = Mapping[str, int], "reserved"


class Setup(NamedTuple):
    loss: Callable[[], torch.Tensor]
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # each of its turns
    is_ours: bool = False
    limit: int | None = None


def rival_of(job: Job) -> str:
    """Return the set-up that people who are short of memory use today."""
    return CHECKPOINTING if job.ids is None else LIGER


def _eager(job: Job, _: Peaks, has_checkpoints: bool = False, has_liger: bool = False) -> Setup:
    model, around = copy_sharing_tensors(job.model), nullcontext
    if has_checkpoints:
        model.set_grad_checkpointing() if job.ids is None else model.gradient_checkpointing_enable()
    if has_liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        # It changes the module of every Llama, which the other set-ups must not see.
        before = dict(vars(modeling_llama))
        with mock.patch.dict(vars(modeling_llama)):
            apply_liger_kernel_to_llama(model=model)
            changed = {x: y for x, y in vars(modeling_llama).items() if y is not before.get(x)}
        around = functools.partial(mock.patch.multiple, modeling_llama, **changed)
    return Setup(lambda: job.loss(model), around)


def _blocks(job: Job, _: Peaks, has_checkpoints: bool = False) -> Setup:
    """A language model also gets Liger's fused loss."""
    model, ids = copy_sharing_tensors(job.model), job.ids
    for block in blocks_of(model).values():
        run = torch.compile(block.forward, backend=stock_backend(1.0, "inductor"), dynamic=False)
        has_a_checkpoint = functools.partial(checkpoint, run, use_reentrant=False)
        block.forward = has_a_checkpoint if has_checkpoints else run
    if ids is None:
        return Setup(lambda: job.loss(model))
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def loss() -> torch.Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state.flatten(0, 1)
        labels = functional.pad(ids, (0, 1), value=-100)[:, 1:].flatten()
        return LigerFusedLinearCrossEntropyLoss()(model.lm_head.weight, hidden, labels)

    return Setup(loss)


def _whole(job: Job, _: Peaks, budget: float = 1.0) -> Setup:
    model, loss = copy_sharing_tensors(job.model), job.loss
    compiled = torch.compile(loss, backend=stock_backend(budget, "inductor"), dynamic=False)
    return Setup(lambda: compiled(model))


def _ours(job: Job, limit: int | None, **more: Any) -> Setup:
    model, options = (
        copy_sharing_tensors(job.model),
        {"device_memory": limit or "auto", "log_dir": None},
    )
    around = functools.partial(compile_budget.enable, **options, **more)
    return Setup(lambda: job.loss(model), around, is_ours=True, limit=limit)


def _at_the_peak_of(name: str, job: Job, peaks: Peaks, **more: Any) -> Setup | None:
    return _ours(job, peaks[name], **more) if name in peaks else None


def _at_half(job: Job, peaks: Peaks) -> Setup | None:
    return _ours(job, (peaks[""] + peaks[PLAIN]) // 2) if PLAIN in peaks else None


def setups_of(job: Job) -> dict[str, Callable[[Job, Peaks], Setup | None]]:
    """The most telling come first, as a short run may have no time for the last."""
    rival, partial = rival_of(job), functools.partial
    with_liger = {LIGER: partial(_eager, has_checkpoints=True, has_liger=True)}
    return {
        CHECKPOINTING: partial(_eager, has_checkpoints=True),
        **(with_liger if rival == LIGER else {}),
        EAGER: _eager,
        AT_THE_RIVALS_PEAK: partial(_at_the_peak_of, rival),
        "the one line, at what the rival reserves": partial(_at_the_peak_of, RESERVED),
        "compiled blocks, checkpointing": partial(_blocks, has_checkpoints=True),
        "compiled blocks": _blocks,
        'the one line, "auto"': lambda job, _: _ours(job, None),
        f"{AT_THE_RIVALS_PEAK}, with the host": partial(_at_the_peak_of, rival, host_memory="auto"),
        PLAIN: _whole,
        "the one line, at half of plain compile's": _at_half,
        "PyTorch's budget, 0.5": partial(_whole, budget=0.5),
    }
