"""Adapt to Hugging Face's caches, checkpointing and hooks, so that blocks can be recomputed."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

_REPEATED_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def caches_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that are key-value caches of transformers."""
    base_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return [value for value in (*args, *kwargs.values()) if isinstance(value, base_class)]


def asks_for_a_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call passes `use_cache=True` or a key-value cache."""
    return bool(kwargs.get("use_cache") or caches_among(args, kwargs))


def cached_length(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Return the most tokens that a cache among the arguments holds, or 0."""
    layers = (x for cache in caches_among(args, kwargs) for x in getattr(cache, "layers", ()))
    keys = (getattr(layer, "keys", None) for layer in layers)
    return max((x.shape[-2] for x in keys if getattr(x, "ndim", 0) > 1), default=0)  # type: ignore[union-attr]


def entry_module_ids(module: nn.Module) -> Iterator[int]:
    """Yield the ids of the module and its descendants, down to any `PreTrainedModel`.

    These are the modules that a script calls itself.
    """
    base_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    yield id(module)
    for child in () if isinstance(module, base_class) else module.children():
        yield from entry_module_ids(child)


def is_empty(cache: Any) -> bool:
    """Return whether no layer of the cache has been initialized, in any of its parts."""
    parts = [
        getattr(cache, name, None) for name in ("self_attention_cache", "cross_attention_cache")
    ]
    layers = (x for each in (cache, *parts) for x in getattr(each, "layers", ()))
    return not any(getattr(layer, "is_initialized", False) for layer in layers)


def without(cache: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return a block's `(args, kwargs)` without the cache, as checkpointing passes them."""
    kwargs = {name: None if value is cache else value for name, value in kwargs.items()}
    kwargs |= {"use_cache": False} if "use_cache" in kwargs else {}
    return tuple(None if value is cache else value for value in args), kwargs


def is_checkpointed(block: nn.Module) -> bool:
    """Return whether transformers' gradient checkpointing is on for this block."""
    return bool(
        vars(block).get("gradient_checkpointing")
    ) and "_gradient_checkpointing_func" in vars(block)


@contextmanager
def without_its_checkpoint(block: nn.Module) -> Iterator[None]:
    """Turn transformers' gradient checkpointing off for this block, temporarily."""
    was_on = is_checkpointed(block)
    vars(block).update({"gradient_checkpointing": False} if was_on else {})
    try:
        yield
    finally:
        vars(block).update({"gradient_checkpointing": True} if was_on else {})


def drop_repeated_hooks(embeddings: Sequence[nn.Module]) -> None:
    """Remove all but the first `enable_input_require_grads` hook from each embedding.

    TRL adds the same hook again at each step, and Dynamo would recompile for each.
    """
    for hooks in (each._forward_hooks for each in embeddings):
        names = {key: getattr(hook, "__qualname__", "") for key, hook in hooks.items()}
        for key in [key for key, name in names.items() if name == _REPEATED_HOOK][1:]:
            del hooks[key]
