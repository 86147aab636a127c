"""Find the tensors, optimizers and DDP wrappers that a script can reach from its variables.

`gc.get_objects` is no substitute: it would also return the tuples that other threads are still
building, and Python cannot finish a tuple that something else refers to.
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
_WANTED_TYPES = (torch.Tensor, torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel)
_PACKAGE = str(Path(__file__).parent.parent)
_LIBRARIES = (_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# The search skips objects from these modules, which are many and hold no tensor data. It also skips
# our own, which are counted separately.
_SKIPPED = ("torch._dynamo.", "torch._inductor.", "torch._guards", "torch.fx.", "sympy.")
# These are the exceptions, whose objects can hold the script's models and tensors.
_SEARCHED = ("torch._dynamo.eval_frame", "compile_budget.runtime.lazy", "compile_budget.tools.")
# A longer list that starts and ends with a number or a string is taken for data, such as tokens,
# and skipped to save time. A shorter one is cheap to search, and may mix in tensors.
_MAX_LIST_LEN = 64


def census(roots: Iterable[Any] = ()) -> list[Any]:
    """Return the tensors, optimizers and DDP wrappers that are reachable.

    The search starts from `roots`, the running functions' locals and the script's own modules.
    """
    modules = [vars(x) for x in [*sys.modules.values()] if issubclass(type(x), ModuleType)]
    own = [x for x in modules if x.get("__name__") == "__main__" or _is_script(x.get("__file__"))]
    names = {x.get("__name__") for x in own}
    seen = {id(x): x for x in modules}  # Holding the objects keeps their ids from being reused.
    level, found = [*roots, *_variables(), *gc.get_referents(*own)], []
    while level:
        entered = []
        for item in filter(gc.is_tracked, level):
            if id(item) in seen:
                continue
            seen[id(item)], kind = item, type(item)
            if issubclass(kind, _WANTED_TYPES):
                found.append(item)
            if issubclass(kind, type):
                entered += [item] * (vars(item).get("__module__") in names)
            elif _is_searched(kind) and not (kind in (list, tuple) and _is_data(item)):
                entered.append(item)
        level = gc.get_referents(*entered)
    return found


def among(found: list[Any], kind: type[Kind]) -> list[Kind]:
    """Return the items of type `kind`. It avoids `isinstance`, which would wake lazy objects."""
    return [item for item in found if issubclass(type(item), kind)]


def parameters_among(found: list[Any]) -> list[torch.nn.Parameter]:
    """Return the parameters. A sharded one has another type, and only `isinstance` finds it."""
    return [x for x in among(found, torch.Tensor) if isinstance(x, torch.nn.Parameter)]


def _variables() -> Iterator[Any]:
    for frame in frames():
        if not frame.f_code.co_filename.startswith(_PACKAGE) or _is_a_tool(frame.f_code):
            yield from variables_of(frame)


def _is_a_tool(code: CodeType) -> bool:
    """Return whether `code` is from one of our commands, which hold a model as a script would."""
    return code.co_filename.startswith(f"{_PACKAGE}/tools")


def _is_script(file: Any) -> bool:
    return type(file) is str and not file.startswith(_LIBRARIES) and "-packages" not in file


@functools.lru_cache(1 << 12)
def _is_searched_in(module: str) -> bool:
    return module.startswith(_SEARCHED) or not module.startswith((*_SKIPPED, "compile_budget."))


def _is_searched(kind: type) -> bool:
    module = kind.__module__
    return not issubclass(kind, ModuleType) and (type(module) is not str or _is_searched_in(module))


def _is_data(items: Any) -> bool:
    return len(items) > _MAX_LIST_LEN and {*map(type, items[:1] + items[-1:])} <= {int, float, str}
