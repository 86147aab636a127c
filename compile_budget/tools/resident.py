"""What a workload's training holds on the device beside its forward and backward."""

from __future__ import annotations

from typing import NamedTuple

import torch

from compile_budget.compat.private import tree_leaves
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.errors import BudgetError
from compile_budget.step.limits import bytes_of
from compile_budget.step.optimizers import OptimizerMemory, optimizer_memory_of
from compile_budget.step.resident import Resident
from compile_budget.tools.bench.workloads import Workload, restored
from compile_budget.units import format_bytes


class TrainingResident(NamedTuple):
    parameters: int  # and buffers
    inputs: int
    state: int
    gradients: int
    temporaries: int  # of the optimizer's step
    optimizer: str

    @property
    def resident(self) -> int:
        return self.parameters + self.inputs + self.state

    @property
    def in_the_update(self) -> int:
        return self.resident + self.gradients + self.temporaries


def beside(workload: Workload) -> TrainingResident:
    model, device = workload.model, device_at(workload.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = workload.optimizer or torch.optim.AdamW(trained)
    state, temporaries = optimizer_memory_of(optimizer, device) or _tried(workload, optimizer)
    return TrainingResident(
        parameters=sum(device.rounded(x.nbytes) for x in (*model.parameters(), *model.buffers())),
        inputs=sum(device.rounded(x.nbytes) for x in workload.tensors),
        state=max(state, _state_bytes(workload, optimizer)),
        gradients=sum(device.rounded(x.nbytes) for x in trained),
        temporaries=temporaries,
        optimizer=type(optimizer).__name__,
    )


def _state_bytes(workload: Workload, optimizer: torch.optim.Optimizer) -> int:
    tensors = (x for x in tree_leaves([*optimizer.state.values()]) if isinstance(x, torch.Tensor))
    return sum(x.nbytes for x in tensors if x.device == workload.device)


def _tried(workload: Workload, optimizer: torch.optim.Optimizer) -> OptimizerMemory:
    """Two real steps, which leave no trace."""
    parameters, before = [*workload.model.parameters()], [*optimizer.state.items()]
    gradients = [parameter.grad for parameter in parameters]
    optimizer.state.clear()
    try:
        with restored(parameters):
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
            optimizer.step()
            temporaries = device_at(workload.device).peak_bytes(optimizer.step)
        return OptimizerMemory(_state_bytes(workload, optimizer), temporaries)
    finally:
        optimizer.state.clear()
        optimizer.state.update(before)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def device_limit(workload: Workload, options: Options) -> int:
    device = device_at(workload.device)
    return bytes_of(options, device, Resident(device).level())


def room_for_a_step(workload: Workload, limit: int) -> int:
    """The `peak_memory` that a limit on the device leaves. It may be 0."""
    found = beside(workload)
    if found.in_the_update - found.inputs > limit:
        raise BudgetError(
            f"{found.optimizer}'s step needs {format_bytes(found.in_the_update, round_up=True)} at "
            f"any batch size, over device_memory {format_bytes(limit)}: parameters and buffers "
            f"{format_bytes(found.parameters)}, state {format_bytes(found.state)}, gradients "
            f"{format_bytes(found.gradients)}, temporaries {format_bytes(found.temporaries)}. "
            "Train fewer parameters, or return another optimizer as the workload's fourth value, "
            "such as one with fused=True."
        )
    room = limit - found.resident if found.in_the_update <= limit else 0
    return room - device_at(workload.device).unusable_bytes(room)
