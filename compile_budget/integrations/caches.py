"""A cache of keys and values that nobody asked for. It stays empty unless it is read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from compile_budget.compat.autograd import autocast_now
from compile_budget.compat.private import tree_leaves, tree_map_only
from compile_budget.device.protocol import Device
from compile_budget.errors import UsageError
from compile_budget.integrations.transformers import caches_among
from compile_budget.step.limits import limit_of
from compile_budget.step.recompute import random_as, random_state

_TOO_LATE = (
    "This cache was not filled, and the model or its inputs may have changed since. Under "
    "device_memory, as under gradient checkpointing, a forward with gradients fills it only on "
    "request. Pass use_cache=True to the model."
)


class Rerun:
    """Make it before a model's call. It can repeat that in plain eager, until anything changes."""

    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], device: Device
    ) -> None:
        self._model, self._arguments, self._device = model, (args, kwargs), device
        self._autocast, self._random = autocast_now(device.place.type), random_state(device)

    def fills(self, cache: Any, limited: Callable[[], AbstractContextManager[Any]]) -> None:
        """Call it once the model has returned. The call is repeated inside `limited()`."""
        self._arguments = tree_map_only(torch.Tensor, _kept, self._arguments)
        self._limited, self._before = limited, self._state()
        parts = [cache, *caches_among((), vars(cache))]
        fill = functools.partial(self._fill, [*map(weakref.ref, parts)])
        for each in parts:
            each.__class__, each._fill = _unfilled(each.__class__), fill

    def _state(self) -> Any:
        """Versions miss some updates, but each of those follows a backward or is a step."""
        tensors = (x for x in tree_leaves(self._arguments) if isinstance(x, torch.Tensor))
        versions = [
            (x._version, x.requires_grad)
            for x in (*self._model.parameters(), *tensors)
            if not x.is_inference()
        ]
        return versions, [x.training for x in self._model.modules()], limit_of(self._device).events

    @torch.compiler.disable
    def _fill(self, references: Sequence[Any]) -> None:
        if self._state() != self._before:
            raise UsageError(_TOO_LATE)
        args, kwargs = self._arguments
        with (
            self._limited(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(**self._autocast),
            random_as(self._random, self._device),
        ):
            leaves = tree_leaves(self._model._call_impl(*args, **kwargs), is_leaf=_is_a_cache)
        if not (made := caches_among(leaves, {})):
            raise UsageError(_TOO_LATE)
        parts = [made[0], *caches_among((), vars(made[0]))]
        for reference, real in zip(references, parts, strict=True):
            if (each := reference()) is not None:
                each.__class__, each.__dict__ = type(real), dict(vars(real))


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer of tokens may be written again in ways that no version shows."""
    return tensor if tensor.is_floating_point() else tensor.clone()


def _is_a_cache(value: Any) -> bool:
    return bool(caches_among([value], {}))


@functools.cache
def _unfilled(kind: Any) -> type:
    def filled(cache: Any) -> Any:
        cache._fill()
        return cache

    members = {
        "layers": property(lambda cache: filled(cache).layers),
        "__reduce_ex__": lambda cache, protocol: filled(cache).__reduce_ex__(protocol),
        "__repr__": lambda _: f"{kind.__name__}(not filled yet)",
    }
    return type(kind.__name__, (kind,), members)
