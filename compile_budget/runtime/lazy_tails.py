"""Restore, as lazy tensors, the outputs that `capture/tails.py` cut off a compiled graph.

A tail is the part of the graph that computed such an output.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compile_budget.capture.tails import Tail
from compile_budget.compat.dynamo import is_compiling
from compile_budget.compat.private import DisableAutocast
from compile_budget.errors import UsageError
from compile_budget.runtime.lazy import HOOKS, Family, LazyOutput, deferring, lazy_alias
from compile_budget.runtime.lazy_guard import lazy_guard_of
from compile_budget.runtime.watched import Watched, watching


def with_lazy_outputs(
    compiled: Callable[..., Any], tails: Mapping[tuple[int, ...], Tail], is_implicit_compile: bool
) -> Callable[..., Any]:
    """Wrap a compiled graph so that it also returns each tail's result, as a lazy tensor.

    `tails` is keyed by the result's positions among the outputs. With `is_implicit_compile`, the
    script expects eager's autograd, so a hook that would never run is an error.
    """

    def run(*args: Any) -> Any:
        given = {places: [args[x] for x in tail.arguments] for places, tail in tails.items()}
        # Watch the inputs before the call, in which a custom op could change them unseen.
        watched = {x: [*map(_watch_if_tensor, inputs)] for x, inputs in given.items()}
        outputs = [*lazy_guard_of(LazyOutput).call(compiled, args)]
        lazy: dict[int, Any] = {}
        for places, tail in reversed([*tails.items()]):
            returned = [outputs.pop() for _ in range(tail.results)][::-1]
            family = Family(_refusing_hooks if is_implicit_compile else None)
            inputs = [*given[places], *returned]
            pairs = zip(inputs, [*watched[places], *map(_watch_if_tensor, returned)], strict=True)
            inputs = [lazy_alias(x, family, each) if each else x for x, each in pairs]
            with deferring(), DisableAutocast():
                output = tail.module.forward(*inputs)
            output.is_bypassed = is_implicit_compile
            lazy |= dict.fromkeys(places, output)
        for place in sorted(lazy):
            outputs.insert(place, lazy[place])
        return outputs

    return run


def _refusing_hooks(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the function, but refuse a gradient hook on an output that the loss bypassed."""
    if (name := getattr(function, "__name__", "")) in HOOKS and args[0].is_bypassed:
        raise UsageError(
            f"{name} cannot be served: to keep to the limit, the loss was computed without this "
            "output. Call it inside the model, before the loss, or set lazy_outputs=False."
        )
    return function(*args, **kwargs)


def _watch_if_tensor(value: Any) -> Watched | None:
    return watching(value) if isinstance(value, torch.Tensor) and not is_compiling() else None
