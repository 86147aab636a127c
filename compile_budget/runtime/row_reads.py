"""Read a lazy output one range of rows after another, where it need not exist whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compile_budget.compat.private import tree_map
from compile_budget.runtime.pending import Pending, is_a_view, peek

aten = torch.ops.aten
NOT_BY_ROWS = object()
# These make each row narrow. With each stands the place of its dimension among its other arguments.
_REDUCTIONS = {
    **dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim), 0),
    **dict.fromkeys((aten.amax.default, aten.amin.default, aten.logsumexp.default), 0),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim), 0),
    aten.topk.default: 1,
}
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
_FEW = 8  # A view with at most one row in so many is made alone.
_FEWEST_ROWS = 16  # of a tile
# It gets the numbers of rows, in the order of a contiguous tensor, and returns them as a matrix.
Rows = Callable[[torch.Tensor], torch.Tensor]


class _MixesRows(Exception):
    pass


def read_by_rows(
    op: Any, pending: Pending, place: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Return the result of an op on this value and these further arguments, or `NOT_BY_ROWS`."""
    like = pending.like
    if like.ndim < 2 or not like.numel():
        return NOT_BY_ROWS
    function: Callable[..., Any] | None
    numbers = torch.arange(like.shape[:-1].numel(), device=place).view(like.shape[:-1])
    if op is aten.index.Tensor and _picks_rows(args[0], like):
        numbers, function = op(numbers, *args), None
    elif op is aten.gather.default and picks_from_each_row(like, *args[:2]):
        indices = args[1].flatten(0, -2)
        function = lambda tile, own: op(tile, -1, indices[own])  # noqa: E731
    elif op in _REDUCTIONS and (function := _over_the_last_dimension(op, like, args, kwargs)):
        pass
    elif op is aten._to_copy.default and kwargs.get("device") not in (None, place):
        function = lambda tile, _: op(tile, **{**kwargs, "non_blocking": False})  # noqa: E731
    else:
        return NOT_BY_ROWS
    reader = _Reader(place)
    try:
        rows = reader.rows_of(pending)
    except _MixesRows:
        return NOT_BY_ROWS
    if function is None:
        return rows(numbers.flatten()).view(*numbers.shape, like.shape[-1])
    # A tile then takes about as much as the projection's input.
    height = max(numbers.numel() * reader.width // like.shape[-1], _FEWEST_ROWS)
    tiles = [function(rows(each), each) for each in numbers.flatten().split(height)]
    return tree_map(lambda *parts: _joined(parts, like), *tiles)


def few_rows(pending: Any, place: torch.device) -> torch.Tensor | None:
    """Return its value if it comes from a small share of the projection's rows, and else None."""
    try:
        return _Reader(place).small_value(pending)
    except _MixesRows:
        return None


def _picks_rows(indices: Sequence[Any], like: torch.Tensor) -> bool:
    if not all(x is None or type(x) is torch.Tensor for x in indices):
        return False
    is_a_mask = [x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices]
    return sum(x.ndim if y else 1 for x, y in zip(indices, is_a_mask, strict=True)) < like.ndim


def picks_from_each_row(like: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    return dim in (-1, like.ndim - 1) and index.shape[:-1] == like.shape[:-1]


def _joined(parts: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return torch.cat([*parts]).view(*like.shape[:-1], *parts[0].shape[1:])


def _over_the_last_dimension(
    op: Any, like: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any] | None:
    place = _REDUCTIONS[op]
    given = args[place] if place < len(args) else -1 if op is aten.topk.default else None
    if given not in (-1, like.ndim - 1, [-1], [like.ndim - 1]):
        return None
    last = [-1] if isinstance(given, list) else -1
    return lambda tile, _: op(tile, *args[:place], last, *args[place + 1 :], **kwargs)


class _Reader:
    def __init__(self, place: torch.device) -> None:
        self._place, self.width = place, 0  # of the projection's input

    def rows_of(self, pending: Any) -> Rows:
        if not isinstance(pending, Pending) or pending.has_run:
            raise _MixesRows
        op, args, like = pending.op, pending.args, pending.like
        if is_a_view(op):
            return self._of_a_view(pending)
        if op in _PRODUCTS[:2]:
            *bias, given, weight = map(peek, args)
            self.width = given.shape[-1]
            if bias and bias[0].ndim > 1:
                raise _MixesRows
            return lambda numbers: pending.run((*bias, given[numbers], weight), pending.kwargs)
        is_a_softmax = op in _SOFTMAXES and args[1] in (-1, like.ndim - 1)
        if not (is_a_softmax or op in _COPIES or torch.Tag.pointwise in op.tags):
            raise _MixesRows
        args = (args[0], -1, *args[2:]) if is_a_softmax else args
        operands = [self._operand(x, like) for x in args]
        named = {x: y for x, y in pending.kwargs.items() if x != "memory_format"}
        return lambda numbers: pending.run([each(numbers) for each in operands], named)

    def _operand(self, value: Any, like: torch.Tensor) -> Callable[[torch.Tensor], Any]:
        if isinstance(value, Pending) and value.like.shape == like.shape:
            return self.rows_of(value)
        if isinstance(value, Pending) and value.like.ndim > 1:
            raise _MixesRows
        if isinstance(value := peek(value), torch.Tensor) and value.ndim > 1:
            raise _MixesRows
        return lambda _: value

    def small_value(self, pending: Any) -> Any:
        if not isinstance(pending, Pending) or pending.has_run or not pending.is_made:
            return peek(pending)
        base = _base_of(pending)
        if base is pending and pending.op in _PRODUCTS:
            raise _MixesRows
        if base is pending:
            return pending.run(*tree_map(self.small_value, (pending.args, pending.kwargs)))
        if base.like.numel() < _FEW * pending.like.numel():
            value = self.small_value(base).contiguous()
            layout = pending.like.shape, pending.like.stride(), pending.like.storage_offset()
            return value.clone().view(pending.like.dtype).as_strided(*layout)
        like, width = pending.like, base.like.shape[-1]
        start, column = divmod(int(like.storage_offset()), width)
        steps = [divmod(step, width) for step in like.stride()]
        last = column + sum((size - 1) * x for size, (_, x) in zip(like.shape, steps, strict=True))
        sizes = [size if down else 1 for size, (down, _) in zip(like.shape, steps, strict=True)]
        is_few = _FEW * math.prod(sizes) * width <= base.like.numel()
        if last >= width or any(map(all, steps)) or not is_few or like.dtype != base.like.dtype:
            raise _MixesRows
        every = torch.arange(base.like.numel() // width, device=self._place)
        numbers = every.as_strided(sizes, [down for down, _ in steps], start)
        rows = self.rows_of(base)(numbers.flatten()).contiguous().view(*sizes, width)
        strides = [own if down else x for own, (down, x) in zip(rows.stride(), steps, strict=False)]
        return rows.as_strided(like.shape, strides, column)

    def _of_a_view(self, view: Pending) -> Rows:
        """Its strides say which rows of its base it shows."""
        base, like = _base_of(view), view.like
        width, steps = base.like.shape[-1], (like.storage_offset(), *like.stride()[:-1])
        is_whole = (like.shape[-1], like.stride(-1), like.dtype) == (width, 1, base.like.dtype)
        if not is_whole or any(step % width for step in steps):
            raise _MixesRows
        rows, (offset, *strides) = self.rows_of(base), (step // width for step in steps)
        every = torch.arange(base.like.numel() // width, device=self._place)
        shown = every.as_strided(like.shape[:-1], strides, offset).flatten()
        return lambda numbers: rows(shown[numbers])


def _base_of(view: Pending) -> Pending:
    base: Any = view
    while isinstance(base, Pending) and not base.has_run and is_a_view(base.op):
        base = base.args[0]
    if not isinstance(base, Pending):
        raise _MixesRows
    if base is not view and not (base.like.ndim and base.like.is_contiguous()):
        raise _MixesRows
    return base
