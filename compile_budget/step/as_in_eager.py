"""Make a plan's backward behave as eager's, for a script that did not ask to be compiled.

A plan is a single autograd node. It cannot be differentiated again, it gives zeros where eager
gives None, and the gradients inside it reach no hook. Where the script would notice one of those,
the call runs again in eager, and those gradients replace the plan's.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from compile_budget.compat.autograd import (
    GradientLink,
    backward_node,
    gradient_link_to,
    retains_the_graph,
)
from compile_budget.errors import UsageError
from compile_budget.runtime.stages import chain_of
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.recompute import Saved


class _WithHistory(torch.autograd.Function):
    """An identity on `value` whose gradient flows to `history`."""

    @staticmethod
    def forward(_: Any, history: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


class EagerBackward:
    """Replaces the gradients of one compiled call with eager's where the two would differ.

    Create it before the call's forward, and call `follow` afterwards.
    """

    def __init__(
        self,
        table: PlanTable,
        args: Sequence[Any],
        unmeasured: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """What is allocated inside the context `unmeasured()` is not counted as the plan's."""
        self._table, self._unmeasured = table, unmeasured
        self._inputs = {
            position: gradient_link_to(x) if type(x) is torch.Tensor and _is_dense(x) else x
            for position, x in enumerate(args)
            if isinstance(x, torch.Tensor) and x.requires_grad
        }
        self._saved: Saved | None = None
        # For each output number of the node: the positions of the call's outputs that come from it,
        # and whether each is a view of it.
        self._slots: dict[int, dict[int, bool]] = {}
        self._hooks: dict[int, tuple[weakref.ref[torch.Tensor], Mapping[int, Any]]] = {}

    def follow(self, args: Sequence[Any], outputs: Sequence[Any], saved: Saved | None) -> None:
        """Hook the call's autograd node. `saved` reruns the call, or is None if nothing can."""
        if (node := backward_node(outputs, args)) is None:
            return
        assert self._table.outputs is not None
        self._saved = saved
        for position, output in enumerate(outputs):
            candidates = (output, output._base) if isinstance(output, torch.Tensor) else ()
            if (
                own := next((x for x in candidates if x is not None and x.grad_fn is node), None)
            ) is None:
                continue
            self._slots.setdefault(own.output_nr, {})[position] = own is not output
            if position in self._table.outputs.intermediates:
                # Torch would call these hooks with only a part of the gradient.
                output._backward_hooks, output.is_bypassed = OrderedDict(), True
                self._hooks[position] = weakref.ref(output), output._backward_hooks
        node.register_prehook(functools.partial(self._backward_prehook, weakref.ref(node)))

    @torch.compiler.disable
    def _backward_prehook(self, reference: Any, incoming: Sequence[torch.Tensor | None]) -> None:
        given = {slot: incoming[slot] for slot in self._slots if incoming[slot] is not None}
        saved, node, outputs = self._saved, reference(), self._table.outputs
        self._saved = saved if retains_the_graph() else None
        hooked = [i for i, (x, hooks) in self._hooks.items() if hooks or _retains(x())]
        assert outputs is not None
        # An input that the call overwrites is one more output of its node.
        is_all = len(given) == sum(each is not None for each in incoming)
        if (given or not is_all) and (hooked or torch.is_grad_enabled()):
            self._table.prefer_eager()
            with self._unmeasured():
                gradients = self._in_eager(saved if is_all else None, given, hooked)
            self._replace(node, gradients, is_whole=True)
        elif is_all and len(given) < len(self._slots):
            used = [position for slot in given for position in self._slots[slot]]
            unused = outputs.unreached_by(used) if given else self._inputs
            self._replace(node, dict.fromkeys(unused), is_whole=False)

    def _in_eager(
        self, saved: Saved | None, given: Mapping[int, Any], hooked: Collection[int]
    ) -> dict[int, torch.Tensor | None]:
        """Rerun the call in eager, and return the gradients of its inputs by position.

        `given` has the incoming gradients, and `hooked` the positions of outputs with hooks.
        """
        table, aliases, is_differentiated = self._table, {}, torch.is_grad_enabled()
        if saved is None or table.trace is None:
            raise UsageError(
                f"{table.name}: A double backward, or a hook on an activation, needs {table.label} "
                "to run a second time, which it cannot. To keep this model out of the limit, call "
                "it inside a function with @torch.compiler.disable."
            )

        def aliased(position: int, value: torch.Tensor) -> torch.Tensor:
            """Return an alias, since a gradient taken at a weight itself would call its hooks."""
            known = self._inputs[position]
            aliases[position] = _WithHistory.apply(known, value.detach())
            return aliases[position]

        outputs = saved.run_as(table.trace.in_eager, aliased)
        roots = {slot: _root(outputs, self._slots[slot]) for slot in given}
        for position in hooked:
            outside = (given[x] for x, y in roots.items() if y is outputs[position])
            self._pass_hooks_on(position, outputs[position], next(outside, 0))
        gradients = torch.autograd.grad(
            [*roots.values()],
            [*aliases.values()],
            [*given.values()],
            create_graph=is_differentiated,
            allow_unused=True,
        )
        return dict(zip(aliases, gradients, strict=True))

    def _pass_hooks_on(self, position: int, tensor: torch.Tensor, outside: Any) -> None:
        """Give the recomputed `tensor` the hooks and `retain_grad` of the original output."""
        reference, hooks = self._hooks[position]
        for hook in hooks.values():
            tensor.register_hook(hook)

        def retain(gradient: torch.Tensor) -> None:
            """Set `.grad`, where torch has so far kept only the part from outside the plan."""
            if (output := reference()) is not None:
                output.grad = gradient + (0 if output.grad is None else output.grad - outside)

        if _retains(reference()):
            tensor.register_hook(retain)

    def _replace(self, node: Any, gradients: Mapping[int, Any], is_whole: bool) -> None:
        """Make the node return these gradients. `is_whole` says that they replace all its own."""
        by_edge = {_edge_of(self._inputs[x]): y for x, y in gradients.items() if x in self._inputs}
        if chain := chain_of(node):
            chain.is_wanted &= not is_whole
            chain.unused = () if is_whole else gradients.keys()
            by_edge |= {chain.entrance: gradients[chain.anchor]} if is_whole else {}
        edges = node.next_functions

        def replaced(computed: Sequence[Any], _: Any) -> Sequence[Any]:
            handle.remove()
            pairs = zip(edges, computed, strict=True)
            return tuple(
                x if x is None else _in_dtype_of(by_edge.pop(edge, x), x) for edge, x in pairs
            )

        if by_edge:
            handle = node.register_hook(torch.compiler.disable(replaced))


def _retains(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.retains_grad


def _root(outputs: Sequence[Any], views: Mapping[int, bool]) -> torch.Tensor:
    """Return the tensor that stands for one output of the node: itself, or else a view's base."""
    position = min(views, key=views.__getitem__)
    return outputs[position]._base if views[position] else outputs[position]  # type: ignore[no-any-return]


def _edge_of(known: torch.Tensor) -> Any:
    if getattr(known.grad_fn, "_forward_cls", None) is GradientLink:
        return known.grad_fn.next_functions[0]  # type: ignore[union-attr]
    with torch.enable_grad():
        return get_gradient_edge(known)[:2]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _in_dtype_of(gradient: torch.Tensor | None, planned: torch.Tensor) -> torch.Tensor | None:
    return None if gradient is None else gradient.to(planned.dtype)
