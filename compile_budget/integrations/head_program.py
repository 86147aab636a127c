"""Turn the functions that a script applied to its lazy logits into an FX graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.compat.private import enter_autocast, exit_autocast, tree_leaves, tree_map

RESHAPES = ("view", "reshape")


class HeadResult(NamedTuple):
    """The metadata of a recorded op's lazy result."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, eq=False)
class HeadOp:
    """One recorded call of a torch function on lazy logits.

    In `arguments`, each lazy tensor is replaced by the op that produced it.
    """

    function: Any
    arguments: Any
    autocast: tuple[tuple[str, Any], ...]
    has_gradients: bool
    histories: Sequence[tuple[torch.Tensor, bool, Any]]  # (tensor, requires_grad, grad_fn)
    result: Any = None  # a `HeadResult`, if that is lazy

    @property
    def is_first(self) -> bool:
        """Return whether this is the projection, which reads no other op's result."""
        return not any(isinstance(x, HeadOp) for x in tree_leaves(self.arguments))

    @property
    def is_current(self) -> bool:
        """Return whether no tensor of this or an earlier op has been frozen or detached since."""
        earlier = (x for x in tree_leaves(self.arguments) if isinstance(x, HeadOp))
        is_same = all((x.requires_grad, x.grad_fn) == (y, z) for x, y, z in self.histories)
        return is_same and all(op.is_current for op in earlier)


def pick(input: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Gather from each row of `input`, with an index that has as many rows.

    `gather` allows an index with fewer rows. The `expand` shows a trace that this one has as many,
    which tiling needs.
    """
    return input.gather(dim, index.expand(*input.shape[:-1], -1))


class HeadProgram:
    """The ops that lead to `last`, as an FX graph with the inputs `operands`.

    `key` is the graph's source code, which is the same for any batch.
    """

    def __init__(self, last: HeadOp, known: Mapping[int, torch.Tensor] | None = None) -> None:
        """`known` maps the ids of ops that are not to run to their results."""
        self._graph, self.last, self._known = fx.Graph(), last, known or {}
        self._nodes: dict[int, fx.Node] = {}
        self.operands: list[Any] = []
        self._graph.output(self._node_of(last))
        self.key = self._graph.python_code("self").src

    def module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self._graph)

    def run(self) -> Any:
        """Run the graph in eager, under the autocast that the script had, and return its result."""
        with torch.autocast(**dict(self.last.autocast)):
            return self.module().forward(*self.operands)

    def _operand(self, value: Any) -> fx.Node:
        """Add a placeholder for `value` after the existing ones, and return it."""
        first = next((x for x in self._graph.nodes if x.op != "placeholder"), self._graph._root)
        with self._graph.inserting_before(first):
            self.operands.append(value)
            return self._graph.placeholder(f"operand_{len(self.operands)}")

    def _argument(self, value: Any) -> Any:
        """Return what stands for an op's argument in the graph."""
        # A bound other than 0, 1 or -1 may change with the batch, so it becomes an input.
        if isinstance(value, slice):
            start, stop = (
                self._operand(x) if abs(x or 0) > 1 else x for x in (value.start, value.stop)
            )
            return slice(start, stop, value.step)
        if not isinstance(value, (HeadOp, torch.Tensor)):
            return value
        value = self._known.get(id(value), value)
        if id(value) not in self._nodes:
            node = self._node_of(value) if isinstance(value, HeadOp) else self._operand(value)
            self._nodes[id(value)] = node
        return self._nodes[id(value)]

    def _node_of(self, op: HeadOp) -> fx.Node:
        args, kwargs = tree_map(self._argument, op.arguments)
        name, graph = op.function.__name__, self._graph
        if name in RESHAPES:
            args = args[0], *_with_inferred_rows(args[1:])
        is_method = getattr(torch.Tensor, name, None) is op.function
        if has_other_autocast := op.autocast != self.last.autocast:
            settings = dict(op.autocast)
            order = ("device_type", "dtype", "enabled")
            entered = graph.call_function(enter_autocast, (*map(settings.get, order), False))
        node = (
            graph.call_method(name, args, kwargs)
            if is_method
            else graph.call_function(op.function, args, kwargs)
        )
        if has_other_autocast:
            graph.call_function(exit_autocast, (entered,))
        return node if op.has_gradients else graph.call_method("detach", (node,))


def _with_inferred_rows(given: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments of a view, with -1 for the size that changes from batch to batch."""
    shape = [*(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)]
    if len(shape) < 2 or -1 in shape or not all(type(size) is int and size for size in shape):
        return given
    shape[shape.index(max(shape[:-1]))] = -1
    return (tuple(shape),)
