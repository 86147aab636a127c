"""Where a tensor holds the rows of a region, such as its tokens."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import fx

from compile_budget.ir.symbols import Size, is_static, plain, product, shape_of

# A tensor with up to this share of an edge's columns holds statistics of its rows.
_THIN = 1 / 8


class Cut(NamedTuple):
    """A slice of the rows, as in `logits[:, :-1]`. A tile still has all, and masks the others."""

    sizes: tuple[Size, ...]  # of the axes that held the rows before it
    place: int  # which of them it shortens
    start: Size
    stop: Size
    length: Size


def bounds_of(start: Any = None, stop: Any = None) -> tuple[Size, Size]:
    """A slice's arguments, so that equal slices have equal ones."""
    start, stop = (plain(x.meta["val"]) if isinstance(x, fx.Node) else x for x in (start, stop))
    is_open = stop is None or (type(stop) is int and stop >= sys.maxsize)
    return 0 if start is None else start, sys.maxsize if is_open else stop


class RowAxes(NamedTuple):
    axes: tuple[int, ...]  # the most significant first, and none of size 1
    total: Size
    edge: int  # how many columns the tensors between regions have
    cuts: tuple[Cut, ...] = ()

    @property
    def key(self) -> str:
        """As text, because comparing symbols would add guards."""
        return repr(self)

    def at(self, axes: Any) -> RowAxes:
        return self._replace(axes=tuple(axes))

    def others(self, node: fx.Node) -> list[int]:
        return [axis for axis in range(len(shape_of(node))) if axis not in self.axes]

    def sizes(self, node: fx.Node) -> list[Size]:
        shape = shape_of(node)
        return [shape[axis] for axis in self.axes]

    def row_shape(self, node: fx.Node) -> list[Size]:
        shape = shape_of(node)
        return [shape[axis] for axis in self.others(node)]

    def fits(self, node: fx.Node) -> bool:
        return bool(self.axes) and is_static(self.row_shape(node))

    def width(self, node: fx.Node) -> int:
        return int(product(self.row_shape(node)))

    def is_wide(self, node: fx.Node) -> bool:
        return 4 * self.width(node) > 5 * self.edge

    def is_thin(self, node: fx.Node) -> bool:
        return self.width(node) <= max(self.edge * _THIN, 1)

    def tile_shape(self, node: fx.Node, count: Any) -> list[Any]:
        """A tile keeps the tensor's rank, so that an op's arguments keep their meaning."""
        sizes = dict.fromkeys(self.axes, 1) | {self.axes[-1]: count}
        return [sizes.get(axis, size) for axis, size in enumerate(shape_of(node))]
