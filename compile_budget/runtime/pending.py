"""An op that has yet to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compile_budget.compat.private import DisableAutocast, tree_map_only
from compile_budget.runtime.watched import Watched


def is_a_view(op: Any) -> bool:
    return op.is_view or op is torch.ops.aten._unsafe_view.default


class Pending:
    """Its tensors are other such ops, or sources that are watched. `like` has no values."""

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor
    ) -> None:
        self.op, self.args, self.kwargs, self.like = op, args, kwargs, like
        self._value: torch.Tensor | None = None
        # Whether its memory is new, and not that of a source.
        self.is_made: bool = not is_a_view(op) or getattr(args[0], "is_made", False)

    @property
    def has_run(self) -> bool:
        return self._value is not None

    def read(self) -> torch.Tensor:
        """Run it once, and let go of what it was made from."""
        if self._value is None:
            self._value = self.run(*tree_map_only(_LAZY, _read, (self.args, self.kwargs)))
            self.args, self.kwargs = (), {}
        return self._value

    def peek(self) -> torch.Tensor:
        """Return its value without keeping that."""
        if self._value is not None:
            return self._value
        return self.run(*tree_map_only(_LAZY, peek, (self.args, self.kwargs)))

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        with torch.no_grad(), DisableAutocast():
            return self.op(*args, **kwargs)  # type: ignore[no-any-return]


_LAZY = (Pending, Watched)


def _read(source: Pending | Watched) -> torch.Tensor:
    return source.read()


def peek(source: Any) -> Any:
    if isinstance(source, Pending):
        return source.peek()
    return source.read() if isinstance(source, Watched) else source
