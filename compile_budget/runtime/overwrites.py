"""Refuse a backward whose saved tensor the caller has overwritten through an output.

Autograd makes this check itself, but Inductor returns a view with a version counter of its
own, so a write through that view would go unseen and give wrong gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compile_budget.compat.autograd import backward_node, version_counter_of


def checked_for_overwrites(
    compiled: Callable[..., Any], positions: Sequence[int], name: str
) -> Callable[..., Any]:
    """Wrap a compiled graph so that its backward raises if certain outputs were written in place.

    `positions` are the indices of those outputs, and `name` is the graph's name for the message.
    """

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        outputs = compiled(*args)
        node = backward_node(outputs, args)
        if node is not None:
            tensors = [outputs[i] for i in positions if isinstance(outputs[i], torch.Tensor)]
            aliases = [(version_counter_of(tensor), tensor._version) for tensor in tensors]
            node.register_prehook(functools.partial(_check_versions, aliases, name))
        return outputs

    return run


def _check_versions(aliases: Sequence[tuple[torch.Tensor, int]], name: str, _: Any) -> None:
    if any(alias._version != version for alias, version in aliases):
        raise RuntimeError(
            f"An output of {name} that its backward needs has been modified by an inplace "
            "operation. Use the out-of-place form, or clone the output first."
        )
