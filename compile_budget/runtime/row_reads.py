"""Read a lazy output in tiles of rows, or only a few of its rows, without computing it whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compile_budget.compat.private import tree_map
from compile_budget.runtime.pending import Pending, is_a_view, peek

aten = torch.ops.aten
NOT_BY_ROWS = object()
# The ops that reduce each row, with the position of `dim` among their arguments after the input.
_REDUCTIONS = {
    **dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim), 0),
    **dict.fromkeys((aten.amax.default, aten.amin.default, aten.logsumexp.default), 0),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim), 0),
    aten.topk.default: 1,
}
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
# A view is computed alone if its base has at least this many times its rows. The result is not
# kept, so a lower ratio would repeat much of the projection for each read, and save little memory.
_MIN_BASE_TO_VIEW_RATIO = 8
# Smaller tiles would save little memory, and each tile reads the whole weight.
_MIN_TILE_ROWS = 16
# It takes row indices, counted as in a contiguous tensor, and returns those rows as a matrix.
Rows = Callable[[torch.Tensor], torch.Tensor]


class _MixesRows(Exception):
    """The value cannot be computed row by row."""

    pass


def read_by_rows(
    op: Any, pending: Pending, place: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Return `op(value, *args, **kwargs)` on `place`, computing the pending value in tiles.

    Return `NOT_BY_ROWS` if the op, or an op behind the value, does not treat each row alone.
    """
    like = pending.like
    if like.ndim < 2 or not like.numel():
        return NOT_BY_ROWS
    function: Callable[..., Any] | None
    row_ids = torch.arange(like.shape[:-1].numel(), device=place).view(like.shape[:-1])
    if op is aten.index.Tensor and _picks_rows(args[0], like):
        row_ids, function = op(row_ids, *args), None
    elif op is aten.gather.default and picks_from_each_row(like, *args[:2]):
        indices = args[1].flatten(0, -2)
        function = lambda tile, own: op(tile, -1, indices[own])  # noqa: E731
    elif op in _REDUCTIONS and (function := _over_the_last_dimension(op, like, args, kwargs)):
        pass
    elif op is aten._to_copy.default and kwargs.get("device") not in (None, place):
        function = lambda tile, _: op(tile, **{**kwargs, "non_blocking": False})  # noqa: E731
    else:
        return NOT_BY_ROWS
    reader = _RowReader(place)
    try:
        rows = reader.rows_of(pending)
    except _MixesRows:
        return NOT_BY_ROWS
    if function is None:
        return rows(row_ids.flatten()).view(*row_ids.shape, like.shape[-1])
    # A tile then takes about as much memory as the projection's input.
    height = max(row_ids.numel() * reader.width // like.shape[-1], _MIN_TILE_ROWS)
    tiles = [function(rows(each), each) for each in row_ids.flatten().split(height)]
    return tree_map(lambda *parts: _joined(parts, like), *tiles)


def few_rows(pending: Any, place: torch.device) -> torch.Tensor | None:
    """Return the pending value if it needs a small share of the projection's rows, or else None."""
    try:
        return _RowReader(place).small_value(pending)
    except _MixesRows:
        return None


def _picks_rows(indices: Sequence[Any], like: torch.Tensor) -> bool:
    """Return whether these indices leave the last dimension whole."""
    if not all(x is None or type(x) is torch.Tensor for x in indices):
        return False
    is_a_mask = [x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices]
    return sum(x.ndim if y else 1 for x, y in zip(indices, is_a_mask, strict=True)) < like.ndim


def picks_from_each_row(like: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    """Return whether `like.gather(dim, index)` gathers within each row, and from all rows."""
    return dim in (-1, like.ndim - 1) and index.shape[:-1] == like.shape[:-1]


def _joined(parts: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return torch.cat([*parts]).view(*like.shape[:-1], *parts[0].shape[1:])


def _over_the_last_dimension(
    op: Any, like: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """Return the reduction as a function of a tile, or None if it is over another dimension."""
    place = _REDUCTIONS[op]
    given = args[place] if place < len(args) else -1 if op is aten.topk.default else None
    if given not in (-1, like.ndim - 1, [-1], [like.ndim - 1]):
        return None
    last = [-1] if isinstance(given, list) else -1
    return lambda tile, _: op(tile, *args[:place], last, *args[place + 1 :], **kwargs)


class _RowReader:
    """An evaluator of pending ops for chosen rows. It raises `_MixesRows` where it cannot."""

    def __init__(self, place: torch.device) -> None:
        self._place, self.width = place, 0  # of the projection's input

    def rows_of(self, pending: Any) -> Rows:
        """Return a function that computes any rows of the pending value."""
        if not isinstance(pending, Pending) or pending.has_run:
            raise _MixesRows
        op, args, like = pending.op, pending.args, pending.like
        if is_a_view(op):
            return self._rows_of_a_view(pending)
        if op in _PRODUCTS[:2]:
            *bias, given, weight = map(peek, args)
            self.width = given.shape[-1]
            if bias and bias[0].ndim > 1:
                raise _MixesRows
            return lambda row_ids: pending.run((*bias, given[row_ids], weight), pending.kwargs)
        is_a_softmax = op in _SOFTMAXES and args[1] in (-1, like.ndim - 1)
        if not (is_a_softmax or op in _COPIES or torch.Tag.pointwise in op.tags):
            raise _MixesRows
        args = (args[0], -1, *args[2:]) if is_a_softmax else args
        operands = [self._operand(x, like) for x in args]
        named = {x: y for x, y in pending.kwargs.items() if x != "memory_format"}
        return lambda row_ids: pending.run([each(row_ids) for each in operands], named)

    def _operand(self, value: Any, like: torch.Tensor) -> Callable[[torch.Tensor], Any]:
        if isinstance(value, Pending) and value.like.shape == like.shape:
            return self.rows_of(value)
        if isinstance(value, Pending) and value.like.ndim > 1:
            raise _MixesRows
        if isinstance(value := peek(value), torch.Tensor) and value.ndim > 1:
            raise _MixesRows
        return lambda _: value

    def small_value(self, pending: Any) -> Any:
        """Return the pending value, computed from only a few of the projection's rows."""
        if not isinstance(pending, Pending) or pending.has_run or not pending.is_made:
            return peek(pending)
        base = _base_of(pending)
        if base is pending and pending.op in _PRODUCTS:
            raise _MixesRows
        if base is pending:
            return pending.run(*tree_map(self.small_value, (pending.args, pending.kwargs)))
        if base.like.numel() < _MIN_BASE_TO_VIEW_RATIO * pending.like.numel():
            value = self.small_value(base).contiguous()
            layout = pending.like.shape, pending.like.stride(), pending.like.storage_offset()
            return value.clone().view(pending.like.dtype).as_strided(*layout)
        like, width = pending.like, base.like.shape[-1]
        start, column = divmod(int(like.storage_offset()), width)
        steps = [divmod(step, width) for step in like.stride()]
        last = column + sum((size - 1) * x for size, (_, x) in zip(like.shape, steps, strict=True))
        sizes = [size if down else 1 for size, (down, _) in zip(like.shape, steps, strict=True)]
        is_few = _MIN_BASE_TO_VIEW_RATIO * math.prod(sizes) * width <= base.like.numel()
        if last >= width or any(map(all, steps)) or not is_few or like.dtype != base.like.dtype:
            raise _MixesRows
        all_rows = torch.arange(base.like.numel() // width, device=self._place)
        row_ids = all_rows.as_strided(sizes, [down for down, _ in steps], start)
        rows = self.rows_of(base)(row_ids.flatten()).contiguous().view(*sizes, width)
        strides = [own if down else x for own, (down, x) in zip(rows.stride(), steps, strict=False)]
        return rows.as_strided(like.shape, strides, column)

    def _rows_of_a_view(self, view: Pending) -> Rows:
        """Return the row function of a view, whose strides say which rows of its base it shows."""
        base, like = _base_of(view), view.like
        width, steps = base.like.shape[-1], (like.storage_offset(), *like.stride()[:-1])
        is_whole = (like.shape[-1], like.stride(-1), like.dtype) == (width, 1, base.like.dtype)
        if not is_whole or any(step % width for step in steps):
            raise _MixesRows
        rows, (offset, *strides) = self.rows_of(base), (step // width for step in steps)
        all_rows = torch.arange(base.like.numel() // width, device=self._place)
        shown = all_rows.as_strided(like.shape[:-1], strides, offset).flatten()
        return lambda row_ids: rows(shown[row_ids])


def _base_of(view: Pending) -> Pending:
    """Return the op behind a chain of views. If there are any views, it must be contiguous."""
    base: Any = view
    while isinstance(base, Pending) and not base.has_run and is_a_view(base.op):
        base = base.args[0]
    if not isinstance(base, Pending):
        raise _MixesRows
    if base is not view and not (base.like.ndim and base.like.is_contiguous()):
        raise _MixesRows
    return base
