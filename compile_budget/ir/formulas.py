"""Turn symbolic sizes into Python expressions, which are quick to evaluate and can be cached."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from compile_budget.compat.private import PythonPrinter
from compile_budget.ir.sizes import concrete, sizes_of

Values = tuple[tuple[str, int], ...]  # each symbol's name with its number
_EVAL_GLOBALS = {"math": math, "torch": torch}


class Size(NamedTuple):
    """The size of one call of a graph."""

    values: Values
    elements: int  # the total over the inputs that are activations
    scale: float = 1.0  # for a hypothetical batch, the factor by which its static sizes grow


class Formulas(NamedTuple):
    """The source of a tuple of expressions. Call it with the symbols' values to evaluate them."""

    source: str

    def __call__(self, values: Values | Mapping[str, Any]) -> tuple[Any, ...]:
        return eval(_code(self.source), _EVAL_GLOBALS, dict(values))  # type: ignore[no-any-return]


@functools.lru_cache(1 << 10)
def _code(source: str) -> Any:
    return compile(source, "<sizes>", "eval")


def formulas_of(expressions: Iterable[Any]) -> Formulas:
    """Print these SymPy expressions or numbers as Python."""
    printed = (f"{PythonPrinter().doprint(sympy.sympify(each))}, " for each in expressions)
    return Formulas(f"({''.join(printed)})")


def expression_of(size: Any) -> Any:
    """Return a size as a SymPy expression. A data-dependent size becomes its planned number."""
    is_known = isinstance(size, torch.SymInt) and size.node.hint is not None
    is_known = is_known and not size.node.is_nested_int()
    return size.node.expr if is_known else sympy.Integer(concrete(size))


def elements_in(tensor: torch.Tensor) -> Any:
    """Return the tensor's number of elements as a SymPy expression."""
    return sympy.Mul(*map(expression_of, sizes_of(tensor)))
