"""Represent the deferred ops from which a lazy tensor's value is computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compile_budget.compat.private import DisableAutocast, tree_map_only
from compile_budget.runtime.watched import Watched


def is_a_view(op: Any) -> bool:
    """Return whether an ATen op's result shares its input's memory."""
    return op.is_view or op is torch.ops.aten._unsafe_view.default


class Pending:
    """An ATen op that has yet to run.

    Its tensor arguments are other `Pending` ops or `Watched` sources. `like` is a meta tensor with
    the layout of its result.
    """

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor
    ) -> None:
        self.op, self.args, self.kwargs, self.like = op, args, kwargs, like
        self._value: torch.Tensor | None = None
        # Whether its result has newly allocated memory, and is not a view of a source.
        self.is_made: bool = not is_a_view(op) or getattr(args[0], "is_made", False)

    @property
    def has_run(self) -> bool:
        return self._value is not None

    def read(self) -> torch.Tensor:
        """Return the op's result, which is computed once and kept. Its arguments are released."""
        if self._value is None:
            self._value = self.run(*tree_map_only(_DEFERRED_TYPES, _read, (self.args, self.kwargs)))
            self.args, self.kwargs = (), {}
        return self._value

    def peek(self) -> torch.Tensor:
        """Return the op's result without keeping it."""
        if self._value is not None:
            return self._value
        return self.run(*tree_map_only(_DEFERRED_TYPES, peek, (self.args, self.kwargs)))

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        """Run the op on these real arguments, without autograd or autocast."""
        with torch.no_grad(), DisableAutocast():
            return self.op(*args, **kwargs)  # type: ignore[no-any-return]


_DEFERRED_TYPES = (Pending, Watched)


def _read(source: Pending | Watched) -> torch.Tensor:
    return source.read()


def peek(source: Any) -> Any:
    """Return a `Pending` or `Watched` value without keeping it, and anything else as it is."""
    if isinstance(source, Pending):
        return source.peek()
    return source.read() if isinstance(source, Watched) else source
