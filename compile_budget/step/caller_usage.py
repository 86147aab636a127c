"""Follow a compiled call to the end of its backward, and record how its caller uses it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.compat.autograd import is_wrapped_by, storage_key, wrap_backward
from compile_budget.runtime.stages import StageEvent, chain_of
from compile_budget.step.gradient_lifetimes import HandOvers
from compile_budget.step.readings import Event


class CallerUsage:
    """What the caller did with one graph's outputs and gradients in one measured micro-batch."""

    def __init__(self, parameters: Collection[int]) -> None:
        # The smallest share of the incoming gradients' bytes that the caller had allocated.
        self.given_share = 1.0
        # For each backward, which of the returned tensors were still in memory.
        self._alive: list[set[int]] = []
        self.hand_overs = HandOvers(parameters)

    @property
    def held(self) -> tuple[int, ...] | None:
        """Return which outputs were alive at every backward, or None if no backward has run."""
        return tuple(sorted(set.intersection(*self._alive))) if self._alive else None

    def follow(
        self,
        node: Any,
        call: int,
        outputs: Sequence[Any],
        returned: Sequence[int],
        mark: Callable[[Event], int],
    ) -> None:
        """Hook the autograd `node` of call number `call`, so that its backward is recorded.

        `returned` are the positions of the outputs that the plan allocated. `mark` takes a reading
        of the allocator and returns its index.
        """
        storages = {
            place: StorageWeakRef(tensor.untyped_storage())
            for place, tensor in enumerate(outputs[position] for position in returned)
            if storage_key(tensor)
        }
        layouts = {_layout(tensor) for tensor in outputs if storage_key(tensor)}
        wanted = sum(x.nbytes for x in outputs if storage_key(x) and x.requires_grad)
        chain = chain_of(node)

        @torch.compiler.disable
        def before(gradients: Sequence[Any]) -> None:
            # Any other gradient is filled in or copied inside the backward.
            usable = {id(g): g.nbytes for g in gradients if _is_dense(g) and _layout(g) in layouts}
            self.given_share = min(self.given_share, sum(usable.values()) / (wanted or 1))
            self._alive.append({place for place, x in storages.items() if not x.expired()})
            self.hand_overs.begin(call)

        def between(moment: StageEvent, gradients: dict[int, torch.Tensor]) -> None:
            if moment is StageEvent.PAUSED:
                self.hand_overs.pause(mark(Event.PAUSED), gradients)
            elif moment is StageEvent.RESUMED:
                self.hand_overs.resume()
                mark(Event.RESUMED)
            else:
                mark(Event.FINISHED)

        node.register_prehook(before)
        node.budget_finished = functools.partial(mark, Event.FINISHED)
        if not is_wrapped_by(node, _marked_backward):
            wrap_backward(node, _marked_backward)
        if chain:
            chain.watchers.append(between)


def _marked_backward(backward: Any, node: Any, inputs: list[Any]) -> Any:
    """Run a node's backward and mark its end.

    A post-hook could do that too, but would keep the incoming gradients alive meanwhile.
    """
    gradients = backward(node, inputs)
    is_paused = (chain := chain_of(node)) and chain.is_running
    if not is_paused and (finished := getattr(node, "budget_finished", None)):
        finished()
    return gradients


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


def _is_dense(gradient: Any) -> bool:
    formats = (torch.contiguous_format, torch.channels_last)
    return bool(storage_key(gradient)) and any(
        gradient.is_contiguous(memory_format=each) for each in formats
    )
