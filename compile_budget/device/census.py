"""All live tensors, and what holds memory for them. Only the garbage collector knows them all."""

from __future__ import annotations

import gc
import weakref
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
    """An instance refers to its class.

    A list of all objects would also hold the tuples that other threads are still building, and
    Python cannot finish a tuple that something else refers to.
    """
    kinds = [*_KINDS]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted = {*kinds}
    return [item for item in gc.get_referrers(*wanted) if type(item) in wanted]
