"""The tensors and optimizers that a script can reach from its variables.

The garbage collector's lists would also have the tuples that other threads are still building,
and Python cannot finish a tuple that something else refers to.
"""

from __future__ import annotations

import functools
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch

from compile_budget.compat.dynamo import frames, variables_of

Kind = TypeVar("Kind")
_WANTED = (torch.Tensor, torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel)
_PACKAGE = str(Path(__file__).parent.parent)
_LIBRARIES = (_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# Compilers' objects are many and hold no values, and what we hold is counted apart.
_NOT_ENTERED = ("torch._dynamo.", "torch._inductor.", "torch._guards", "torch.fx.", "sympy.")
_ENTERED = ("torch._dynamo.eval_frame", "compile_budget.runtime.lazy", "compile_budget.tools.")
_LONG = 64  # A longer list that starts and ends with a number or text, such as tokens, is left out.


def census(roots: Iterable[Any] = ()) -> list[Any]:
    """Start from these, the running functions' variables, and those of the script's own modules."""
    modules = [vars(x) for x in [*sys.modules.values()] if issubclass(type(x), ModuleType)]
    own = [x for x in modules if x.get("__name__") == "__main__" or _is_own(x.get("__file__"))]
    names = {x.get("__name__") for x in own}
    seen = {id(x): x for x in modules}  # It holds them, so that no id is used again.
    level, found = [*roots, *_variables(), *gc.get_referents(*own)], []
    while level:
        entered = []
        for item in filter(gc.is_tracked, level):
            if id(item) in seen:
                continue
            seen[id(item)], kind = item, type(item)
            if issubclass(kind, _WANTED):
                found.append(item)
            if issubclass(kind, type):
                entered += [item] * (vars(item).get("__module__") in names)
            elif _is_entered(kind) and not (kind in (list, tuple) and _is_data(item)):
                entered.append(item)
        level = gc.get_referents(*entered)
    return found


def among(found: list[Any], kind: type[Kind]) -> list[Kind]:
    """`isinstance` would wake lazy objects."""
    return [item for item in found if issubclass(type(item), kind)]


def parameters_among(found: list[Any]) -> list[torch.nn.Parameter]:
    """A sharded one is of another class, and only says that it is a parameter."""
    return [x for x in among(found, torch.Tensor) if isinstance(x, torch.nn.Parameter)]


def _variables() -> Iterator[Any]:
    for frame in frames():
        if not frame.f_code.co_filename.startswith(_PACKAGE) or _is_a_tool(frame.f_code):
            yield from variables_of(frame)


def _is_a_tool(code: CodeType) -> bool:
    """Our commands hold a workload as a script would."""
    return code.co_filename.startswith(f"{_PACKAGE}/tools")


def _is_own(file: Any) -> bool:
    return type(file) is str and not file.startswith(_LIBRARIES) and "-packages" not in file


@functools.lru_cache(1 << 12)
def _is_entered_in(module: str) -> bool:
    return module.startswith(_ENTERED) or not module.startswith((*_NOT_ENTERED, "compile_budget."))


def _is_entered(kind: type) -> bool:
    module = kind.__module__
    return not issubclass(kind, ModuleType) and (type(module) is not str or _is_entered_in(module))


def _is_data(items: Any) -> bool:
    return len(items) > _LONG and {*map(type, items[:1] + items[-1:])} <= {int, float, str}
