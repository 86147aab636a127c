"""Estimate a job's resident memory, which it keeps on the device whatever its batch is."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from compile_budget.device import device_at
from compile_budget.integrations.blocks import blocks_of
from compile_budget.step.optimizers import optimizer_memory_of
from compile_budget.tools.estimate.job import META, linear_layers
from compile_budget.tools.estimate.question import OPTIMIZERS, Question
from compile_budget.units import MIB

USUAL_OPTIMIZER = "adamw"
_NF4_BYTES_PER_WEIGHT = 1 / 2 + 4 / 64  # 4 bits, and a float32 scale for each 64 weights
_FLOAT32_BYTES = 4
# cuBLAS keeps up to 32 MiB for each thread, and the forward and the backward run on two threads.
_CUBLAS_WORKSPACE_BYTES = 64 * MIB


class EstimatedResident(NamedTuple):
    """The bytes of a job's memory that do not depend on its batch."""

    weights: int
    gradients: int
    optimizer: int
    other: int  # buffers, workspaces, and one block's dequantized weights
    optimizer_temporaries: int  # the temporaries of the optimizer's step
    dequantized: int  # the bytes of all the 4-bit weights, in the dtype that they are used in


def resident_of(
    model: nn.Module, optimizer: Optimizer | None, question: Question, added_rank: int = 0
) -> EstimatedResident:
    """Return the resident memory of `model` when it is trained as `question` says.

    `optimizer` is the workload's own, if it has one. With `added_rank`, the result is for the same
    model with LoRA of that rank added.
    """
    blocks = blocks_of(model).values()
    by_block = [[x.weight for x in linear_layers(block).values()] for block in blocks]
    linear = {x for weights in by_block for x in weights}
    trained = [(x.numel(), x.element_size()) for x in model.parameters() if x.requires_grad]
    weights = sum(x.nbytes for x in model.parameters())
    if added_rank:
        trained = [(added_rank * sum(x.shape), _FLOAT32_BYTES) for x in linear]
        weights += sum(elements * size for elements, size in trained)
    other, dequantized = sum(x.nbytes for x in model.buffers()) + _CUBLAS_WORKSPACE_BYTES, 0
    if question.quantize:
        dequantized = sum(x.nbytes for x in linear)
        weights += int(sum(x.numel() for x in linear) * _NF4_BYTES_PER_WEIGHT) - dequantized
        other += max(sum(x.nbytes for x in each) for each in by_block)
    gradients = sum(elements * size for elements, size in trained)
    copies, bytes_per_element, temporaries = OPTIMIZERS[question.optimizer or USUAL_OPTIMIZER]
    state = int(copies * gradients + bytes_per_element * sum(x for x, _ in trained))
    temporaries *= _FLOAT32_BYTES * max(elements for elements, _ in trained)
    if optimizer and not (question.optimizer or question.lora or added_rank):
        state, temporaries = optimizer_memory_of(optimizer, device_at(META)) or (
            state,
            temporaries,
        )
    return EstimatedResident(weights, gradients, state, other, temporaries, dequantized)
