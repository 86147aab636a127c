"""All live tensors, and what holds memory for them. Only the garbage collector knows them all."""

from __future__ import annotations

import gc
import weakref
from itertools import chain, compress, starmap, tee
from typing import Any, TypeVar

import torch

Kind = TypeVar("Kind")
_KINDS = (torch.Tensor, torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel)


class _Frozen:
    """The collector does not list these. Freezing them again freezes all else, so it is rare."""

    count = 0
    found: tuple[weakref.ref[Any], ...] = ()


def census() -> list[Any]:
    if gc.get_freeze_count() > _Frozen.count:
        gc.collect()
        gc.unfreeze()
        _Frozen.found = tuple(map(weakref.ref, _listed()))
        gc.freeze()
        _Frozen.count = gc.get_freeze_count()
    frozen = (item for reference in _Frozen.found if (item := reference()) is not None)
    return [*{id(item): item for item in (*frozen, *_listed())}.values()]


def among(found: list[Any], kind: type[Kind]) -> list[Kind]:
    """`isinstance` would wake lazy objects."""
    return [item for item in found if issubclass(type(item), kind)]


def parameters_among(found: list[Any]) -> list[torch.nn.Parameter]:
    """A sharded one is of another class, and only says that it is a parameter."""
    return [x for x in among(found, torch.Tensor) if isinstance(x, torch.nn.Parameter)]


def _listed() -> list[Any]:
    """The list of all objects is made, read and dropped within one call of C.

    Another thread that ran meanwhile could not finish a tuple that the list refers to.
    """
    kinds = [*_KINDS]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    is_wanted, everything = frozenset(kinds).__contains__, starmap(gc.get_objects, [()])
    objects, again = tee(chain.from_iterable(everything))
    found = compress(objects, map(is_wanted, map(type, again)))
    del objects, again
    return [*found]
