"""Run a compiled backward in stages, so that gradients reach autograd before it has finished.

The graph's own autograd node only sets its backward up. An alias of one input, the anchor, leads
from there to a chain with one node for each stage. Each of those has edges to the inputs whose
gradients it returns. The engine accumulates a gradient, and runs its hooks, before any node that is
older than the one it came from.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch

from compile_budget.codegen.pausing import Pausing, pausing
from compile_budget.compat.autograd import (
    backward_node,
    is_autograd_compiled,
    storage_key,
    will_run,
    with_entry_point,
    wrap_backward,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.compat.private import DisableAutocast
from compile_budget.partition.choice import Request
from compile_budget.verify.staging import Stages


class StageEvent(Enum):
    """A point in a staged backward at which watchers are called."""

    PAUSED = auto()  # with the gradients that are about to be handed over
    RESUMED = auto()
    ENDED = auto()


Watcher = Callable[[StageEvent, dict[int, torch.Tensor]], None]


def chain_of(node: Any) -> StageChain | None:
    """Return the stages that follow a compiled graph's autograd node, or None if it has none."""
    return getattr(node, "budget_chain", None)


def in_stages(compiled: Callable[..., Any], stages: Stages, request: Request) -> Callable[..., Any]:
    """Wrap a compiled graph so that its backward returns gradients in these stages.

    A call with nothing to gain from that runs its backward in one piece.
    """
    gradient_map, names, is_wrapped = stages.gradient_map, request.capture.parameters, False
    early = stages.planned or stages.optional
    # An unused parameter may get a gradient elsewhere, and its hook must wait for our last read.
    rest = sorted({*gradient_map.input_of_result.values(), *gradient_map.unused}.difference(*early))
    # An empty last stage lets a profiled step see whether the last gradients were freed.
    groups = [*early, *([rest] if rest else []), *[()] * request.is_lowest_memory]
    follows_hooks = request.options.peak_memory is None
    generator: Pausing | None = None

    def set_up(backward: Any, node: Any, inputs: list[Any]) -> Any:
        nonlocal generator
        if not ((chain := chain_of(node)) and chain.is_wanted):
            return backward(node, inputs)
        if generator is None:
            generator = with_entry_point(
                node, functools.partial(pausing, gradient_map=gradient_map)
            )
        node.maybe_clear_saved_tensors()
        chain.watch(inputs)
        chain.start(generator(inputs))
        return [None] * gradient_map.results

    def needs_stages(args: Sequence[Any]) -> bool:
        first = args[early[0][0]]
        has_hooks = follows_hooks and first._post_accumulate_grad_hooks
        return bool(stages.planned or has_hooks or (first.is_leaf and first.grad is not None))

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal is_wrapped
        if is_compiling():
            return compiled(*args)
        chain, given = None, list(args)
        if needs_stages(args) and torch.is_grad_enabled() and not is_autograd_compiled():
            chain = StageChain(groups, names, gradient_map.unused)
            given[gradient_map.anchor] = chain.linked(args, gradient_map.anchor)
        outputs = compiled(*given)
        if (chain or not is_wrapped) and (node := backward_node(outputs, given)) is not None:
            if not is_wrapped:  # Wrap on the first call, so that this wrapper is the innermost.
                wrap_backward(node, set_up)
                is_wrapped = True
            if chain:
                node.budget_chain = chain
                node.register_prehook(chain.prepare)
        return outputs

    return run


class StageChain:
    """The stages of one call's backward. Their autograd nodes own it, so it holds them weakly.

    `groups` lists for each stage the positions of the inputs whose gradients it returns. `names`
    has the parameters' names by position, and `unused` the positions of those without a gradient.
    """

    def __init__(
        self, groups: Sequence[Sequence[int]], names: Mapping[int, str], unused: Container[int]
    ) -> None:
        self._groups, self._names, self._unused = groups, names, unused
        self._metadata: dict[int, tuple[torch.Size, torch.dtype, torch.device]] = {}
        self._nodes: list[weakref.ref[Any]] = []
        self._parameters: dict[int, torch.Tensor] = {}
        self._versions: dict[int, int] = {}
        self._untrained: set[int] = set()  # storage keys of the inputs that are not parameters
        self._unread: list[tuple[weakref.ref[torch.Tensor], int]] = []
        self._backward: Iterator[dict[int, Any]] | None = None
        self._ready: dict[int, Any] = {}
        self.is_wanted = False
        self.unused: Container[int] = ()  # the inputs that get no gradient in this backward
        self.anchor = 0
        self.watchers: list[Watcher] = []

    @property
    def is_running(self) -> bool:
        return self._backward is not None

    @property
    def entrance(self) -> tuple[Any, int]:
        """Return the autograd edge along which the graph's node passes the anchor's gradient."""
        return self._nodes[0](), 0

    def linked(self, args: Sequence[Any], anchor: int) -> torch.Tensor:
        """Create the stages' nodes, and return the alias to pass in place of `args[anchor]`.

        Through that alias, the graph's node leads to the first stage.
        """
        token, self.anchor = args[anchor].detach().new_empty(0), anchor
        later = None if self._groups[-1] else token.detach().requires_grad_()
        for number, group in reversed([*enumerate(self._groups)]):
            inputs = [args[position] for position in group]
            self._metadata |= {
                i: (x.shape, x.dtype, x.device) for i, x in zip(group, inputs, strict=True)
            }
            later = _Stage.apply(self, number, token if number else args[anchor], later, *inputs)
            self._nodes.append(weakref.ref(later.grad_fn))
        self._nodes.reverse()
        self._parameters = {position: args[position] for position in self._names}
        self._untrained = {storage_key(x) for i, x in enumerate(args) if i not in self._names} - {0}
        self._untrained -= {*map(storage_key, self._parameters.values())}
        assert later is not None
        return later

    @torch.compiler.disable
    def prepare(self, _: Any) -> None:
        """Decide, in a pre-hook of the graph's node, whether this backward runs in stages.

        Under `create_graph` it cannot: the graph's node must return gradients that lead back to it.
        """
        self._backward, self._ready, self.unused = None, {}, ()
        is_possible = not (torch.is_grad_enabled() or is_autograd_compiled())
        self.is_wanted = is_possible and will_run(self._nodes[0]())

    def watch(self, inputs: list[Any]) -> None:
        """Replace the backward's untrained inputs with aliases, to detect in-place changes.

        The backward drops each alias after its last read, so a live one is still to be read.
        """
        self._unread = []
        for place, given in enumerate(inputs):
            if storage_key(given) in self._untrained:
                inputs[place] = given.detach()
                self._unread.append((weakref.ref(inputs[place]), given._version))

    def start(self, backward: Iterator[dict[int, Any]]) -> None:
        """Take the backward as a generator of gradients, and note the parameters' versions."""
        self._backward = backward
        self._versions = {position: each._version for position, each in self._parameters.items()}

    def stage(self, number: int) -> Sequence[Any]:
        """Advance the backward until this stage's gradients are ready, and return them."""
        group = self._groups[number]
        if self._backward is None:
            return [self._no_gradient(position) for position in group]
        if number:
            self._notify(StageEvent.RESUMED, {})
        self._check_for_changes(group)
        # The last stage that runs finishes the backward, as other ranks may await its collectives.
        is_last = number + 1 == len(self._groups) or not will_run(self._nodes[number + 1]())
        waits_for = set(group) - self._ready.keys()
        with DisableAutocast():
            while (waits_for or is_last) and (computed := next(self._backward, None)) is not None:
                waits_for -= computed.keys()
                self._ready |= {x: y for x, y in computed.items() if not is_last or x in group}
                computed.clear()
        gradients = {position: self._ready.pop(position, None) for position in group}
        if is_last:
            self._backward, self._ready = None, {}
        self._notify(StageEvent.ENDED if is_last else StageEvent.PAUSED, gradients)
        return [None if x in self.unused else y for x, y in gradients.items()]

    def _check_for_changes(self, group: Sequence[int]) -> None:
        for position in self._versions.keys() & group:
            if self._parameters[position]._version != self._versions[position]:
                raise RuntimeError(
                    f"{self._names[position]} has been modified by an inplace operation during the "
                    "backward, before its gradient was complete. Let each hook update only "
                    "parameters whose gradients have arrived."
                )
        for alias, version in self._unread:
            if (unread := alias()) is not None and unread._version != version:
                raise RuntimeError(
                    f"A frozen weight, buffer or input of shape {tuple(unread.shape)} has been "
                    "modified by an inplace operation during the backward, which still has to "
                    "read it. Update it after the backward."
                )

    def _no_gradient(self, position: int) -> torch.Tensor | None:
        """Return what stands for no gradient: None, or zeros under compiled autograd.

        Compiled autograd cannot add None to the gradient that the graph's own node returned.
        """
        if not is_autograd_compiled() or position in self._unused:
            return None
        shape, dtype, device = self._metadata[position]
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    def _notify(self, moment: StageEvent, gradients: dict[int, Any]) -> None:
        for watcher in self.watchers:
            watcher(moment, gradients)


class _Stage(torch.autograd.Function):
    """The autograd node of one stage."""

    @staticmethod
    def forward(ctx: Any, chain: StageChain, number: int, carried: torch.Tensor, *_: Any) -> Any:
        ctx.chain, ctx.number = chain, number
        ctx.set_materialize_grads(False)
        return carried.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, carried: Any) -> Any:
        """Run the stage. `carried` is the anchor's gradient if the graph's node computed it."""
        return None, None, carried, None, *ctx.chain.stage(ctx.number)
