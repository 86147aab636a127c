"""Write the body of a loop: the ops that compute one tile of its results."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.compat.private import make_contiguous_strides_for
from compile_budget.device.layout import Layout
from compile_budget.ir.nodes import argument_of, base_of, builder_like, must_save, op_name
from compile_budget.ir.sizes import layout_of
from compile_budget.ir.symbols import is_static, plain, shape_of
from compile_budget.ir.tiles import Body, BodyOp, BodyResult, Joining, Operand, Ref
from compile_budget.passes.tiling.axes import (
    FILLED,
    PRODUCTS,
    RESHAPES,
    Needs,
    Whole,
    is_elementwise,
    needs_of,
)
from compile_budget.passes.tiling.edges import as_list, presence
from compile_budget.passes.tiling.regions import Region
from compile_budget.passes.tiling.rows import RowAxes

aten = torch.ops.aten


class _BodyValue:
    """A value inside a body. It becomes a `Ref` once the number of inputs is known."""


class _BodyCost(NamedTuple):
    """The cost of getting a node's tile, and whether the body computes it or reads it."""

    bytes: int  # per row, of the tensors that must exist whole for it
    is_computed: bool  # by the body
    spares_a_buffer: bool = False  # Computing it avoids a wide buffer outside the loop.


class BodyWriter:
    """The builder of a `Body`, which works from the loop's results back to its operands.

    Nodes that prepare the operands are added at the graph's insertion point.
    """

    def __init__(
        self,
        region: Region,
        inside: Collection[fx.Node],
        whole: Collection[fx.Node],
        like: fx.Node,
        fuses: bool,
    ) -> None:
        """`inside` has the narrow nodes to compute, and `whole` the wide ones that exist anyway."""
        self._region, self._inside, self._whole = region, {*inside, *region.recomputed}, whole
        self._make, self._fuses = builder_like(like), fuses
        self._count = _BodyValue()
        self._scalars: dict[fx.Node, _BodyValue] = {}
        self._operands: dict[fx.Node, tuple[_BodyValue, Operand]] = {}
        self._steps: dict[_BodyValue, BodyOp] = {}
        self._tiles: dict[tuple[Any, str], _BodyValue] = {}
        self._costs: dict[tuple[fx.Node, str], _BodyCost] = {}
        self._results: list[tuple[Joining, Layout, list[_BodyValue]]] = []
        self.made: dict[fx.Node, RowAxes] = {}  # the nodes that the body computes

    @property
    def inputs(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes to pass to the loop as its operands and as its scalars."""
        return [*self._operands], [*self._scalars]

    def add_result(self, node: fx.Node) -> None:
        """Make the node a result of the loop, and add the ops that compute its tile."""
        value = node.meta["val"]
        if rows := self._region.rows.get(node):
            shape = rows.row_shape(node)
            first = rows.axes[-1]
            order = [first, *(axis for axis in range(value.ndim) if axis != first)]
            tile = self._step(aten.permute.default, self._tile(node, rows), order)
            joining = Joining.ROWS
            parts = [self._step(aten.reshape.default, tile, [self._count, *shape])]
        else:
            shape, joining = shape_of(node), Joining.PRODUCT
            given: Any = zip(node.args, self._region.totals[node], strict=False)
            parts = [self._masked_tile(source, need) for source, need in given]
            if node.target not in PRODUCTS:
                joining, dtype = Joining.SUM, value.dtype
                dtype = (
                    torch.promote_types(dtype, torch.float32)
                    if value.is_floating_point()
                    else dtype
                )
                over = argument_of(node, "dim"), argument_of(node, "keepdim")
                parts = [self._step(aten.sum.dim_IntList, *parts, *over, dtype=dtype)]
        self._results.append((joining, _contiguous_layout(shape, value), parts))

    def body(self, settings: str) -> Body:
        """Return the finished body, to be compiled with these settings."""
        operands = dict(self._operands.values())
        values = [self._count, *self._scalars.values(), *operands, *self._steps]
        refs = {value: Ref(index) for index, value in enumerate(values)}

        def numbered(given: Any) -> Any:
            if isinstance(given, dict):
                return {key: numbered(part) for key, part in given.items()}
            if isinstance(given, (list, tuple)):
                return (list if isinstance(given, list) else tuple)(map(numbered, given))
            return refs[given] if isinstance(given, _BodyValue) else given

        return Body(
            len(self._scalars),
            tuple(operands.values()),
            tuple(BodyOp(*numbered(step)) for step in self._steps.values()),
            tuple(BodyResult(*result[:2], tuple(numbered(result[2]))) for result in self._results),
            settings,
        )

    def _step(self, op: Any, *args: Any, **kwargs: Any) -> _BodyValue:
        name = "getitem" if op is operator.getitem else str(op)
        self._steps[value := _BodyValue()] = BodyOp(name, args, kwargs)
        return value

    def _tile(self, node: fx.Node, rows: RowAxes) -> _BodyValue:
        if (node, rows.key) not in self._tiles:
            is_computed = node in self._inside or self._cost(node, rows).is_computed
            needs = needs_of(node, rows) if is_computed else None
            self._tiles[node, rows.key] = (
                self._read(node, rows) if needs is None else self._computed(node, rows, needs)
            )
        return self._tiles[node, rows.key]

    def _cost(self, node: fx.Node, rows: RowAxes) -> _BodyCost:
        if (node, rows.key) in self._costs:
            return self._costs[node, rows.key]
        if node in self._inside or (node in self._region.wide and node not in self._whole):
            return _BodyCost(0, True)
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            # A loop cannot take a tuple as an operand, so this costs more than any real tensor.
            return _BodyCost(1 << 60, False)
        found, is_wide = (
            _BodyCost(rows.width(node) * value.element_size(), False),
            rows.is_wide(node),
        )
        # A statistic can lie outside the region, as the sum of a gradient that is scattered into
        # zeros does, because it reads no logits.
        is_outside_statistic = rows.is_thin(node) and node not in self._region.rows
        may_compute = node not in self._whole and not must_save(node)
        may_compute &= is_wide or (is_outside_statistic and node.target not in PRODUCTS)
        if may_compute and (needs := needs_of(node, rows)) is not None:
            given = [self._cost(x, need) for x, need in needs.items() if isinstance(need, RowAxes)]
            needed, spares = sum(x.bytes for x in given), any(x.spares_a_buffer for x in given)
            is_inlined = self._fuses and is_elementwise(node)
            if needed <= found.bytes if is_wide else spares:
                found = _BodyCost(needed, True, spares or (is_wide and not is_inlined))
        return self._costs.setdefault((node, rows.key), found)

    def _read(self, node: fx.Node, rows: RowAxes) -> _BodyValue:
        if rows.is_wide(node) and (base := base_of(node)).op == "call_function":
            self._region.unmade += [] if node in self._whole else [base]
        listed = as_list(node, rows, self._make)
        return self._tile_of_list(listed, rows.tile_shape(node, self._count))

    def _tile_of_list(self, listed: fx.Node, shape: list[Any]) -> _BodyValue:
        """Make a list of rows an operand, and return its tile in this shape."""
        operand = Operand(_contiguous_layout(shape_of(listed)[1:], listed.meta["val"]), True)
        tile = self._operands.setdefault(listed, (_BodyValue(), operand))[0]
        place = shape.index(self._count)
        tile = self._step(
            aten.reshape.default, tile, [self._count, *shape[:place], *shape[place + 1 :]]
        )
        order = [*range(1, place + 1), 0, *range(place + 1, len(shape))]
        return self._step(aten.permute.default, tile, order)

    def _mask(self, cut: RowAxes, rows: RowAxes, node: fx.Node) -> _BodyValue:
        """Return a mask of the rows in the node's tile that were not sliced away."""
        key = ("mask", repr((cut.cuts, rows.axes, rank := len(shape_of(node)))))
        if key not in self._tiles:
            shape = [self._count if axis == rows.axes[-1] else 1 for axis in range(rank)]
            listed = presence(cut, node.meta["val"].device, self._make)
            self._tiles[key] = self._tile_of_list(listed, shape)
        return self._tiles[key]

    def _masked_tile(self, node: fx.Node, rows: RowAxes) -> _BodyValue:
        """Return the tile with zeros for rows that were sliced away, so that a sum ignores them."""
        tile, value = self._tile(node, rows), node.meta["val"]
        if not rows.cuts:
            return tile
        zero = self._step(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
        return self._step(aten.where.self, self._mask(rows, rows, node), tile, zero)

    def _computed(self, node: fx.Node, rows: RowAxes, needs: Needs) -> _BodyValue:
        self.made[node] = rows
        name, shape = op_name(node), rows.tile_shape(node, self._count)
        args: Any = node.args
        tiles = {x: self._operand(x, need, node, rows) for x, need in needs.items()}
        if name in FILLED:
            fill = self._body_arguments(argument_of(node, "fill_value", int("ones" in name)), {})
            like = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
            return self._step(aten.full.default, shape, fill, **like)
        if name in RESHAPES or name == "expand":
            op = aten.expand.default if name == "expand" else aten.reshape.default
            return self._step(op, *tiles.values(), shape)
        if name in ("slice", "slice_scatter"):
            source: Any = args[name == "slice_scatter"]
            part: Any = needs[source]
            axis = argument_of(node, "dim") % len(shape)
            if axis in (*rows.axes, *part.axes):
                tile = self._step(aten.transpose.int, tiles[source], part.axes[-1], rows.axes[-1])
                if name == "slice" or len(part.cuts) == len(rows.cuts):
                    return tile
                return self._step(
                    aten.where.self, self._mask(part, rows, node), tile, tiles[args[0]]
                )
        return self._step(
            node.target,
            *self._body_arguments(args, tiles),
            **self._body_arguments(node.kwargs, tiles),
        )

    def _body_arguments(self, arguments: Any, tiles: dict[fx.Node, _BodyValue]) -> Any:
        def given(source: fx.Node) -> Any:
            if source in tiles:
                return tiles[source]
            if is_static([size := source.meta["val"]]):
                return plain(size)
            return self._scalars.setdefault(source, _BodyValue())

        return fx.map_arg(arguments, given)

    def _operand(
        self, source: fx.Node, need: RowAxes | Whole, node: fx.Node, rows: RowAxes
    ) -> _BodyValue:
        if isinstance(need, RowAxes):
            return self._tile(source, need)
        if need is Whole.SHARED:
            operand = Operand(layout_of(source.meta["val"]), False)
            return self._operands.setdefault(source, (_BodyValue(), operand))[0]
        wanted, shape = shape_of(node), shape_of(source)
        shape = [1] * (len(wanted) - len(shape)) + shape
        sizes = [wanted[axis] if axis in rows.axes else size for axis, size in enumerate(shape)]
        return self._read(self._make(aten.expand.default, source, sizes), rows)


def _contiguous_layout(shape: list[int], like: torch.Tensor) -> Layout:
    strides = make_contiguous_strides_for(tuple(shape))
    return Layout(tuple(shape), tuple(strides), like.dtype, like.device)
