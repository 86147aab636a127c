"""The functions that a script applied to its logits, as a graph that can be compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.compat.private import enter_autocast, exit_autocast, tree_leaves, tree_map

RESHAPES = ("view", "reshape")


class HeadResult(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, eq=False)
class HeadOp:
    """A function's call, with the steps that made them in the place of lazy tensors."""

    function: Any
    arguments: Any
    autocast: tuple[tuple[str, Any], ...]
    has_gradients: bool
    histories: Sequence[tuple[torch.Tensor, bool, Any]]  # of its other tensors, as they were
    result: Any = None  # a `HeadResult`, if that is lazy

    @property
    def is_first(self) -> bool:
        """Whether it is the projection."""
        return not any(isinstance(x, HeadOp) for x in tree_leaves(self.arguments))

    @property
    def is_current(self) -> bool:
        """A tensor may have been frozen or detached since."""
        earlier = (x for x in tree_leaves(self.arguments) if isinstance(x, HeadOp))
        is_same = all((x.requires_grad, x.grad_fn) == (y, z) for x, y, z in self.histories)
        return is_same and all(step.is_current for step in earlier)


def pick(input: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """An index may have fewer rows. Tiles need a trace that knows it to have as many."""
    return input.gather(dim, index.expand(*input.shape[:-1], -1))


class HeadProgram:
    """The steps that lead to a result, as a graph whose text is the same for any batch."""

    def __init__(self, last: HeadOp, known: Mapping[int, torch.Tensor] | None = None) -> None:
        """`known` has, by their ids, the results of steps that are not to run."""
        self._graph, self.last, self._known = fx.Graph(), last, known or {}
        self._nodes: dict[int, fx.Node] = {}
        self.operands: list[Any] = []
        self._graph.output(self._node_of(last))
        self.key = self._graph.python_code("self").src

    def module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self._graph)

    def run(self) -> Any:
        """Run it in eager, under the autocast that the script had."""
        with torch.autocast(**dict(self.last.autocast)):
            return self.module().forward(*self.operands)

    def _operand(self, value: Any) -> fx.Node:
        first = next((x for x in self._graph.nodes if x.op != "placeholder"), self._graph._root)
        with self._graph.inserting_before(first):
            self.operands.append(value)
            return self._graph.placeholder(f"operand_{len(self.operands)}")

    def _value(self, value: Any) -> Any:
        if isinstance(value, slice):  # A bound that is not next to an end follows the batch.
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

    def _node_of(self, step: HeadOp) -> fx.Node:
        args, kwargs = tree_map(self._value, step.arguments)
        name, graph = step.function.__name__, self._graph
        if name in RESHAPES:
            args = args[0], *_with_free_rows(args[1:])
        is_method = getattr(torch.Tensor, name, None) is step.function
        if is_other := step.autocast != self.last.autocast:
            settings = dict(step.autocast)
            order = ("device_type", "dtype", "enabled")
            entered = graph.call_function(enter_autocast, (*map(settings.get, order), False))
        node = (
            graph.call_method(name, args, kwargs)
            if is_method
            else graph.call_function(step.function, args, kwargs)
        )
        if is_other:
            graph.call_function(exit_autocast, (entered,))
        return node if step.has_gradients else graph.call_method("detach", (node,))


def _with_free_rows(given: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments of a view, with -1 for the size that changes from batch to batch."""
    shape = [*(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)]
    if len(shape) < 2 or -1 in shape or not all(type(size) is int and size for size in shape):
        return given
    shape[shape.index(max(shape[:-1]))] = -1
    return (tuple(shape),)
