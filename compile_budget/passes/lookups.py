"""Compute a 16-bit embedding's gradient without a second table in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compile_budget.ir.nodes import call_like, is_backward
from compile_budget.ir.sizes import layout_of
from compile_budget.passes.interface import Context, Declined
from compile_budget.passes.scatters import adds_into_zeros, clamped

aten, prims = torch.ops.aten, torch.ops.prims
_MASKED_SCATTER_ADD = aten._unsafe_masked_index_put_accumulate.default
_CAST = prims.convert_element_type.default


def sum_looked_up_rows(graph: fx.Graph, _: Context) -> tuple[fx.Graph, int]:
    """Sum an embedding's gradient in a float32 buffer with one row for each lookup.

    Inductor's buffer has a row for each entry of the table. Return the graph and how many changed.
    """
    places, reason = 0, "no embedding's gradient is summed in a wider type than its own"
    for cast in graph.find_nodes(op="call_function", target=_CAST):
        scatter: Any = cast.args[0]
        if not (
            is_backward(cast) and scatter.target is _MASKED_SCATTER_ADD and adds_into_zeros(scatter)
        ):
            continue
        index, *others = scatter.args[2]
        wide, narrow = (layout_of(node.meta["val"]) for node in (scatter, cast))
        is_a_table = not others and isinstance(scatter.meta["val"].shape[0], int)
        if not (is_a_table and narrow.bytes < wide.bytes and narrow.dtype.is_floating_point):
            continue
        # We hold the sums and their cast, so with more lookups than this we would save little.
        if 2 * layout_of(index.meta["val"]).elements > wide.shape[0]:
            reason = f"the batch looks up over half as many rows as {scatter.name} has"
            continue
        with graph.inserting_before(cast):
            cast.replace_all_uses_with(_summed_per_lookup(scatter, narrow.dtype))
        graph.erase_node(cast)
        graph.erase_node(scatter)
        places += 1
    if not places:
        raise Declined(reason)
    return graph, places


def _summed_per_lookup(scatter: Any, dtype: torch.dtype) -> fx.Node:
    zeros, mask, (index,), values = scatter.args
    rows, *row = zeros.args[0]
    device = scatter.meta["val"].device

    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return call_like(scatter, target, *args, **kwargs)

    def full(shape: list[Any], dtype: torch.dtype) -> fx.Node:
        return call(aten.full.default, shape, 0, dtype=dtype, device=device)

    shape = [
        size if isinstance(size, int) else call(aten.sym_size.int, index, axis)
        for axis, size in enumerate(index.meta["val"].shape)
    ]
    count = index.meta["val"].numel()
    count = count if isinstance(count, int) else call(aten.sym_numel.default, index)
    integers = {"dtype": torch.int64, "device": device, "requires_grad": False}
    places = call(
        aten.view.default, call(prims.iota.default, count, start=0, step=1, **integers), shape
    )
    index = clamped(scatter, index, rows)
    # Of all lookups of one row, whichever writes last gets their sum. The others keep zeros.
    owners = call(aten._unsafe_index_put.default, full([rows], torch.int64), [index], places)
    owner = call(aten._unsafe_index.Tensor, owners, [index])
    sums = call(
        _MASKED_SCATTER_ADD, full([count, *row], scatter.meta["val"].dtype), mask, [owner], values
    )
    sums = call(aten.view.default, call(_CAST, sums, dtype), [*shape, *row])
    return call(aten._unsafe_index_put.default, full([rows, *row], dtype), [index], sums, True)
