"""Build the variants of a graph that run its wide regions in tiles.

The forward and the backward each get their own loop over the rows, and the backward's recomputes
the wide tensors. What the graph needs whole anyway, such as logits that it returns, stays whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.ir.nodes import NO_HOIST_KEY, copy_of, is_backward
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
# A tied head's gradient must be this many times the size of its input, which is kept instead. With
# a lower ratio, the memory saved would hardly pay for computing the logits once more.
_MIN_CLASSES_PER_TOKEN = 4


class _GraphRegions(NamedTuple):
    """A copy of the joint graph, with its forward nodes and its regions."""

    graph: fx.Graph
    forward: set[fx.Node]
    regions: list[Region]

    def is_loss(self, region: Region) -> bool:
        """Return whether the forward ends in row statistics, with no matmul back to the edge."""
        narrow = self.forward.intersection(region.rows) - region.wide
        return bool(narrow) and not any(node.target in PRODUCTS for node in narrow)


def tile_the_losses(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """Return a copy of the graph with its losses in tiles, and how many regions were tiled."""
    found = _regions_of_a_copy(graph, context)
    losses = [*filter(found.is_loss, found.regions)]
    if not losses:
        raise Declined("no matmul that widens its input leads to a loss row by row")
    return found.graph, _tile(found, losses, context)


def tile_every_region(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """Return a copy of the graph with all regions in tiles, and how many were tiled.

    It declines if only losses can be tiled, which `tile_the_losses` covers.
    """
    found = _regions_of_a_copy(graph, context)
    places = _tile(found, found.regions, context)
    if all(loop.meta[LOOP_KEY].is_loss for loop in loops_in([found.graph])):
        raise Declined(
            _why_whole(context, "nothing but the loss is wider inside than at its edges")
        )
    return found.graph, places


def tile_forward(graph: fx.Graph, context: Context) -> fx.Graph:
    """Return a copy of an inference graph with all regions in tiles, or raise `Declined`."""
    found = _regions_of_a_copy(graph, context)
    _tile(found, found.regions, context)
    return found.graph


def finish_a_tied_head_last(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """Return a tiled copy that computes tied heads' gradients last, and how many there are.

    Such a gradient would otherwise stay live through the whole backward, until the embedding's is
    added. In this copy the head's input stays live instead, and the tiles are recomputed at the
    end.
    """
    found = _regions_of_a_copy(graph, context)
    late = {
        total: sum_
        for region in filter(found.is_loss, found.regions)
        for total in region.totals
        if total.target is aten.mm.default and is_backward(total) and (sum_ := _later_sum(total))
    }
    if not late:
        raise Declined("the head's gradient is added to no other")
    total: Any = next(iter(late))
    if max(shape_of(total)) < _MIN_CLASSES_PER_TOKEN * concrete(shape_of(total.args[1])[0]):
        raise Declined("the head's gradient is little larger than its input")
    _tile(found, found.regions, context, late.get)
    return found.graph, len(late)


def _later_sum(node: fx.Node) -> fx.Node | None:
    """Return the sum that the node is added to, looking through views and casts, or else None."""
    while len(node.users) == 1:
        (node,) = node.users
        if len(node.all_input_nodes) > 1:
            is_sum = node.target is aten.add.Tensor or SCATTERS_INTO_KEY in node.meta
            return node if is_sum else None
    return None


def _regions_of_a_copy(graph: fx.Graph, context: Context) -> _GraphRegions:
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
    return _GraphRegions(graph, forward, regions)


def _tile(
    found: _GraphRegions,
    regions: list[Region],
    context: Context,
    place_of: Callable[[fx.Node], fx.Node | None] = lambda _: None,
) -> int:
    """Replace these regions with loops, and return how many were tiled.

    For a total that gets a loop of its own, `place_of` gives the node ahead of which that goes.
    """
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
    found: _GraphRegions,
    region: Region,
    context: Context,
    place_of: Callable[[fx.Node], fx.Node | None],
) -> bool:
    is_loss, loops = found.is_loss(region), []
    blockers = [
        x for side in (True, False) for x in Side(region, found.forward, side).blockers.items()
    ]
    for reader, node in blockers:
        why = f"{reader.name} needs all the rows of"
        why = "the graph returns" if reader.op == "output" else why
        _leave_whole(region, context, f"{why} {node.name}", reader)
    region.recomputed = compared_statistics(region, is_partly_whole=bool(blockers))
    # The backward goes first, as it decides which of the forward's statistics are still read.
    for is_forward in (False, True):
        side = Side(region, found.forward, is_forward)
        for total in side.exits():
            if place := place_of(total):
                before = set(found.graph.nodes)
                loops.append(side.loop([total], context, is_loss, before=place))
                for node in set(found.graph.nodes) - before:
                    node.meta[NO_HOIST_KEY] = True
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
