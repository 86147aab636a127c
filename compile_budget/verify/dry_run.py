"""Play a compiled forward and backward as autograd and the caller would, without values."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTOutput
from torch._inductor.output_code import CompiledFxGraph
from torch._subclasses import FakeTensorMode

from compile_budget.codegen.compilers import Half
from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.patches import FREES_TANGENTS
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Change
from compile_budget.ir.sizes import Layouts
from compile_budget.scratch.calls import Call, with_operands
from compile_budget.translate.translation import Translation
from compile_budget.verify.ledger import Ledger, block_of

Event = Change | Call
Boxed = Callable[[list[Any]], Sequence[Any]]  # it empties the list, so that inputs can be freed
_KERNEL_MAKERS = ("async_compile", "triton")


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
    run_forward, run_backward = (_dry(half.compiled, ledger) for half in (forward, backward))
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


class _Inert:
    """Stands for generated kernels, which allocate nothing. It holds on to no argument."""

    def __getattr__(self, _: str) -> _Inert:
        return self

    def __call__(self, *_: Any, **__: Any) -> _Inert:
        return self


class _WithoutChecks(ast.NodeTransformer):
    def visit_Raise(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Assert = visit_Raise


def _dry(compiled: Any, ledger: Ledger) -> Boxed:
    """The entry point of a module that Inductor generated. Its kernels are not even built."""
    if not isinstance(compiled, CompiledFxGraph):
        return compiled

    def stand_in(name: str) -> Any:
        if name in _KERNEL_MAKERS or name.startswith("assert_"):
            return _Inert()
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
