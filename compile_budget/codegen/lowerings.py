"""Hold Inductor to a schedule.

Left alone, Inductor inlines a pointwise op into readers far away, fuses recomputations of
different layers and reorders the result. Each of these changes what is live, and so the
peak. A fence follows every slot of the schedule. It generates no code. It forces the values
that leave the slot into buffers, and no fusion may reach across a kernel's fence.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.choices import InductorChoices
from torch._inductor.virtualized import V

from compile_budget.codegen.convolutions import around_matmuls
from compile_budget.compat.patches import MAY_CHANGE_LAYOUTS
from compile_budget.ir.ops import FENCE
from compile_budget.ir.tiles import TILES, bodies
from compile_budget.ir.transfers import ARRIVE, ARRIVED, FETCH, SEND, SENT

# A reused buffer stays allocated between its two lives.
FENCED_SETTINGS = {
    "reorder_for_peak_memory": False,
    "allow_buffer_reuse": False,
    "triton.reorder_for_reducing_graph_partitions": False,
}
if not MAY_CHANGE_LAYOUTS:
    FENCED_SETTINGS["layout_optimization"] = False


@dataclass
class Fences:
    """Where the fences fell among the operations of one graph that Inductor lowers."""

    graph: Any = None
    kernel_ends: list[int] = field(default_factory=list)
    undecided: list[tuple[Any, fx.Node]] = field(default_factory=list)

    def kernel_separates(self, first: Any, second: Any) -> bool:
        positions = [*_positions(first), *_positions(second)]
        ends = self.kernel_ends
        return bisect_right(ends, min(positions)) != bisect_right(ends, max(positions))


def _positions(node: Any) -> list[int]:
    """Inductor numbers its operations in the order in which it lowered them."""
    return [int(part.get_name().rpartition("op")[2]) for part in node.get_nodes()]


def fenced_choices() -> InductorChoices:
    """Inductor's current heuristics, which may be the user's own, plus our one rule."""
    inherited, fences = V.choices, Fences()

    class FencedChoices:
        def __init__(self) -> None:
            self.fences = fences

        def __getattr__(self, name: str) -> Any:
            return getattr(inherited, name)

        def can_fuse(self, scheduler: Any, first: Any, second: Any, score: int) -> bool:
            # A matmul template takes in its epilogue, which can only shorten a buffer's life.
            is_ours = V.graph is fences.graph and not first.is_template()
            if is_ours and fences.kernel_separates(first, second):
                return False
            return bool(inherited.can_fuse(scheduler, first, second, score))

    choices: Any = FencedChoices()
    return choices


def _lower_fence(leaving: list[Any], after_kernel: bool, pins: bool = False) -> None:
    graph = V.graph
    fences: Fences = getattr(V.choices, "fences", None) or Fences()
    if fences.graph is not graph and graph.layout_opt:
        graph.nodes_prefer_channels_last.difference_update(around_matmuls(graph.module.graph))
    for box, node in zip(leaving, graph.current_node.args[0], strict=True):
        if isinstance(box, ir.TensorBox):
            box.realize()
            fences.undecided.append((box, node))
            if pins:
                _fix_layout(box, node, may_follow_convolutions=False)
    if after_kernel:
        # Only now, so that the kernel could ask for the strides that it likes.
        for box, node in fences.undecided:
            _fix_layout(box, node)
        fences.undecided.clear()
        fences.kernel_ends.append(len(graph.operations))
    fences.graph = graph


def _fix_layout(box: Any, node: fx.Node, may_follow_convolutions: bool = True) -> None:
    """An undecided buffer could still be made part of a later `cat`, allocating that early."""
    buffer = box.data.data if isinstance(box.data, ir.StorageBox) else None
    if not (isinstance(buffer, ir.Buffer) and isinstance(buffer.layout, ir.FlexibleLayout)):
        return
    strides = node.meta["val"].stride()
    follows_convolutions = may_follow_convolutions and V.graph.layout_opt and len(strides) == 4
    if follows_convolutions or not all(isinstance(stride, int) for stride in strides):
        buffer.decide_layout()
    else:
        buffer.freeze_layout_with_stride_order(ir.get_stride_order(strides))


def _lower_tiles(digest: str, most_rows: int, operands: list[Any], scalars: list[Any]) -> Any:
    """A body's code is for exactly these strides."""
    laid_out = []
    for box, (layout, has_rows) in zip(operands, bodies[digest].operands, strict=True):
        strides = (*[layout.elements] * has_rows, *layout.strides)
        laid_out.append(ir.ExternKernel.require_exact_strides(box, strides))
    return _call_tiles(digest, most_rows, laid_out, scalars)


def _lower_arrived(flat: Any) -> Any:
    """The graph stays free of mutation until here, after the passes that assume so."""
    _call_arrive(flat)
    return flat


_call_tiles, _call_arrive = map(lowering.fallback_handler, (TILES, ARRIVE))
lowering.lowerings[FENCE], lowering.lowerings[TILES] = _lower_fence, _lower_tiles
lowering.lowerings[ARRIVED] = _lower_arrived
lowering.lowerings |= {op: lowering.fallback_handler(op) for op in (SEND, SENT, FETCH)}
