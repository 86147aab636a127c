"""The variants of a graph that do regions in tiles.

The forward and the backward each get their own loop over the rows, and the backward's makes the
wide tensors anew. What the graph needs whole anyway, such as logits that it returns, stays whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.ir.nodes import STAYS_KEY, copy_of, is_backward
from compile_budget.ir.ops import SCATTERS_INTO_KEY
from compile_budget.ir.sizes import concrete
from compile_budget.ir.symbols import NoSuchSize, shape_of
from compile_budget.ir.tiles import loops_in
from compile_budget.passes.interface import Context, Declined, LeftWhole
from compile_budget.passes.scatters import unmask_scatters
from compile_budget.passes.tiling.axes import PRODUCTS
from compile_budget.passes.tiling.loops import LOOP_KEY, Side
from compile_budget.passes.tiling.padding import is_widening, padded_products, unpad
from compile_budget.passes.tiling.regions import Region, regions_in, widening_products
from compile_budget.passes.tiling.ties import compared_statistics

aten = torch.ops.aten
_LEAST_CLASSES_PER_ROW = 4


class _Found(NamedTuple):
    graph: fx.Graph  # a copy
    forward: set[fx.Node]
    regions: list[Region]

    def is_loss(self, region: Region) -> bool:
        """Its forward ends in statistics of the rows, with no matmul back to the edge's width."""
        narrow = self.forward.intersection(region.rows) - region.wide
        return bool(narrow) and not any(node.target in PRODUCTS for node in narrow)


def tile_the_losses(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    found = _found_in_a_copy(graph, context)
    losses = [*filter(found.is_loss, found.regions)]
    if not losses:
        raise Declined("no matmul that widens its input leads to a loss row by row")
    return found.graph, _tile(found, losses, context)


def tile_every_region(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    found = _found_in_a_copy(graph, context)
    places = _tile(found, found.regions, context)
    if all(loop.meta[LOOP_KEY].is_loss for loop in loops_in([found.graph])):
        raise Declined(
            _why_whole(context, "nothing but the loss is wider inside than at its edges")
        )
    return found.graph, places


def tile_forward(graph: fx.Graph, context: Context) -> fx.Graph:
    """For a graph without gradients."""
    found = _found_in_a_copy(graph, context)
    _tile(found, found.regions, context)
    return found.graph


def finish_a_tied_head_last(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """A tied head's gradient would wait through the whole backward for the embedding's.

    In this copy the projection's input waits, and the tiles are made once more at the end.
    """
    found = _found_in_a_copy(graph, context)
    late = {
        total: sum_
        for region in filter(found.is_loss, found.regions)
        for total in region.totals
        if total.target is aten.mm.default and is_backward(total) and (sum_ := _later_sum(total))
    }
    if not late:
        raise Declined("the head's gradient is added to no other")
    total: Any = next(iter(late))
    if max(shape_of(total)) < _LEAST_CLASSES_PER_ROW * concrete(shape_of(total.args[1])[0]):
        raise Declined("the head's gradient is little larger than its input")
    _tile(found, found.regions, context, late.get)
    return found.graph, len(late)


def _later_sum(node: fx.Node) -> fx.Node | None:
    """Past views and casts."""
    while len(node.users) == 1:
        (node,) = node.users
        if len(node.all_input_nodes) > 1:
            is_sum = node.target is aten.add.Tensor or SCATTERS_INTO_KEY in node.meta
            return node if is_sum else None
    return None


def _found_in_a_copy(graph: fx.Graph, context: Context) -> _Found:
    joint = context.joint
    assert joint is not None
    names = {node.name for node in joint.forward_nodes(())}
    if not widening_products(graph, names, context.least_bytes):
        raise Declined("no matmul widens its input to a large part of the peak")
    graph = copy_of(graph)
    for product in filter(is_widening, padded_products(graph)):
        unpad(product)
    known = {node.name for node in graph.nodes}
    try:
        regions = regions_in(graph, widening_products(graph, names, context.least_bytes))
    except NoSuchSize as error:
        raise Declined(str(error)) from error
    results: Any = graph.output_node().args[0]
    forward = {x for x in results[: joint.forward_output_count] if isinstance(x, fx.Node)}
    for node in reversed(graph.nodes):
        if node in forward or (node.name in names and node.name in known):
            forward.update([node, *node.all_input_nodes])
    return _Found(graph, forward, regions)


def _tile(
    found: _Found,
    regions: list[Region],
    context: Context,
    place_of: Callable[[fx.Node], fx.Node | None] = lambda _: None,
) -> int:
    """`place_of` gives the node before which a total is made, in a loop of its own."""
    tiled = 0
    for region in regions:
        try:
            tiled += _tile_region(found, region, context, place_of)
        except (Declined, NoSuchSize) as reason:
            _leave_whole(region, context, str(reason))
    if not tiled:
        raise Declined(_why_whole(context, "what is wide exists whole anyway"))
    found.graph.eliminate_dead_code()
    unmask_scatters(found.graph)
    found.graph.lint()
    return tiled


def _tile_region(
    found: _Found, region: Region, context: Context, place_of: Callable[[fx.Node], fx.Node | None]
) -> bool:
    is_loss, loops = found.is_loss(region), []
    blockers = [
        x for side in (True, False) for x in Side(region, found.forward, side).blockers.items()
    ]
    for reader, node in blockers:
        why = f"{reader.name} needs all the rows of"
        why = "the graph returns" if reader.op == "output" else why
        _leave_whole(region, context, f"{why} {node.name}", reader)
    region.remade = compared_statistics(region, is_partly_whole=bool(blockers))
    # The backward first, as it decides which of the forward's statistics are still read.
    for is_forward in (False, True):
        side = Side(region, found.forward, is_forward)
        for total in side.exits():
            if place := place_of(total):
                before = set(found.graph.nodes)
                loops.append(side.loop([total], context, is_loss, before=place))
                for node in set(found.graph.nodes) - before:
                    node.meta[STAYS_KEY] = True
        exits = side.exits()
        while exits:
            inside = side.together(exits)
            loops.append(side.loop(inside, context, is_loss))
            exits = sorted(x for x in exits if x not in inside and not x._erased)
    for node in region.unmade:
        _leave_whole(region, context, f"{node.name} cannot be made row by row", node)
    return any(loops)


def _leave_whole(
    region: Region, context: Context, reason: str, culprit: fx.Node | None = None
) -> None:
    seed = region.seeds[0]
    context.left_whole.setdefault(seed.name, LeftWhole(seed, region.bytes, reason, culprit))


def _why_whole(context: Context, otherwise: str) -> str:
    largest = max(context.left_whole.values(), key=lambda each: each.bytes, default=None)
    return largest.reason if largest else otherwise
