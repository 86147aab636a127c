"""Compare one step's loss, gradients and buffers with a reference's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from compile_budget.bench.measure import Forward
from compile_budget.bench.workloads import Workload, restored
from compile_budget.device import device_at

# A tensor this far below the largest of its kind is judged against that floor, not itself.
_FLOOR = 1e-3
_NOISE_FACTOR = 10


@dataclass(frozen=True)
class Outcome:
    """Held on the CPU, to leave the device's memory to the step."""

    gradients: dict[str, torch.Tensor]
    others: dict[str, torch.Tensor]  # the loss and the buffers
    drew_random_numbers: bool


class GradientCheck:
    """Every run starts from the same seed and the same buffers."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._buffers = {
            name: buffer.detach().to("cpu", copy=True)
            for name, buffer in workload.model.named_buffers()
        }

    def run(self, forward: Forward) -> Outcome:
        workload, model = self._workload, self._workload.model
        workload.clear_gradients()
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                if name in self._buffers and buffer.shape == self._buffers[name].shape:
                    buffer.copy_(self._buffers[name])
        torch.manual_seed(0)
        before = device_at(workload.device).random_state()
        loss = workload.step(forward)
        inputs = ((f"input {index}", tensor) for index, tensor in enumerate(workload.tensors))
        gradients = {
            name: tensor.grad.to_dense().to("cpu", copy=True)
            for name, tensor in (*model.named_parameters(), *inputs)
            if tensor.grad is not None
        }
        others = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in (("the loss", loss), *model.named_buffers())
        }
        workload.clear_gradients()
        return Outcome(
            gradients, others, not torch.equal(before, device_at(workload.device).random_state())
        )

    def tolerance(self, forward: Forward, outcome: Outcome) -> float:
        """What rounding alone can do to this model, seen by nudging each weight by one ulp.

        A deep net with ReLUs turns last-digit changes into per-cent ones, so no fixed
        tolerance both passes it and catches a real fault in a smooth model.
        """
        parameters = [p for p in self._workload.model.parameters() if p.is_floating_point()]
        generator = torch.Generator().manual_seed(0)
        with restored(parameters):
            with torch.no_grad():
                for parameter in parameters:
                    signs = torch.randint(2, parameter.shape, generator=generator) * 2 - 1
                    parameter.add_(
                        parameter * signs.to(parameter) * torch.finfo(parameter.dtype).eps
                    )
            noise, _ = worst_difference(self.run(forward), outcome)
        return max(_NOISE_FACTOR * noise, 1e-3)


def worst_difference(outcome: Outcome, reference: Outcome) -> tuple[float, str]:
    """The largest relative error in norm, and the name of the tensor that has it."""
    norms = {name: _norm(tensor) for name, tensor in reference.gradients.items()}
    floor = _FLOOR * max(norms.values(), default=0.0)
    errors = [(0.0, "")]
    for name in sorted(reference.gradients.keys() | outcome.gradients.keys()):
        # A missing gradient counts as zero.
        difference = outcome.gradients.get(name, 0) - reference.gradients.get(name, torch.zeros(()))
        errors.append((_ratio(_norm(difference), max(norms.get(name, 0.0), floor)), name))
    for name, wanted in reference.others.items():
        given = outcome.others[name]
        difference = torch.where(given == wanted, 0.0, given * 1.0 - wanted * 1.0)
        errors.append(
            (_ratio(_norm(difference), max(_norm(wanted.nan_to_num(0, 0, 0)), _FLOOR)), name)
        )
    return max(errors)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().double()))


def _ratio(error: float, scale: float) -> float:
    if error == 0:
        return 0.0
    return error / scale if scale > 0 and math.isfinite(error) else math.inf
