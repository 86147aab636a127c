"""What a job keeps on the device whatever its batch is."""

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
_NF4_BYTES = 1 / 2 + 4 / 64  # Each 64 weights have a float32 scale.
_FLOAT32 = 4
_BLAS_WORKSPACES = 64 * MIB  # of the forward's thread and the backward's


class EstimatedResident(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    other: int  # buffers, workspaces, and one block's dequantized weights
    in_an_update: int  # the optimizer's temporaries
    dequantized: int  # the bytes of all the 4-bit weights, in the dtype that they are used in


def resident_of(
    model: nn.Module, optimizer: Optimizer | None, question: Question, added_rank: int = 0
) -> EstimatedResident:
    """With `added_rank`, it is that of the same model if LoRA were added."""
    blocks = blocks_of(model).values()
    by_block = [[x.weight for x in linear_layers(block).values()] for block in blocks]
    linear = {x for weights in by_block for x in weights}
    trained = [(x.numel(), x.element_size()) for x in model.parameters() if x.requires_grad]
    weights = sum(x.nbytes for x in model.parameters())
    if added_rank:
        trained = [(added_rank * sum(x.shape), _FLOAT32) for x in linear]
        weights += sum(elements * size for elements, size in trained)
    other, dequantized = sum(x.nbytes for x in model.buffers()) + _BLAS_WORKSPACES, 0
    if question.quantize:
        dequantized = sum(x.nbytes for x in linear)
        weights += int(sum(x.numel() for x in linear) * _NF4_BYTES) - dequantized
        other += max(sum(x.nbytes for x in each) for each in by_block)
    gradients = sum(elements * size for elements, size in trained)
    copies, for_an_element, temporaries = OPTIMIZERS[question.optimizer or USUAL_OPTIMIZER]
    state = int(copies * gradients + for_an_element * sum(x for x, _ in trained))
    temporaries *= _FLOAT32 * max(elements for elements, _ in trained)
    if optimizer and not (question.optimizer or question.lora or added_rank):
        state, temporaries = optimizer_memory_of(optimizer, device_at(META)) or (
            state,
            temporaries,
        )
    return EstimatedResident(weights, gradients, state, other, temporaries, dequantized)
