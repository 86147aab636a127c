"""Find the regions of a graph that treat each row alone, and are wider inside than at the edges.

Each starts at a matmul of the forward that widens its input. It holds all that is computed from
that, in the forward and in the backward, until the rows are narrow again.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from torch import fx

from compile_budget.ir.hazards import is_view
from compile_budget.ir.nodes import op_name
from compile_budget.ir.sizes import concrete
from compile_budget.ir.symbols import is_static, product, shape_of
from compile_budget.ir.tiles import FEWEST_ROWS
from compile_budget.passes.tiling.axes import (
    FILLED,
    PRODUCTS,
    Needs,
    needs_of,
    result_rows,
    tensor_operands,
    total_needs,
)
from compile_budget.passes.tiling.rows import RowAxes
from compile_budget.passes.tiling.simpler import has_one_weight, simplify

# The gradient of indexing a wide tensor is as wide, but reads no wide tensor that would lead to it.
_INDEXING_GRADIENTS = ("index_put", "select_scatter", "select_backward", "slice_backward")


@dataclass
class Region:
    """A connected set of nodes that can be computed a few rows at a time."""

    seeds: list[fx.Node] = field(default_factory=list)  # the widening matmuls at which it starts
    wide: set[fx.Node] = field(default_factory=set)
    # The nodes that are computed row by row: the wide ones, their readers, and the per-row
    # statistics that lie between them.
    rows: dict[fx.Node, RowAxes] = field(default_factory=dict)
    # For each sum over all rows, the rows of its first arguments. They go by position, because
    # another region's loop may replace the arguments' nodes.
    totals: dict[fx.Node, list[RowAxes]] = field(default_factory=dict)
    recomputed: set[fx.Node] = field(
        default_factory=set
    )  # statistics that each loop must recompute
    unmade: list[fx.Node] = field(default_factory=list)  # wide nodes that no loop can compute

    @property
    def bytes(self) -> int:
        """The size of the largest result of the matmuls at which the region starts."""
        return max(map(bytes_of, self.seeds))

    def holds(self, node: fx.Node) -> bool:
        return node in self.rows or node in self.totals


def bytes_of(node: fx.Node) -> int:
    return int(product(map(concrete, shape_of(node))) * node.meta["val"].element_size())


def widening_products(
    graph: fx.Graph, forward: Collection[str], least_bytes: int
) -> dict[str, int]:
    """Map the name of each forward matmul that starts a region to the edge width.

    Its result must be wider than both its input and the edge, and take at least `least_bytes`. An
    adapter's matmul only widens back to the edge, so it starts none.
    """
    by_rows = defaultdict(list)
    for node in graph.nodes:
        if node.name in forward and (node.target in PRODUCTS or has_one_weight(node)):
            *leading, columns = shape_of(node)
            inner = shape_of(node.args[-2])[-1]
            if is_static([inner, columns]) and inner and columns:
                by_rows[concrete(product(leading))].append((node, inner, columns))
    found = {}
    for rows, products in by_rows.items():
        # The edge width is the median of the weights' shorter sides, weighted by their FLOPs.
        sides = np.array([sorted(each[1:]) for each in products])
        sides = sides[sides[:, 0].argsort()]
        work = sides.prod(axis=1).cumsum()
        edge = int(sides[np.searchsorted(work, work[-1] / 2), 0])
        # Tiling needs enough rows for two tiles. The ratio 5/4 is that of `RowAxes.is_wide`.
        for node, inner, columns in products if rows >= 2 * FEWEST_ROWS else ():
            if 4 * columns > 5 * max(edge, inner) and bytes_of(node) >= least_bytes:
                found[node.name] = edge
    return found


def regions_in(graph: fx.Graph, seeds: dict[str, int]) -> list[Region]:
    """Return the regions that grow from `seeds`, a result of `widening_products`.

    It edits the graph: ops that read wide tensors are rewritten into forms that work row by row.
    """
    found = Region()
    carriers: set[fx.Node] = set()  # Their readers may belong to their region.
    widths: set[int] = set()
    for node in graph.nodes:
        if (edge := seeds.get(node.name)) and has_one_weight(node):
            following = node.next
            simplify(node, RowAxes((), 0, 0))
            seeds = seeds | {
                x.name: edge for x in _between(node, following) if x.target in PRODUCTS
            }
        elif _follow(node, found, carriers):
            pass
        elif edge and needs_of(node, rows := RowAxes((0,), shape_of(node)[0], edge)) is not None:
            found.seeds.append(node)
            found.rows[node] = rows
            found.wide.add(node)
            carriers.add(node)
            widths.add(shape_of(node)[-1])
        elif op_name(node) in _INDEXING_GRADIENTS and _has_width_in(widths, node):
            simplify(node, RowAxes((), 0, 0))
    _prune(graph, found)
    return _connected_regions(found, carriers)


def _has_width_in(widths: Collection[int], node: fx.Node) -> bool:
    return is_static(last := shape_of(node)[-1:]) and any(size in widths for size in last)


def _between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    return [] if first.next is last else [first.next, *_between(first.next, last)]


def _follow(node: fx.Node, found: Region, carriers: set[fx.Node]) -> bool:
    """Return whether the node continues a region. If so, add it to `found` or simplify it."""
    is_part = node.target is operator.getitem and node.args[0] in found.rows
    given = [x for x in node.all_input_nodes if x in carriers or is_part]
    if not given or node.op != "call_function" or not node.users or op_name(node) in FILLED:
        return False
    wide = [x for x in given if x in found.wide]
    if node.target in PRODUCTS and not wide:
        return False
    for operand in wide or given:
        rows = result_rows(node, operand, found.rows[operand])
        if rows and _agrees(needs_of(node, rows), given, found):
            return _add(node, rows, wide, found, carriers)
    if not wide:
        return False
    if not simplify(node, found.rows[wide[0]]):
        needs = total_needs(node, wide[0], found.rows[wide[0]])
        if needs and _agrees(dict(needs), given, found):
            found.totals[node] = [*needs.values()]
    return True


def _agrees(needs: Needs | None, given: list[fx.Node], found: Region) -> bool:
    return needs is not None and all(repr(needs.get(x)) == found.rows[x].key for x in given)


def _add(
    node: fx.Node, rows: RowAxes, wide: list[fx.Node], found: Region, carriers: set[fx.Node]
) -> bool:
    is_product, is_thin = node.target in PRODUCTS, rows.is_thin(node)
    # A part of a wide tensor, such as one of two fused projections, counts as wide too.
    keeps_width = any(rows.width(node) >= found.rows[x].width(x) for x in wide)
    is_part = bool(wide) and (is_view(node) or (keeps_width and not is_thin and not is_product))
    if rows.is_wide(node) or is_part:
        found.wide.add(node)
    elif not (wide or is_thin or node.target is operator.getitem):
        return False
    found.rows[node] = rows
    if node in found.wide or (is_thin and not is_product):
        carriers.add(node)
    return True


def _prune(graph: fx.Graph, found: Region) -> None:
    """Erase dead nodes, and drop narrow ones that neither read a wide node nor feed the region."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.is_impure():
            graph.erase_node(node)
        elif (
            node in found.wide
            or node not in found.rows
            or node.target is operator.getitem
            or not found.wide.isdisjoint(node.all_input_nodes)
            or any(user in found.rows and user.target not in PRODUCTS for user in node.users)
        ):
            continue
        found.rows.pop(node, None)
        found.totals.pop(node, None)
        found.wide.discard(node)


def _connected_regions(found: Region, carriers: set[fx.Node]) -> list[Region]:
    regions: list[Region] = []
    seen: set[fx.Node] = set()

    def is_joined(source: fx.Node, reader: fx.Node) -> bool:
        is_followed = source in carriers and (source in found.wide or reader.target not in PRODUCTS)
        is_followed |= reader.target is operator.getitem
        return is_followed and source in found.rows and found.holds(reader)

    for seed in (x for x in found.seeds if x in found.rows and x not in seen):
        members = [seed]
        seen.add(seed)
        for node in members:
            sources = (x for x in tensor_operands(node) if is_joined(x, node))
            for other in (*sources, *(x for x in node.users if is_joined(node, x))):
                if other not in seen:
                    seen.add(other)
                    members.append(other)
        regions.append(
            Region(
                sorted(set(members).intersection(found.seeds)),
                found.wide.intersection(members),
                {x: found.rows[x] for x in members if x in found.rows},
                {x: found.totals[x] for x in members if x in found.totals},
            )
        )
    return regions
