"""The package's public functions.

Each imports torch and the planner only when it is called, so `import compile_budget` is quick.
"""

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
    """Apply a memory limit to training from now on, in every thread.

    `options` are those of the "budgeted" backend, which docs/options.md lists. At most one of them
    is the limit: `device_memory` ("auto", a percentage or a size) bounds all that the process holds
    on the device, `peak_memory` bounds what a forward and backward allocate, and
    `activation_memory_budget` runs from 0 (least memory) to 1 (`torch.compile` with its defaults).
    An option that is not given comes from its `COMPILE_BUDGET_<OPTION>` variable, then from
    `compile_budget.toml`. An invalid one raises `ValueError`.

    Every `torch.compile` that uses the default "inductor" backend then compiles with these options.
    With `device_memory`, models that the script does not compile are covered too.

    The call takes effect at once and lasts until `disable()`. It returns a context manager, which
    may be ignored. Leaving its `with` block restores the options from before the call. Code that
    was compiled earlier is dropped at both points.
    """
    from compile_budget.backend import Enabled

    return Enabled(options)


def disable() -> None:
    """Undo `enable`, so that the "inductor" backend and uncompiled models behave as usual again.

    Compiled code is dropped. Lazy outputs that are still referenced are computed now, as far as
    there is room. It logs a warning if `enable` had no effect, and does nothing if `enable` is not
    in force.
    """
    from compile_budget import backend

    backend.disable()


def plan_step(step: Callable[[], Any], peak_memory: int | str | None = None) -> StepPlan:
    """Run one training step, and divide one memory limit among all compiled graphs that it calls.

    `step` takes no arguments and runs the forward and the backward. It runs once and counts as a
    real step. Later steps follow the plan. `peak_memory` is the limit, in bytes or as text such as
    "6GiB". Without it, the limit is the one that the graphs were compiled with.

    It returns a `StepPlan`: `result` is what `step` returned, `fits` says whether the plan meets
    the limit, `predicted_peak_bytes` is the plan's peak, and `calls` counts the calls of each graph
    that trains. If no plan fits, it warns, or raises `RuntimeError` under `on_miss="error"`.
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

    `workload` is a name as on the command line, `(model, inputs)`, `(model, inputs, loss_fn)`, or a
    function that returns such a tuple. `options` are the backend's. A limit is required: either
    `peak_memory`, in bytes or as text such as "6GiB", or the option `device_memory`.

    `max_batch` or `max_length`, but not both, first finds the largest batch size or length that
    fits, and tunes for that. `solvers` names the solvers to try. By default that is all of them,
    unless the option `solver` is set. `per_block` tunes for a script that compiles the model's
    blocks one by one. `rounds` is the number of timed steps for each plan.

    `batch_size` and `length` (in tokens, or an image's side) are passed as keywords to the
    workload's function. Like `max_batch` and `max_length`, they need a name or a function as the
    workload. `device`, such as "cuda", and `dtype`, such as "bfloat16", replace the workload's own.

    It returns a `Tuning` with the chosen `solver`, its measured `peak_bytes` and `step_seconds`,
    and `max_batch` and `max_length`, which are None unless asked for. If nothing fits, it raises
    `RuntimeError` and leaves the file alone. Bad input raises `ValueError`.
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
    """Solve a 0/1 knapsack problem, and return the sorted indices of the items to take.

    `weights` has a whole number for each item, and they add up to at most 2**62. `values` has a
    finite number for each item. `capacity` is a whole number that the chosen weights never exceed
    in total. None of these may be negative. Bad input raises `ValueError`.

    `solver` is "greedy", "dp", "hirschberg" or "ilp". With the prefix "torch:", it is PyTorch's
    implementation. "greedy" is a heuristic, and the others may be approximate on large problems.
    """
    solver = canonical_solver(solver, KNAPSACKS)
    if solver.startswith(TORCH_PREFIX):
        from compile_budget.partition.knapsack_cut import solve_with_torch

        return solve_with_torch(weights, values, capacity, solver).chosen
    from compile_budget.knapsack import solve

    return solve(weights, values, capacity, solver).chosen
