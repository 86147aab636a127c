"""Fill a key-value cache that the script did not ask for only if it is read.

Blocks run without the cache so that they can be recomputed. A read runs the model again.
"""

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

_STALE_CACHE_MESSAGE = (
    "This cache was not filled, and the model or its inputs may have changed since. Under "
    "device_memory, as under gradient checkpointing, a forward with gradients fills it only on "
    "request. Pass use_cache=True to the model."
)


class Rerun:
    """A record of a model's call, from which it can be repeated in eager until anything changes.

    Create it before the call, as it captures the random and autocast state.
    """

    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], device: Device
    ) -> None:
        self._model, self._arguments, self._device = model, (args, kwargs), device
        self._autocast, self._random = autocast_now(device.place.type), random_state(device)

    def fills(self, cache: Any, limited: Callable[[], AbstractContextManager[Any]]) -> None:
        """Make the empty `cache` fill itself when read, by repeating the call inside `limited()`.

        Call it once the model has returned.
        """
        self._arguments = tree_map_only(torch.Tensor, _snapshot_input, self._arguments)
        self._limited, self._before = limited, self._state()
        parts = [cache, *caches_among((), vars(cache))]
        fill = functools.partial(self._fill, [*map(weakref.ref, parts)])
        for each in parts:
            each.__class__, each._fill = _unfilled_class(each.__class__), fill

    def _state(self) -> Any:
        """Return a value that changes when the model or its inputs may have changed.

        Version counters miss some updates, but each of those follows a backward or is an
        optimizer's step, which the device's limit counts.
        """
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
            raise UsageError(_STALE_CACHE_MESSAGE)
        args, kwargs = self._arguments
        with (
            self._limited(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(**self._autocast),
            random_as(self._random, self._device),
        ):
            leaves = tree_leaves(self._model._call_impl(*args, **kwargs), is_leaf=_is_a_cache)
        if not (caches := caches_among(leaves, {})):
            raise UsageError(_STALE_CACHE_MESSAGE)
        parts = [caches[0], *caches_among((), vars(caches[0]))]
        for reference, real in zip(references, parts, strict=True):
            if (each := reference()) is not None:
                each.__class__, each.__dict__ = type(real), dict(vars(real))


def _snapshot_input(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a non-float input: a buffer of tokens may be rewritten without a version change."""
    return tensor if tensor.is_floating_point() else tensor.clone()


def _is_a_cache(value: Any) -> bool:
    return bool(caches_among([value], {}))


@functools.cache
def _unfilled_class(cache_class: Any) -> type:
    """Return a subclass of this cache class that fills itself when it is read or pickled."""

    def filled(cache: Any) -> Any:
        cache._fill()
        return cache

    members = {
        "layers": property(lambda cache: filled(cache).layers),
        "__reduce_ex__": lambda cache, protocol: filled(cache).__reduce_ex__(protocol),
        "__repr__": lambda _: f"{cache_class.__name__}(not filled yet)",
    }
    return type(cache_class.__name__, (cache_class,), members)
