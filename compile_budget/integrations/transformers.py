"""What Hugging Face's models and trainers need, so that their blocks can be recomputed."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from compile_budget.errors import UsageError

_REPEATED_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def caches_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return [value for value in (*args, *kwargs.values()) if isinstance(value, kind)]


def asks_for_a_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return bool(kwargs.get("use_cache") or caches_among(args, kwargs))


def cached_length(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    layers = (x for cache in caches_among(args, kwargs) for x in getattr(cache, "layers", ()))
    keys = (getattr(layer, "keys", None) for layer in layers)
    return max((x.shape[-2] for x in keys if getattr(x, "ndim", 0) > 1), default=0)  # type: ignore[union-attr]


def entrances(module: nn.Module) -> Iterator[int]:
    """Return the ids of the modules that a script calls itself, down to Hugging Face's model."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    yield id(module)
    for child in () if isinstance(module, kind) else module.children():
        yield from entrances(child)


def is_empty(cache: Any) -> bool:
    parts = [
        getattr(cache, name, None) for name in ("self_attention_cache", "cross_attention_cache")
    ]
    layers = (x for each in (cache, *parts) for x in getattr(each, "layers", ()))
    return not any(getattr(layer, "is_initialized", False) for layer in layers)


def without(cache: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return a block's arguments as gradient checkpointing would give them."""
    kwargs = {name: None if value is cache else value for name, value in kwargs.items()}
    kwargs |= {"use_cache": False} if "use_cache" in kwargs else {}
    return tuple(None if value is cache else value for value in args), kwargs


def fill_when_read(cache: Any, run_again: Callable[[], Any]) -> None:
    """`run_again` repeats the model's call with its cache, and returns what the model does."""
    parts = [cache, *caches_among((), vars(cache))]
    references = [*map(weakref.ref, parts)]

    def fill() -> None:
        if not (made := caches_among(tree_leaves(run_again(), is_leaf=_is_a_cache), {})):
            raise UsageError(
                "This cache was not filled. Under device_memory, as under gradient checkpointing, "
                "a forward with gradients fills it only on request. Pass use_cache=True."
            )
        for reference, real in zip(
            references, [made[0], *caches_among((), vars(made[0]))], strict=True
        ):
            if (each := reference()) is not None:
                each.__class__ = type(real)
                each.__dict__ = dict(vars(real))

    for each in parts:
        each.__class__, each._fill = _unfilled(each.__class__), fill


def _is_a_cache(value: Any) -> bool:
    return bool(caches_among([value], {}))


@functools.cache
def _unfilled(kind: Any) -> type:
    def layers(cache: Any) -> Any:
        cache._fill()
        return cache.layers

    described = {"__repr__": lambda _: f"{kind.__name__}(not filled yet)"}
    return type(kind.__name__, (kind,), {"layers": property(layers)} | described)


def is_checkpointed(block: nn.Module) -> bool:
    return bool(
        vars(block).get("gradient_checkpointing")
    ) and "_gradient_checkpointing_func" in vars(block)


@contextmanager
def without_its_checkpoint(block: nn.Module) -> Iterator[None]:
    was_on = is_checkpointed(block)
    vars(block).update({"gradient_checkpointing": False} if was_on else {})
    try:
        yield
    finally:
        vars(block).update({"gradient_checkpointing": True} if was_on else {})


def drop_repeated_hooks(embeddings: Sequence[nn.Module]) -> None:
    """TRL adds the same hook again at each step, and Dynamo would compile again for each."""
    for hooks in (each._forward_hooks for each in embeddings):
        names = {key: getattr(hook, "__qualname__", "") for key, hook in hooks.items()}
        for key in [key for key, name in names.items() if name == _REPEATED_HOOK][1:]:
            del hooks[key]
