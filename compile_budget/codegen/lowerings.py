"""Inductor lowerings for our own ops, chiefly the fusion barrier that enforces a schedule.

Left alone, Inductor inlines a pointwise op into readers far away, fuses recomputations of different
layers and reorders the result. Each of these changes what is live, and so the peak. A fusion
barrier follows every slot of the schedule. It generates no code. It forces the values that leave
the slot into buffers, and no fusion may cross the barrier after a kernel.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from compile_budget.codegen.convolutions import around_matmuls
from compile_budget.compat.patches import MAY_CHANGE_LAYOUTS
from compile_budget.compat.private import InductorChoices, V, inductor_ir, lowering
from compile_budget.ir.ops import BARRIER
from compile_budget.ir.tiles import TILES, bodies
from compile_budget.ir.transfers import ARRIVE, ARRIVED, FETCH, SEND, SENT

# Reordering would undo the schedule, and a reused buffer would stay allocated between its uses.
BARRIER_SETTINGS = {
    "reorder_for_peak_memory": False,
    "allow_buffer_reuse": False,
    "triton.reorder_for_reducing_graph_partitions": False,
}
if not MAY_CHANGE_LAYOUTS:
    BARRIER_SETTINGS["layout_optimization"] = False


@dataclass
class Barriers:
    """The positions of the fusion barriers among the operations of a graph that Inductor lowers."""

    graph: Any = None
    kernel_ends: list[int] = field(default_factory=list)
    # The buffers realized since the last kernel. Their layouts may still be flexible.
    undecided: list[tuple[Any, fx.Node]] = field(default_factory=list)

    def kernel_separates(self, first: Any, second: Any) -> bool:
        """Return whether fusing two scheduler nodes would cross the barrier after a kernel."""
        positions = [*_positions(first), *_positions(second)]
        ends = self.kernel_ends
        return bisect_right(ends, min(positions)) != bisect_right(ends, max(positions))


def _positions(node: Any) -> list[int]:
    """Return the positions of a scheduler node's operations, which Inductor names in order."""
    return [int(part.get_name().rpartition("op")[2]) for part in node.get_nodes()]


def choices_with_barriers() -> InductorChoices:
    """Return Inductor's current heuristics, changed to refuse fusion across a kernel's barrier.

    The heuristics that are wrapped may be the user's own.
    """
    inherited, barriers = V.choices, Barriers()

    class BarrierChoices:
        """A proxy for the inherited heuristics that overrides only `can_fuse`."""

        def __init__(self) -> None:
            self.barriers = barriers

        def __getattr__(self, name: str) -> Any:
            return getattr(inherited, name)

        def can_fuse(self, scheduler: Any, first: Any, second: Any, score: int) -> bool:
            # A matmul template may still fuse its epilogue: that only shortens a buffer's life.
            is_ours = V.graph is barriers.graph and not first.is_template()
            if is_ours and barriers.kernel_separates(first, second):
                return False
            return bool(inherited.can_fuse(scheduler, first, second, score))

    choices: Any = BarrierChoices()
    return choices


def _lower_barrier(leaving: list[Any], after_kernel: bool, pins: bool = False) -> None:
    """Realize the values in `leaving`. With `pins`, fix their layouts at once."""
    graph = V.graph
    barriers: Barriers = getattr(V.choices, "barriers", None) or Barriers()
    if barriers.graph is not graph and graph.layout_opt:
        graph.nodes_prefer_channels_last.difference_update(around_matmuls(graph.module.graph))
    for box, node in zip(leaving, graph.current_node.args[0], strict=True):
        if isinstance(box, inductor_ir.TensorBox):
            box.realize()
            barriers.undecided.append((box, node))
            if pins:
                _fix_layout(box, node, may_follow_convolutions=False)
    if after_kernel:
        # Layouts are fixed only now, so that the kernel could first ask for its preferred strides.
        for box, node in barriers.undecided:
            _fix_layout(box, node)
        barriers.undecided.clear()
        barriers.kernel_ends.append(len(graph.operations))
    barriers.graph = graph


def _fix_layout(box: Any, node: fx.Node, may_follow_convolutions: bool = True) -> None:
    """Freeze a flexible layout, or the buffer could join a later `cat` and allocate that early."""
    buffer = box.data.data if isinstance(box.data, inductor_ir.StorageBox) else None
    if not (
        isinstance(buffer, inductor_ir.Buffer)
        and isinstance(buffer.layout, inductor_ir.FlexibleLayout)
    ):
        return
    strides = node.meta["val"].stride()
    follows_convolutions = may_follow_convolutions and V.graph.layout_opt and len(strides) == 4
    if follows_convolutions or not all(isinstance(stride, int) for stride in strides):
        buffer.decide_layout()
    else:
        buffer.freeze_layout_with_stride_order(inductor_ir.get_stride_order(strides))


def _lower_tiles(digest: str, most_rows: int, operands: list[Any], scalars: list[Any]) -> Any:
    """Lower a loop over tiles, giving each operand the strides that its body was compiled for."""
    laid_out = []
    for box, (layout, has_rows) in zip(operands, bodies[digest].operands, strict=True):
        strides = (*[layout.elements] * has_rows, *layout.strides)
        laid_out.append(inductor_ir.ExternKernel.require_exact_strides(box, strides))
    return _call_tiles(digest, most_rows, laid_out, scalars)


def _lower_arrived(flat: Any) -> Any:
    """Lower the wait for a host copy to an op that mutates its destination.

    The mutation appears only here, after the passes that assume a functional graph.
    """
    _call_arrive(flat)
    return flat


_call_tiles, _call_arrive = map(lowering.fallback_handler, (TILES, ARRIVE))
lowering.lowerings[BARRIER], lowering.lowerings[TILES] = _lower_barrier, _lower_tiles
lowering.lowerings[ARRIVED] = _lower_arrived
lowering.lowerings |= {op: lowering.fallback_handler(op) for op in (SEND, SENT, FETCH)}
