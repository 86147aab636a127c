"""Work out the resident memory of a workload's training, and the room that it leaves a step."""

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
    """The bytes that training holds on the device, apart from a step's activations."""

    parameters: int  # includes buffers
    inputs: int
    state: int  # of the optimizer
    gradients: int
    temporaries: int  # of the optimizer's step
    optimizer: str  # the name of its class

    @property
    def resident(self) -> int:
        """The bytes that stay on the device between steps."""
        return self.parameters + self.inputs + self.state

    @property
    def optimizer_step_bytes(self) -> int:
        """The bytes on the device at the peak of the optimizer's step."""
        return self.resident + self.gradients + self.temporaries


def resident_memory_of(workload: Workload) -> TrainingResident:
    """Return the workload's resident memory, with its own optimizer or else with AdamW."""
    model, device = workload.model, device_at(workload.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = workload.optimizer or torch.optim.AdamW(trained)
    state, temporaries = optimizer_memory_of(optimizer, device) or _measure_optimizer(
        workload, optimizer
    )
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


def _measure_optimizer(workload: Workload, optimizer: torch.optim.Optimizer) -> OptimizerMemory:
    """Measure the optimizer's memory in two real steps, and then undo them.

    The first step allocates the state, so the peak of the second is the temporaries alone.
    """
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
    """Return `options.device_memory` in bytes, for the device that the workload is on."""
    device = device_at(workload.device)
    return bytes_of(options, device, Resident(device).level())


def room_for_a_step(workload: Workload, limit: int) -> int:
    """Return the `peak_memory` that a limit of `limit` bytes on the device leaves. It may be 0.

    Raise `BudgetError` if the optimizer's step would not fit at any batch size.
    """
    sizes = resident_memory_of(workload)
    if sizes.optimizer_step_bytes - sizes.inputs > limit:
        raise BudgetError(
            f"{sizes.optimizer}'s step needs "
            f"{format_bytes(sizes.optimizer_step_bytes, round_up=True)} at "
            f"any batch size, over device_memory {format_bytes(limit)}: parameters and buffers "
            f"{format_bytes(sizes.parameters)}, state {format_bytes(sizes.state)}, gradients "
            f"{format_bytes(sizes.gradients)}, temporaries {format_bytes(sizes.temporaries)}. "
            "Train fewer parameters, or return another optimizer as the workload's fourth value, "
            "such as one with fused=True."
        )
    room = limit - sizes.resident if sizes.optimizer_step_bytes <= limit else 0
    return room - device_at(workload.device).unusable_bytes(room)
