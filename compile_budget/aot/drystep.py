"""Play a compiled forward and backward as autograd and the caller would, without values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTOutput
from torch._subclasses import FakeTensorMode

from compile_budget.aot.calls import Call, with_operands
from compile_budget.aot.ledger import Ledger, block_of
from compile_budget.aot.modes import real_tensors
from compile_budget.aot.sizes import Layouts
from compile_budget.aot.translate import FREES_TANGENTS, Translation
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Change

Event = Change | Call
Boxed = Callable[[list[Any]], Sequence[Any]]  # it empties the list, so that inputs can be freed


class Half(NamedTuple):
    """A compiled forward or backward."""

    graph: fx.Graph
    dry: Callable[[Ledger], Boxed]
    is_replayed: bool = False  # as a CUDA graph
    # If it may write over saved tensors, the positions of those that it does.
    overwritten: Sequence[int] | None = None


class DryStep(NamedTuple):
    events: Sequence[Event]
    turn: int  # how many events the forward has
    backward: int  # how many there are before the backward starts
    held: set[int]  # the blocks of the outputs that the caller holds
    incoming: set[int]  # and of the gradients that the backward starts from


def dry_step(
    translation: Translation, released: frozenset[int], forward: Half, backward: Half
) -> DryStep:
    """The caller drops the outputs whose values are `released`, and holds the others."""
    ledger, layouts = Ledger(translation.device.place), Layouts()
    run_forward, run_backward = forward.dry(ledger), backward.dry(ledger)
    with real_tensors(), FakeTensorMode(allow_non_fake_inputs=True), ledger:
        ledger.expect(forward.graph)
        outputs = run_forward(
            [with_operands(layouts[x], ledger.resident) for x in _inputs(forward)]
        )
        turn = len(ledger.events)
        held = [outputs[place] for place in _held_places(translation, released)]
        held_blocks, given = _blocks(held), _saved(outputs, backward, layouts)
        fresh = [node for node in _inputs(backward) if node not in given]
        given |= {node: with_operands(layouts[node], Layout.blank) for node in fresh}
        incoming = _blocks([given[node] for node in fresh])
        held += [] if FREES_TANGENTS else [given[node] for node in fresh]
        inputs = [given.pop(node) for node in _inputs(backward)]
        del outputs
        start = len(ledger.events)
        ledger.expect(backward.graph)
        held += run_backward(inputs)
        return DryStep([*ledger.events], turn, start, held_blocks, incoming)


def _inputs(half: Half) -> list[fx.Node]:
    return [node for node in half.graph.nodes if node.op == "placeholder"]


def _held_places(translation: Translation, released: frozenset[int]) -> list[int]:
    joint = translation.joint
    output: Any = joint.module.graph.output_node()
    pairs = list(zip(output.args[0], output.meta["desc"], strict=True))
    # Inductor returns no tokens for side effects.
    returned = (
        translation.storages([node])
        for node, description in pairs[: joint.forward_output_count]
        if not (translation.fuses and isinstance(description, ForwardTokenAOTOutput))
    )
    return [place for place, values in enumerate(returned) if not (values and values <= released)]


def _saved(outputs: Sequence[Any], backward: Half, layouts: Layouts) -> dict[fx.Node, Any]:
    """The forward's last tensors are the backward's first, whatever sizes travel beside them."""
    takers = [
        node
        for node in _inputs(backward)
        if isinstance(layouts[node], Layout) and not node.name.startswith("tangents")
    ]
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    saved = dict(zip(takers, tensors[len(tensors) - len(takers) :], strict=True))
    for node, tensor in saved.items():
        if (tensor.dtype, tensor.ndim) != (layouts[node].dtype, len(layouts[node].shape)):
            raise LookupError(f"The forward does not return the backward's {node.name}.")
    return saved


def _blocks(values: Sequence[Any]) -> set[int]:
    return {block.number for block in map(block_of, values) if block}
