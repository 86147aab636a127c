"""Follow one call of a graph to the end of its backward, and note what its caller does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.compat.autograd import backward_node, retains_the_graph
from compile_budget.planning.graph import Graph
from compile_budget.planning.intervals import Event, Pause
from compile_budget.runtime.fates import Fates, HandOvers
from compile_budget.runtime.stages import Moment, chain_of


class Sightings:
    def __init__(self, returned: Sequence[int], parameters: Sequence[int]) -> None:
        """Both are positions: of the tensors among the outputs, and of the trained inputs."""
        self.returned = returned
        # For each backward, the bytes of incoming gradients that the caller made.
        self.given: list[int] = []
        self.given_share = 1.0  # the least that this was, of all that the backward starts from
        # For each backward, which of the returned tensors were still in memory.
        self.alive: list[set[int]] = []
        self.hand_overs = HandOvers(parameters)

    @property
    def held(self) -> tuple[int, ...]:
        return tuple(sorted(set.intersection(*self.alive))) if self.alive else ()

    def fates(self, pauses: Mapping[int, Pause], graph: Graph) -> Fates:
        return self.hand_overs.fates(pauses, foreseen=graph.ops[graph.groups[-1][0]].workspace)


def followed_call(
    compiled: Callable[..., Any], args: Sequence[Any], graph: Sightings, mark: Callable[..., int]
) -> Any:
    mark(Event.FORWARD)
    node = None
    try:
        outputs = compiled(*args)
        node = backward_node(outputs, args)
    finally:
        mark(Event.RETURNED if node is None else Event.KEPT)
    if node is not None:
        _follow(node, graph, args, outputs, mark)
    return outputs


def _follow(
    node: Any,
    graph: Sightings,
    args: Sequence[Any],
    outputs: Sequence[Any],
    mark: Callable[..., int],
) -> None:
    # Another plan may save any input, so they count as the step's own until the backward ends.
    inputs = [tensor.detach() for tensor in args if isinstance(tensor, torch.Tensor)]
    storages = {
        place: StorageWeakRef(tensor.untyped_storage())
        for place, tensor in enumerate(outputs[position] for position in graph.returned)
        if _is_plain(tensor)
    }
    layouts = {_layout(tensor) for tensor in outputs if isinstance(tensor, torch.Tensor)}
    wanted = sum(x.nbytes for x in outputs if _is_plain(x) and x.requires_grad)
    release = weakref.finalize(node, mark, Event.RELEASED)
    stages, chain = graph.hand_overs, chain_of(node)

    def before(gradients: Sequence[Any]) -> None:
        # Any other gradient is filled in or copied inside the backward.
        usable = {id(g): g for g in gradients if _is_dense(g) and _layout(g) in layouts}
        graph.given.append(sum(g.numel() * g.element_size() for g in usable.values()))
        graph.given_share = min(graph.given_share, graph.given[-1] / (wanted or 1))
        graph.alive.append({place for place, storage in storages.items() if not storage.expired()})
        is_retained = retains_the_graph()
        stages.begin(mark(Event.RETAINED_BACKWARD if is_retained else Event.BACKWARD))

    def between(moment: Moment, gradients: dict[int, torch.Tensor]) -> None:
        if moment is Moment.PAUSED:
            stages.pause(mark(Event.PAUSED), gradients)
        elif moment is Moment.RESUMED:
            stages.resume()
            mark(Event.RESUMED)
        else:
            end()

    def after(*_: Any) -> None:
        if not (chain and chain.is_running):
            end()

    def end() -> None:
        mark(Event.RETURNED)
        if not retains_the_graph():
            inputs.clear()
            release()

    node.register_prehook(before)
    node.register_hook(after)
    if chain:
        chain.watchers.append(between)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.layout is torch.strided and tensor.stride()


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


def _is_dense(gradient: Any) -> bool:
    formats = (torch.contiguous_format, torch.channels_last)
    return _is_plain(gradient) and any(gradient.is_contiguous(memory_format=f) for f in formats)
