"""Build the eager row of a table, which runs the traced graph op by op and needs no compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compile_budget.compat.private import HigherOrderOperator
from compile_budget.ir.hazards import Hazard
from compile_budget.step.eager_estimate import EagerEstimate, eager_estimate
from compile_budget.step.plan_table import PlanTable, Runner
from compile_budget.step.recompute import Replay

# Buffers of up to this many bytes are copied so that a call can be replayed. Running statistics are
# smaller. Masks and caches are not, and copying them for each call would be slow.
_LARGEST_COPIED_BUFFER = 64 << 10
_EAGER_HIGHER_ORDER_OPS = ("autograd_function_apply", "triton_kernel_wrapper_mutation")


def is_small_buffer(buffer: torch.Tensor) -> bool:
    """Return whether it is copied for a replay. A sparse one has no size to go by, and is not."""
    return buffer.layout is torch.strided and buffer.nbytes <= _LARGEST_COPIED_BUFFER


def small_buffers(table: PlanTable, inputs: Sequence[Any]) -> list[int]:
    """Return the positions of the inputs that are buffers small enough to copy for a replay."""
    assert table.trace is not None
    return [i for i in table.trace.capture.buffers if is_small_buffer(inputs[i])]


def eager_runner(table: PlanTable, inputs: Sequence[Any], allowance: int) -> Runner | None:
    """Return the table's eager runner, or None if an op such as flex_attention needs a compile.

    Call it inside a Dynamo backend. A trial run of a kernel may take `allowance` bytes.
    """
    trace = table.trace
    assert trace is not None
    if not _higher_ops(table) <= {*_EAGER_HIGHER_ORDER_OPS}:
        return None
    estimate = eager_estimate(trace, table.device, allowance)
    # A graph that enters a context has no `finally` that leaves it.
    names = (getattr(x, "__name__", "") for x in _targets(table))
    stops_early = not any(name.startswith(("_enter", "_set")) for name in names)
    replay = Replay({*small_buffers(table, inputs), *estimate.changing}, stops_early)
    return Runner(estimate, trace.in_eager, replay, is_eager=True)


def may_compile_later(table: PlanTable, estimate: EagerEstimate) -> bool:
    """Return whether plans may be compiled after Dynamo has returned.

    They may not if the graph overwrites an input that is not a buffer: Dynamo guards against
    overlapping inputs only for what is compiled while it waits.
    """
    assert table.trace is not None
    return {*estimate.changing} <= {*table.trace.capture.buffers}


def has_foreign_ops(table: PlanTable, estimate: EagerEstimate) -> bool:
    """Return whether the graph has custom or higher-order ops, which may differ when rerun."""
    return bool(_higher_ops(table)) or Hazard.OPAQUE in estimate.hazards


def has_unbacked_sizes(module: Any) -> bool:
    """Return whether a size or a number in the graph depends on the data."""
    return any("unbacked_bindings" in node.meta for node in module.graph.nodes)


def _targets(table: PlanTable) -> list[Any]:
    assert table.trace is not None
    return [node.target for node in table.trace.module.graph.nodes if node.op == "call_function"]


def _higher_ops(table: PlanTable) -> set[str]:
    return {str(x) for x in _targets(table) if isinstance(x, HigherOrderOperator)}
