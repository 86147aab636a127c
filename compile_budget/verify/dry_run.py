"""Run a compiled forward and backward on fake tensors, to record what they allocate and free.

Tensors are kept and dropped as autograd and the caller would. Generated kernels do nothing.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.codegen.bodies import CompiledBody
from compile_budget.codegen.compilers import CompiledHalf
from compile_budget.codegen.pausing import pausing
from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.patches import FREES_TANGENTS
from compile_budget.compat.private import CompiledFxGraph, FakeTensorMode, ForwardTokenAOTOutput
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Change
from compile_budget.emit.gradient_map import GradientMap
from compile_budget.ir.sizes import Layouts
from compile_budget.ir.tiles import Body, Function, functions
from compile_budget.planning.graph import Graph
from compile_budget.scratch.calls import KernelCall, with_operands
from compile_budget.translate.translation import Translation
from compile_budget.verify.ledger import Ledger, allocation_of

Event = Change | KernelCall
Boxed = Callable[[list[Any]], Sequence[Any]]  # it empties the list, so that inputs can be freed
# Generated code builds its kernels through these names.
_KERNEL_BUILDERS = ("async_compile", "triton")


class StageEnd(NamedTuple):
    """A point at which the backward could hand gradients to autograd.

    The later events are recorded as if it did not, so that the gradients stay allocated.
    """

    events: int  # how many events come before it
    bytes: Mapping[int, int]  # by parameter, what dropping its gradient frees


class DryStep(NamedTuple):
    """The events of a dry run of one forward and backward."""

    events: Sequence[Event]
    boundary: int  # how many events the forward has
    backward: int  # how many there are before the backward starts
    held: set[int]  # the allocations of the outputs that the caller holds
    incoming: set[int]  # the allocations of the gradients that the backward starts from
    pauses: Sequence[StageEnd]  # The last is the backward's end.


def dry_step(
    translation: Translation,
    graph: Graph,
    gradient_map: GradientMap | None,
    forward: CompiledHalf,
    backward: CompiledHalf,
) -> DryStep:
    """Dry-run the forward and then the backward, and return what happened in order.

    With a `gradient_map`, also record each point at which the backward could pause.
    """
    ledger, layouts = _ledger(translation.device.place), Layouts()
    run_forward, run_backward = (_dry(half.compiled, ledger) for half in (forward, backward))
    in_stages = gradient_map and pausing(
        getattr(run_backward, "current_callable", run_backward),
        backward.compiled.source_code,
        gradient_map,
    )
    with real_tensors(), FakeTensorMode(allow_non_fake_inputs=True), ledger:
        ledger.expect(forward.graph)
        outputs = run_forward(
            [with_operands(layouts[x], ledger.resident) for x in _inputs(forward)]
        )
        boundary = len(ledger.events)
        held = [outputs[place] for place in _held_output_positions(translation, graph.released)]
        held_blocks, given = _blocks(held), _saved(outputs, backward, layouts)
        tangents = [node for node in _inputs(backward) if node not in given]
        given |= {node: with_operands(layouts[node], Layout.blank) for node in tangents}
        incoming = _blocks([given[node] for node in tangents])
        held += [] if FREES_TANGENTS else [given[node] for node in tangents]
        inputs = [given.pop(node) for node in _inputs(backward)]
        del outputs
        start = len(ledger.events)
        ledger.expect(backward.graph)
        pauses = []
        for gradients in in_stages(inputs) if in_stages else ():
            pauses.append(_drop_each(gradients, dict(graph.freed), ledger.events))
        held += [] if in_stages else run_backward(inputs)
        end = pauses[-1].events if pauses else len(ledger.events)
        pauses = pauses or [StageEnd(end, {})]
        return DryStep(ledger.events[:end], boundary, start, held_blocks, incoming, pauses)


def dry_forward(place: torch.device, forward: CompiledHalf) -> Sequence[Event]:
    """Dry-run a graph without gradients, and return its events on the device `place`."""
    ledger, layouts = _ledger(place), Layouts()
    run = _dry(forward.compiled, ledger)
    with real_tensors(), FakeTensorMode(allow_non_fake_inputs=True), ledger:
        ledger.expect(forward.graph)
        run([with_operands(layouts[x], ledger.resident) for x in _inputs(forward)])
    return ledger.events


def _ledger(place: torch.device) -> Ledger:
    dry_code = functools.cache(lambda code: _dry(code.compiled, ledger))

    def dry_body(body: Body) -> Function:
        compiled = functions.get(body.digest)
        if not isinstance(compiled, CompiledBody):
            return body
        return lambda values: dry_code(compiled.code_for(values))(values)

    ledger = Ledger(place, dry_body)
    return ledger


def _drop_each(gradients: dict[int, Any], freed: Container[int], events: list[Event]) -> StageEnd:
    """Drop `gradients` to see what each one frees, and remove those releases from `events`."""
    pause, sizes = len(events), {}
    # Memory that several gradients share is credited to the one that is dropped last.
    for parameter in sorted(gradients, key=lambda parameter: parameter not in freed):
        del gradients[parameter]
        sizes[parameter] = -sum(event.bytes for event in events[pause:] if type(event) is Change)
        del events[pause:]
    return StageEnd(pause, sizes)


def _inputs(half: CompiledHalf) -> list[fx.Node]:
    return [node for node in half.graph.nodes if node.op == "placeholder"]


def _held_output_positions(translation: Translation, released: frozenset[int]) -> list[int]:
    """Return the positions of the forward's outputs that the caller holds during the backward."""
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


def _saved(outputs: Sequence[Any], backward: CompiledHalf, layouts: Layouts) -> dict[fx.Node, Any]:
    """Map the backward's inputs to the tensors that the forward saved for them.

    The forward's last tensors are the backward's first, once symbolic sizes are skipped.
    """
    saved_inputs = [
        node
        for node in _inputs(backward)
        if isinstance(layouts[node], Layout) and not node.name.startswith("tangents")
    ]
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    saved = dict(zip(saved_inputs, tensors[len(tensors) - len(saved_inputs) :], strict=True))
    for node, tensor in saved.items():
        if (tensor.dtype, tensor.ndim) != (layouts[node].dtype, len(layouts[node].shape)):
            raise LookupError(f"The forward does not return the backward's {node.name}.")
    return saved


def _blocks(values: Sequence[Any]) -> set[int]:
    return {block.number for block in map(allocation_of, values) if block}


class _NoOpKernel:
    """A stand-in for generated kernels, which allocate nothing. It keeps no argument alive."""

    def __getattr__(self, _: str) -> _NoOpKernel:
        return self

    def __call__(self, *_: Any, **__: Any) -> _NoOpKernel:
        return self


class _WithoutChecks(ast.NodeTransformer):
    """A rewrite of generated code that removes its `raise` and `assert` statements."""

    def visit_Raise(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Assert = visit_Raise


def _dry(compiled: Any, ledger: Ledger) -> Boxed:
    """Return the entry point of Inductor's generated code, with kernels that are never built.

    Code that Inductor did not generate is returned as it is.
    """
    if not isinstance(compiled, CompiledFxGraph):
        return compiled

    def stand_in(name: str) -> Any:
        if name in _KERNEL_BUILDERS or name.startswith("assert_"):
            return _NoOpKernel()
        if name.startswith("empty_strided_"):
            kind = name.split("_")[2]
            return lambda *sizes: torch.empty_strided(*sizes[:2], dtype=sizes[2], device=kind)
        if name.startswith("copy_") and "misaligned" in name:
            return lambda tensor: tensor
        return ledger.reinterpreted if name == "reinterpret_tensor" else None

    names: dict[str, Any] = {"__name__": "dry_run"}
    for statement in _WithoutChecks().visit(ast.parse(compiled.source_code)).body:
        before = len(names)
        exec(compile(ast.Module([statement], []), "<generated code>", "exec"), names)
        names |= {name: new for name in [*names][before:] if (new := stand_in(name))}
    names |= {**(compiled.constants or {}), **compiled.torchbind_constants}
    names |= getattr(compiled, "opaque_value_type_classes", {})
    return names["call"]
