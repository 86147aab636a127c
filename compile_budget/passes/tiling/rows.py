"""Describe which axes of a tensor hold the rows of a region, such as its tokens."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import fx

from compile_budget.ir.symbols import IntLike, is_static, plain, product, shape_of

# A tensor whose width is at most this share of the edge width holds statistics of its rows, and a
# region continues through it. A larger share would draw ordinary activations into the region, and a
# smaller one would end it at a statistic with several columns, such as a top-k.
_MAX_STATISTIC_SHARE_OF_EDGE = 1 / 8


class Cut(NamedTuple):
    """A slice of the rows, as in `logits[:, :-1]`. A tile keeps all rows and masks the others."""

    sizes: tuple[IntLike, ...]  # the sizes of the row axes before the slice
    place: int  # which of them it shortens
    start: IntLike
    stop: IntLike
    length: IntLike


def bounds_of(start: Any = None, stop: Any = None) -> tuple[IntLike, IntLike]:
    """Return a slice's start and stop in a normal form, so that equal slices compare equal."""
    start, stop = (plain(x.meta["val"]) if isinstance(x, fx.Node) else x for x in (start, stop))
    is_open = stop is None or (type(stop) is int and stop >= sys.maxsize)
    return 0 if start is None else start, sys.maxsize if is_open else stop


class RowAxes(NamedTuple):
    """The axes of a tensor that together index its rows, and the slices taken of those rows."""

    axes: tuple[int, ...]  # the most significant first, and none of size 1
    total: IntLike  # the number of rows before any cut
    edge: int  # how many columns the tensors between regions have
    cuts: tuple[Cut, ...] = ()

    @property
    def key(self) -> str:
        """A string to compare by, because comparing symbols would add guards."""
        return repr(self)

    def at(self, axes: Any) -> RowAxes:
        """Return the same rows, held in other axes."""
        return self._replace(axes=tuple(axes))

    def others(self, node: fx.Node) -> list[int]:
        """Return the node's axes that lie within a row."""
        return [axis for axis in range(len(shape_of(node))) if axis not in self.axes]

    def sizes(self, node: fx.Node) -> list[IntLike]:
        """Return the node's sizes along the row axes."""
        shape = shape_of(node)
        return [shape[axis] for axis in self.axes]

    def row_shape(self, node: fx.Node) -> list[IntLike]:
        shape = shape_of(node)
        return [shape[axis] for axis in self.others(node)]

    def fits(self, node: fx.Node) -> bool:
        """Return whether there is a row axis, and each of the node's rows has a static shape."""
        return bool(self.axes) and is_static(self.row_shape(node))

    def width(self, node: fx.Node) -> int:
        """Return the number of elements in one of the node's rows."""
        return int(product(self.row_shape(node)))

    def is_wide(self, node: fx.Node) -> bool:
        """Return whether the node's rows are over a quarter wider than the edge.

        A loop's narrow inputs and results exist whole, so tiling less than that would save little.
        """
        return 4 * self.width(node) > 5 * self.edge

    def is_thin(self, node: fx.Node) -> bool:
        """Return whether the node holds only statistics of its rows, such as their maxima."""
        return self.width(node) <= max(self.edge * _MAX_STATISTIC_SHARE_OF_EDGE, 1)

    def tile_shape(self, node: fx.Node, count: Any) -> list[Any]:
        """Return the shape of a tile with `count` of the node's rows.

        A tile keeps the tensor's rank, so that an op's arguments keep their meaning.
        """
        sizes = dict.fromkeys(self.axes, 1) | {self.axes[-1]: count}
        return [sizes.get(axis, size) for axis, size in enumerate(shape_of(node))]
