"""Name graph nodes for the log, and say which module and source line they come from."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from compile_budget.ir.nodes import input_position, names_of
from compile_budget.ir.provenance import ModuleNames
from compile_budget.ir.sizes import tensors_in
from compile_budget.ir.tiles import TILES
from compile_budget.log import Row
from compile_budget.partition.choice import Choice
from compile_budget.translate.translation import Translation


def described(node: fx.Node, translation: Translation, names: ModuleNames) -> Row:
    """Return the log columns that identify a node: its origin, name, op, shape and dtype."""
    layouts = tensors_in(translation.layouts[node])
    return names.place_of(node) | {
        "node": node.name,
        "op": _op_label(node),
        "shape": ", ".join("x".join(map(str, x.shape)) or "scalar" for x in layouts),
        "dtype": ", ".join(str(x.dtype).removeprefix("torch.") for x in layouts),
    }


def traced_name(node: fx.Node) -> str:
    """Return a node's name, or for a result of a loop over tiles, that of the node it replaces."""
    is_result = node.target is operator.getitem and node.all_input_nodes[0].target is TILES
    return names_of(node)[-2:][0] if is_result else node.name


def parameters_of(choice: Choice) -> dict[int, Row]:
    """Map each gradient's value index to the log columns that name its parameter."""
    capture = choice.request.capture
    inputs = {input_position(x): x for x in choice.translation.joint.info.inputs}
    return {
        gradient.value: {"parameter": capture.parameters[x], **capture.names.place_of(inputs[x])}
        for gradient in choice.translation.graph.gradients
        for x in gradient.parameters
        if x in capture.parameters
    }


def _op_label(node: fx.Node) -> str:
    if node.op != "call_function":
        return node.op
    if node.target is operator.getitem:
        return f"{_op_label(node.all_input_nodes[0])}[{node.args[1]}]"
    target: Any = node.target
    return str(target) if hasattr(target, "namespace") else target.__name__
