"""Map a backward's results to the graph's inputs, and find the gradients that can leave early.

A backward that runs in stages uses this to hand gradients to autograd before it has finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.capture.joint import Joint, Modules
from compile_budget.compat.private import GradAOTOutput, PlainAOTInput
from compile_budget.ir.hazards import Hazard, hazard_of
from compile_budget.ir.nodes import (
    base_of,
    call_like,
    destination,
    input_position,
    is_backward,
    must_recompute,
    storage_of,
)
from compile_budget.ir.sizes import concrete, device_of, layout_of
from compile_budget.passes.rules import OVERWRITTEN_KEY


class GradientMap(NamedTuple):
    """The inputs to which a backward's results belong, as running it in stages needs them.

    Inputs are identified by their positions among the Dynamo graph's inputs.
    """

    input_of_result: Mapping[
        int, int
    ]  # by position among the results, the input whose gradient it is
    # For each parameter whose gradient may leave early, the backward's inputs that alias it.
    readers: Mapping[int, frozenset[str]]
    unused: tuple[int, ...]  # trained parameters that get no gradient
    results: int  # how many the backward has
    anchor: int  # an input that can be swapped for an alias of it, which no caller would notice


def why_one_stage(joint: Joint) -> str | None:
    """Return why this graph's backward must run in one piece, or None if it can run in stages."""
    graph = joint.module.graph
    values = [node.meta.get("val") for node in graph.nodes]
    devices = {x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu}
    if len(devices) > 1 or any(
        getattr(n.target, "namespace", "") == "streams" for n in graph.nodes
    ):
        return "the graph uses several devices or streams"
    for node in graph.nodes:
        if is_backward(node) and (destination(node) or hazard_of(node) is Hazard.EFFECT):
            return f"the backward has a side effect, in {node.name}"
        if hazard_of(node) is Hazard.RANDOM and must_recompute(node) and devices:
            return f"a checkpoint replays {node.name} from a generator that all calls share"
    if any(position is None for _, position in _gradients(joint)):
        return "a tensor subclass, or an input that overlaps another, gets a gradient"
    return None


def _gradients(joint: Joint) -> list[tuple[int, int | None]]:
    """Return each gradient's position among the results, with its input's or else None."""
    output: Any = joint.module.graph.output_node()
    pairs = list(zip(output.args[0], output.meta["desc"], strict=True))
    return [
        (place, each.grad_of.idx if _is_plain_gradient(each) else None)
        for place, (node, each) in enumerate(pairs[joint.forward_output_count :])
        if node is not None
    ]


def _is_plain_gradient(description: Any) -> bool:
    return isinstance(description, GradAOTOutput) and isinstance(description.grad_of, PlainAOTInput)


def separate_gradients(joint: Joint, backward: fx.GraphModule, leaves: Collection[int]) -> None:
    """Edit the backward so that no two of these leaf inputs get gradients that share memory.

    Autograd would keep two views of one buffer as two `.grad`s, and later add to both.
    """
    output = backward.graph.output_node()
    original: Any = output.args[0]
    results = [*original]
    taken: dict[Any, list[Any]] = defaultdict(list)
    for place in (
        place for place, position in (_gradients(joint) if leaves else ()) if position in leaves
    ):
        node, value = results[place], results[place].meta["val"]
        layout = layout_of(value)
        if value.layout is not torch.strided or layout.bytes != layout.elements * value.itemsize:
            continue  # Autograd copies it.
        start = concrete(value.storage_offset()) * value.itemsize
        spans = taken[base_of(node)]
        if any(start < last and first < start + layout.bytes for first, last in spans):
            first_op = next(x for x in backward.graph.nodes if x.op != "placeholder")
            with backward.graph.inserting_before(max(node.next, first_op)):
                results[place] = call_like(node, torch.ops.aten.clone.default, node)
        else:
            spans.append((start, start + layout.bytes))
    if results != [*original]:
        output.args = (tuple(results),)
        backward.recompile()


def gradient_map_of(
    joint: Joint, modules: Modules, parameters: Collection[int]
) -> GradientMap | None:
    """Return the map for this forward and backward, or None if no gradient could leave early.

    `parameters` has the positions of the trained parameters.
    """
    forward, backward = (module.graph for module in modules)
    input_of_result = {
        place: position for place, position in _gradients(joint) if position is not None
    }
    sources = {input_position(node): node for node in joint.info.inputs}
    bases = {node.name: base_of(node) for node in forward.nodes}
    saved: dict[Any, set[str]] = {}
    for node in backward.find_nodes(op="placeholder"):
        if node.name in bases and bases[node.name].op == "placeholder":
            saved.setdefault(storage_of(bases[node.name]), set()).add(node.name)

    results: Any = backward.output_node().args[0]
    readers = {
        position: frozenset(saved.get(storage_of(sources[position]), ()))
        for place, position in input_of_result.items()
        if position in parameters and base_of(results[place]).op == "call_function"
    }
    outputs: Any = joint.module.graph.output_node().args[0]
    returned = {base_of(x) for x in outputs[: joint.forward_output_count] if isinstance(x, fx.Node)}
    not_exposed = (
        position
        for position in readers
        if sources[position] not in returned and OVERWRITTEN_KEY not in sources[position].meta
    )
    main = device_of(node.meta.get("val") for node in joint.info.inputs).place
    anchor = next((x for x in not_exposed if sources[x].meta["val"].device == main), None)
    if anchor is None or len(input_of_result) < 2:
        return None
    unused = tuple(sorted(set(parameters) - set(input_of_result.values())))
    return GradientMap(input_of_result, readers, unused, len(results), anchor)
