"""Compare one step's loss, gradients and buffers with those of a run without a budget."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass

import torch

from compile_budget.device import device_at
from compile_budget.errors import UsageError
from compile_budget.log import Row
from compile_budget.log.schema import BASELINES, CHECKPOINT, EAGER, PLAIN
from compile_budget.tools.bench.compiling import checkpointed, compiled, plain_backend
from compile_budget.tools.bench.measure import Forward, is_out_of_memory
from compile_budget.tools.bench.workloads import Workload, restored

# An error is relative to the tensor's norm, but never to less than this share of the largest
# gradient's norm, or for the loss and buffers to less than this value. A tensor near zero is mostly
# rounding and would fail without a floor. A higher floor would hide faults in small gradients.
_NORM_FLOOR = 1e-3
# The tolerance is this many times the measured effect of rounding, since that is only one sample.
_TOLERANCE_OVER_NOISE = 10
# A fault such as a redrawn dropout mask gives errors near 1, so no noise excuses more than this.
MAX_TOLERANCE = 0.1


@dataclass(frozen=True)
class StepResult:
    """The tensors that one step computed, held on the CPU to leave the device's memory free."""

    gradients: dict[str, torch.Tensor]
    others: dict[str, torch.Tensor]  # the loss and the buffers
    drew_random_numbers: bool


class SeededStepRunner:
    """A runner of repeatable steps: each starts from the same seed and the same buffers."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._buffers = {
            name: buffer.detach().to("cpu", copy=True)
            for name, buffer in workload.model.named_buffers()
        }

    def run(self, forward: Forward) -> StepResult:
        """Run one forward and backward, and return its results. Gradients are cleared after."""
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
        return StepResult(
            gradients, others, not torch.equal(before, device_at(workload.device).random_state())
        )

    def tolerance(self, forward: Forward, result: StepResult) -> float:
        """Return the relative error that rounding alone can cause in `result`.

        It is found by nudging each weight by one ulp. A deep net with ReLUs turns last-digit
        changes into per-cent ones, so no fixed tolerance both passes it and catches a real fault in
        a smooth model.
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
            noise, _ = worst_difference(self.run(forward), result)
        # The minimum allows for rounding that nudged weights do not show, such as reordered sums.
        return max(_TOLERANCE_OVER_NOISE * noise, 1e-3)


def worst_difference(result: StepResult, reference: StepResult) -> tuple[float, str]:
    """Return the largest relative error in norm, and the name of the tensor that has it."""
    norms = {name: _norm(tensor) for name, tensor in reference.gradients.items()}
    floor = _NORM_FLOOR * max(norms.values(), default=0.0)
    errors = [(0.0, "")]
    for name in sorted(reference.gradients.keys() | result.gradients.keys()):
        # A missing gradient counts as zero.
        difference = result.gradients.get(name, 0) - reference.gradients.get(name, torch.zeros(()))
        errors.append((_ratio(_norm(difference), max(norms.get(name, 0.0), floor)), name))
    for name, wanted in reference.others.items():
        given = result.others[name]
        difference = torch.where(given == wanted, 0.0, given * 1.0 - wanted * 1.0)
        errors.append(
            (_ratio(_norm(difference), max(_norm(wanted.nan_to_num(0, 0, 0)), _NORM_FLOOR)), name)
        )
    return max(errors)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().double()))


def _ratio(error: float, scale: float) -> float:
    if error == 0:
        return 0.0
    return error / scale if scale > 0 and math.isfinite(error) else math.inf


@dataclass
class Reference:
    """The baseline run that others are compared with, and the error that rounding explains."""

    name: str
    result: StepResult
    tolerance: float


class GradientChecker:
    """A checker that compares each set-up's results with those of one reference run.

    Its verdicts are columns of `measurements`: `gradient_check`, `gradient_error` and `error`.
    """

    def __init__(self, workload: Workload, compiler: str) -> None:
        self._workload, self._compiler = workload, compiler
        self.check = SeededStepRunner(workload)
        self.reference: Reference | None = None

    def judge_eager(self) -> Row:
        """Run the model eagerly and judge it, unless it is not comparable with compiled code."""
        result = self.check.run(self._workload.model)
        # Inductor draws other random numbers than eager, so plain compile must be the reference.
        if result.drew_random_numbers and self._compiler == "inductor":
            return {"gradient_check": "not comparable"}
        verdict = self.judge(EAGER, self._workload.model, result)
        assert self.reference is not None
        # It also rounds differently, which in half precision can hide a fault.
        if self.reference.tolerance > MAX_TOLERANCE and self._compiler == "inductor":
            self.reference = None
            return {"gradient_check": "not comparable"}
        return verdict

    def judge(self, name: str, forward: Forward, result: StepResult) -> Row:
        """Return the verdict on `result`, which `forward` computed for the set-up `name`.

        The first baseline to be judged becomes the reference.
        """
        if self.reference is None:
            if name not in BASELINES:
                return {"gradient_check": "no reference"}
            self.reference = Reference(name, result, self.check.tolerance(forward, result))
            return {"gradient_check": "reference"}
        error, tensor = worst_difference(result, self.reference.result)
        row: Row = {"gradient_error": error}
        if not math.isfinite(self.reference.tolerance):
            message = f"{self.reference.name} itself gives NaN or infinity. Fix the workload."
            return row | {"gradient_check": "inconclusive", "error": message}
        if error <= min(self.reference.tolerance, MAX_TOLERANCE):
            return row | {"gradient_check": "ok"}
        message = f"{tensor} differs from {self.reference.name}'s by {error:.2g} of its norm."
        if error <= self.reference.tolerance:
            message += " Rounding alone can do that to this model. Check with --dtype float32."
            return row | {"gradient_check": "inconclusive", "error": message}
        return row | {"gradient_check": "mismatch", "error": message}

    def find_reference(self, per_block: bool, plain: Forward | None) -> Reference:
        """Run baselines until one is comparable and fits in memory, and return that reference.

        The order is eager, plain compile, checkpointing. Pass None for `plain` if a step without a
        budget is known not to fit.
        """
        for name in (CHECKPOINT,) if plain is None else (EAGER, PLAIN, CHECKPOINT):
            try:
                if name == EAGER:
                    self.judge_eager()
                else:
                    forward = plain if name == PLAIN else self._checkpointed(per_block)
                    if forward is not None:
                        self.judge(name, forward, self.check.run(forward))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.reference is not None:
                return self.reference
            self._workload.clear_gradients()
            gc.collect()
        raise UsageError(
            "No unbudgeted run fits in memory, not even with each block checkpointed, so there is "
            "nothing to hold the gradients against. Use a smaller --batch-size or --length."
        )

    def _checkpointed(self, per_block: bool) -> Forward | None:
        twin: torch.nn.Module | None = checkpointed(self._workload.model)
        return None if twin is None else compiled(twin, plain_backend(self._compiler), per_block)
