"""The row in which a traced graph runs op by op, and which needs no compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compile_budget.compat.private import HigherOrderOperator
from compile_budget.ir.hazards import Hazard
from compile_budget.step.eager_estimate import EagerEstimate, eager_estimate
from compile_budget.step.plan_table import PlanTable, Runner
from compile_budget.step.recompute import Replay

# Running statistics are smaller. Masks and caches are not, and a copy for each call would be slow.
LARGEST_COPIED_BUFFER = 64 << 10
_RUN_IN_EAGER = ("autograd_function_apply", "triton_kernel_wrapper_mutation")


def small_buffers(table: PlanTable, inputs: Sequence[Any]) -> list[int]:
    assert table.trace is not None
    return [i for i in table.trace.capture.buffers if inputs[i].nbytes <= LARGEST_COPIED_BUFFER]


def eager_runner(table: PlanTable, inputs: Sequence[Any], allowance: int) -> Runner | None:
    """Return None for a graph with an op such as flex_attention, which is of use only compiled.

    Call it inside a backend. Trials of kernels may take `allowance`.
    """
    trace = table.trace
    assert trace is not None
    if not _higher_ops(table) <= {*_RUN_IN_EAGER}:
        return None
    estimate = eager_estimate(trace, table.device, allowance)
    # A graph that enters a context has no `finally` that leaves it.
    names = (getattr(x, "__name__", "") for x in _targets(table))
    stops_early = not any(name.startswith(("_enter", "_set")) for name in names)
    replay = Replay({*small_buffers(table, inputs), *estimate.changing}, stops_early)
    return Runner(estimate, trace.in_eager, replay, is_eager=True)


def may_compile_later(table: PlanTable, estimate: EagerEstimate) -> bool:
    """Dynamo guards against inputs that overlap only for what is compiled while it waits."""
    assert table.trace is not None
    return {*estimate.changing} <= {*table.trace.capture.buffers}


def has_foreign_ops(table: PlanTable, estimate: EagerEstimate) -> bool:
    """Those may not repeat themselves."""
    return bool(_higher_ops(table)) or Hazard.OPAQUE in estimate.hazards


def has_unbacked_sizes(module: Any) -> bool:
    return any("unbacked_bindings" in node.meta for node in module.graph.nodes)


def _targets(table: PlanTable) -> list[Any]:
    assert table.trace is not None
    return [node.target for node in table.trace.module.graph.nodes if node.op == "call_function"]


def _higher_ops(table: PlanTable) -> set[str]:
    return {str(x) for x in _targets(table) if isinstance(x, HigherOrderOperator)}
