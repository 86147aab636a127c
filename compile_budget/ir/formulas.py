"""Symbolic sizes as Python expressions, which are quick to evaluate and can be cached."""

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
_NAMES = {"math": math, "torch": torch}


class Size(NamedTuple):
    """The size of one call of a graph."""

    values: Values
    elements: int  # of its activations among the inputs
    scale: float = 1.0  # for a batch that is only imagined, how much its static sizes grow


class Formulas(NamedTuple):
    source: str

    def __call__(self, values: Values | Mapping[str, Any]) -> tuple[Any, ...]:
        return eval(_code(self.source), _NAMES, dict(values))  # type: ignore[no-any-return]


@functools.lru_cache(1 << 10)
def _code(source: str) -> Any:
    return compile(source, "<sizes>", "eval")


def formulas_of(expressions: Iterable[Any]) -> Formulas:
    printed = (f"{PythonPrinter().doprint(sympy.sympify(each))}, " for each in expressions)
    return Formulas(f"({''.join(printed)})")


def expression_of(size: Any) -> Any:
    """A size that depends on data stays at what was planned for."""
    is_known = isinstance(size, torch.SymInt) and size.node.hint is not None
    is_known = is_known and not size.node.is_nested_int()
    return size.node.expr if is_known else sympy.Integer(concrete(size))


def elements_in(tensor: torch.Tensor) -> Any:
    return sympy.Mul(*map(expression_of, sizes_of(tensor)))
