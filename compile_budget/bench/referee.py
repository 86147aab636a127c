"""Find an unbudgeted run to hold gradients against, and judge other runs by it."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass

import torch

from compile_budget.bench.checkpointing import checkpointed
from compile_budget.bench.compiling import compiled, plain_backend
from compile_budget.bench.gradients import GradientCheck, Outcome, worst_difference
from compile_budget.bench.measure import Forward, is_out_of_memory
from compile_budget.bench.workloads import Workload
from compile_budget.errors import UsageError
from compile_budget.log.schema import BASELINES, CHECKPOINT, EAGER, PLAIN, Row

# A fault such as a redrawn dropout mask gives errors near 1, so no noise excuses more than this.
MOST_TOLERANCE = 0.1


@dataclass
class Reference:
    name: str
    outcome: Outcome
    tolerance: float


class Referee:
    def __init__(self, workload: Workload, compiler: str) -> None:
        self._workload, self._compiler = workload, compiler
        self.check = GradientCheck(workload)
        self.reference: Reference | None = None

    def judge_eager(self) -> Row:
        outcome = self.check.run(self._workload.model)
        # Inductor draws other random numbers than eager, so plain compile must be the reference.
        if outcome.drew_random_numbers and self._compiler == "inductor":
            return {"gradient_check": "not comparable"}
        verdict = self.judge(EAGER, self._workload.model, outcome)
        assert self.reference is not None
        # It also rounds differently, which in half precision can hide a fault.
        if self.reference.tolerance > MOST_TOLERANCE and self._compiler == "inductor":
            self.reference = None
            return {"gradient_check": "not comparable"}
        return verdict

    def judge(self, name: str, forward: Forward, outcome: Outcome) -> Row:
        """The first baseline to be judged becomes the reference."""
        if self.reference is None:
            if name not in BASELINES:
                return {"gradient_check": "no reference"}
            self.reference = Reference(name, outcome, self.check.tolerance(forward, outcome))
            return {"gradient_check": "reference"}
        error, tensor = worst_difference(outcome, self.reference.outcome)
        row: Row = {"gradient_error": error}
        if not math.isfinite(self.reference.tolerance):
            message = f"{self.reference.name} itself gives NaN or infinity. Fix the workload."
            return row | {"gradient_check": "inconclusive", "error": message}
        if error <= min(self.reference.tolerance, MOST_TOLERANCE):
            return row | {"gradient_check": "ok"}
        message = f"{tensor} differs from {self.reference.name}'s by {error:.2g} of its norm."
        if error <= self.reference.tolerance:
            message += " Rounding alone can do that to this model. Check with --dtype float32."
            return row | {"gradient_check": "inconclusive", "error": message}
        return row | {"gradient_check": "mismatch", "error": message}

    def find_reference(self, per_block: bool, plain: Forward | None) -> Reference:
        """Eager, plain compile or checkpointing: the first that is comparable and fits in memory.

        `plain` is None if an unbudgeted step is known not to fit.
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
