"""The public functions. Each imports what it needs when called, so importing us is instant."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from compile_budget.config.options import KNAPSACKS, TORCH_PREFIX, canonical_solver, resolve
from compile_budget.errors import UsageError

if TYPE_CHECKING:
    from compile_budget.step.plan_step import StepPlan
    from compile_budget.tools.tuning import Tuning


def enable(**options: Any) -> AbstractContextManager[None]:
    """Put the budget behind the "inductor" backend, in every thread, from now on.

    It takes the options of the "budgeted" backend. With `device_memory`, a model that the script
    does not compile is compiled too. `disable()` undoes it, and so does leaving
    the block if it is used in a `with` statement.
    """
    from compile_budget.backend import Enabled

    return Enabled(options)


def disable() -> None:
    """Undo `enable`."""
    from compile_budget import backend

    backend.disable()


def plan_step(step: Callable[[], Any], peak_memory: int | str | None = None) -> StepPlan:
    """Run `step` once, and spread one limit over all the compiled graphs that it calls.

    `step` runs forward and backward, and counts as a real step. Later steps follow the plan.
    Without `peak_memory`, the limit is the one that the graphs were compiled with.
    """
    from compile_budget.step import plan_step as whole_step

    return whole_step.plan_step(step, peak_memory)


def tune(
    workload: Any,
    peak_memory: int | str | None = None,
    *,
    max_batch: bool = False,
    max_length: bool = False,
    solvers: Sequence[str] = (),
    per_block: bool = False,
    batch_size: int | None = None,
    length: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    rounds: int = 11,
    **options: Any,
) -> Tuning:
    """Find the fastest setting that fits, print why, and write it to `compile_budget.toml`.

    `workload` is a name as on the command line, `(model, inputs)`, `(model, inputs, loss_fn)`,
    or a function that returns one of these. `options` are the backend's. The limit is
    `peak_memory` or the option `device_memory`.
    """
    given = options | {"peak_memory": peak_memory}
    if peak_memory is None and options.get("device_memory") is None:
        raise UsageError(
            "tune needs a limit: device_memory (--device-memory auto), or peak_memory for the "
            "step alone (--peak-memory 6GiB)."
        )
    resolve(given)
    if max_batch and max_length:
        raise UsageError("max_batch and max_length exclude each other. Fix one of the two sizes.")
    if type(rounds) is not int or rounds < 1:
        raise UsageError(f"rounds must be a whole number of at least 1, got {rounds!r}.")
    names = [
        canonical_solver(name) for name in ([solvers] if isinstance(solvers, str) else solvers)
    ]

    from compile_budget.tools import tuning
    from compile_budget.tools.bench.workloads import Sizing

    sizing = Sizing(batch_size, length, device, dtype)
    wanted = tuning.SearchOptions(names, max_batch, per_block, rounds, max_length)
    return tuning.tune(workload, given, sizing, wanted)


def solve_knapsack(
    weights: Iterable[int], values: Iterable[float], capacity: int, solver: str = "dp"
) -> list[int]:
    """The sorted indices of the items to take. Weights and capacity are whole numbers."""
    solver = canonical_solver(solver, KNAPSACKS)
    if solver.startswith(TORCH_PREFIX):
        from compile_budget.partition.knapsack_cut import solve_with_torch

        return solve_with_torch(weights, values, capacity, solver).chosen
    from compile_budget.knapsack import solve

    return solve(weights, values, capacity, solver).chosen
