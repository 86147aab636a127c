"""Keep a graph that Dynamo traced, so that it can be compiled again after Dynamo has finished."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx

from compile_budget.capture.frame import Capture
from compile_budget.compat.functions import for_eager
from compile_budget.compat.tracing import Tracing
from compile_budget.ir.formulas import Formulas, Size, elements_in, expression_of, formulas_of
from compile_budget.ir.sizes import concrete, planned_sizes, sizes_of


class Trace:
    """A Dynamo graph with the tracing state that is needed to compile it for any size.

    Its inputs are fake tensors, so it keeps no model alive.
    """

    def __init__(self, module: fx.GraphModule, capture: Capture, tracing: Tracing) -> None:
        self.module, self.capture, self._tracing = module, capture, tracing
        self._symbol_positions = _positions_of_symbols(tracing.inputs)
        activations = [x for x in capture.batch if x.requires_grad] or capture.batch
        self._expression = sympy.Add(*map(elements_in, activations))
        self._elements = formulas_of([self._expression])
        self._first_guard = len(tracing.guards())
        self._guards = formulas_of([])

    @property
    def inputs(self) -> Sequence[Any]:
        return self._tracing.inputs

    @functools.cached_property
    def in_eager(self) -> Callable[..., Any]:
        """The graph as a function that runs op by op."""
        return for_eager(self.module).forward

    @property
    def is_dynamic(self) -> bool:
        return bool(self._symbol_positions)

    def size_of(self, args: Sequence[Any]) -> Size:
        """Return the size of a call with these arguments, or with the traced ones."""
        values = tuple(
            (name, concrete(_size_at(args[position], axis)))
            for name, (position, axis) in self._symbol_positions.items()
        )
        return Size(values, self._elements_at(values))

    def size_for(self, sizes: Sequence[tuple[torch.SymInt, int]]) -> Size:
        """Return the size at which these dynamic sizes have these numbers."""
        with planned_sizes(sizes):
            return self.size_of(self.inputs)

    def shapes_at(self, size: Size) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that the batch's inputs have at this size."""
        with planned_sizes(self.symbols_at(size)):
            return tuple(tuple(map(concrete, shape)) for shape in self.capture.sizes.values())

    def _elements_at(self, values: Any) -> int:
        return max(int(self._elements(values)[0]), 1)

    def scaled(self, size: Size, factor: float) -> Size:
        """Return a size with `factor` times the elements, by changing the longest dynamic size.

        What that does not achieve, as in a static graph, is left in `Size.scale`.
        """
        values, elements = size.values, max(round(size.elements * factor), 1)
        names = {symbol.name for symbol in self._expression.free_symbols}
        if longest := max((number for name, number in values if name in names), default=0):

            def stretched(by: float) -> Any:
                # Dynamo specializes sizes 0 and 1, so a dynamic size is at least 2.
                return tuple((x, max(round(y * by), 2) if y == longest else y) for x, y in values)

            now = self._elements_at(values)
            # The elements may grow faster than the length, as a square mask's do.
            power = math.log2(max(self._elements_at(stretched(2)) / now, 2))
            values = stretched((elements / now) ** (1 / power))
        return Size(values, elements, elements / self._elements_at(values))

    def suits(self, size: Size) -> bool:
        """Return whether this size passes the guards that were added after Dynamo finished.

        Inductor makes assumptions about sizes too late for Dynamo's own guards to check them.
        """
        return all(self._guards(size.values))

    def retraced(self, size: Size) -> Trace:
        """Return the same graph without those later guards, as if it were traced at this size."""
        return Trace(self.module, self.capture, self._tracing.at(dict(size.values), _evaluated))

    def symbols_at(self, size: Size) -> list[tuple[torch.SymInt, int]]:
        """Return each dynamic size with its number at `size`, as `planned_sizes` takes them."""
        symbols = (
            _size_at(self.inputs[position], axis)
            for position, axis in self._symbol_positions.values()
        )
        return [(x, number) for x, (_, number) in zip(symbols, size.values, strict=True)]

    @contextmanager
    def resumed(self, size: Size) -> Iterator[None]:
        """Restore the tracing state, so that the graph can run on `inputs` or compile for `size`.

        Guards that are added meanwhile are recorded for `suits`.
        """
        try:
            with self._tracing.resumed(), planned_sizes(self.symbols_at(size)):
                yield
        finally:
            added = self._tracing.guards()[self._first_guard :]
            known = (
                x
                for x in added
                if {y.name for y in x.free_symbols} <= self._symbol_positions.keys()
            )
            self._guards = formulas_of(known)


def _evaluated(sizes: Sequence[Any], values: dict[str, Any]) -> tuple[Any, ...]:
    formulas: Formulas = formulas_of(map(expression_of, sizes))
    return formulas(values)


def _size_at(value: Any, axis: int | None) -> Any:
    return value if axis is None else sizes_of(value)[axis]


def _positions_of_symbols(inputs: Sequence[Any]) -> dict[str, tuple[int, int | None]]:
    """Map each symbol's name to an input's position, and its dimension if that is a tensor."""
    positions: dict[str, tuple[int, int | None]] = {}
    for position, value in enumerate(inputs):
        is_tensor = isinstance(value, torch.Tensor)
        for axis, size in enumerate(sizes_of(value)) if is_tensor else [(None, value)]:
            if isinstance(size, torch.SymInt) and (symbol := expression_of(size)).is_Symbol:
                positions.setdefault(symbol.name, (position, axis))
    return dict(sorted(positions.items()))
