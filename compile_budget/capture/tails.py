"""Cut the ops that compute a large output, such as logits, off the end of Dynamo's graph.

The graph returns those ops' small inputs instead. The ops run only if the output is read.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.capture.outputs import example_of
from compile_budget.compat.dynamo import feeds_compiled_code
from compile_budget.compat.private import FakeTensor
from compile_budget.ir.sizes import concrete

_MATMULS = {"linear", "matmul", "mm", "addmm", "einsum"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("t", "T", "mT", "getitem", "contiguous", "detach"),
}
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "neg", "clamp", "clip", "tanh", "sigmoid", "softmax"),
    *("log_softmax", "clone"),
}
# An output must have over this many times the elements of what is returned in its place. That needs
# a gradient buffer too, so a smaller ratio would save nothing.
_WIDE_TO_NARROW_RATIO = 2


class Tail(NamedTuple):
    """The ops that were cut off a graph, as a module that computes one of its outputs."""

    module: fx.GraphModule
    arguments: Sequence[int]  # the positions among the graph's inputs of the tail's first inputs
    results: int  # how many more inputs it takes from the end of the graph's outputs


class Deferred(NamedTuple):
    """The outputs that were cut off a graph, or the reason why none was."""

    tails: Mapping[tuple[int, ...], Tail]  # by the positions at which the output is returned
    note: int | str  # for the log: how many, or why none
    obstacle: str | None = None  # why a large output could not be deferred


NONE_ASKED_FOR = Deferred({}, "lazy_outputs is off")


class _CannotDefer(Exception):
    """Raised when the graph itself must compute an output. The message says why."""


def defer_outputs(module: fx.GraphModule, most_real_elements: int) -> Deferred:
    """Cut large outputs off the module in place, and return the tails that compute them.

    An output with at most `most_real_elements` elements is left as it is.
    """
    output: Any = module.graph.output_node()
    results = [*output.args[0]]
    floats = [x for x in dict.fromkeys(results) if _is_float(x)]
    tails, extra, obstacle = {}, [], None
    note = "no output beside a loss is a projection's wide result"
    for node in floats:
        products = [x for x in _wide_sources(node) if _op_name(x) in _MATMULS]
        if not any(map(_widens, products)):
            continue
        # The second comparison adds a guard, so that a larger batch is traced again.
        if _elements(node) <= most_real_elements and example_of(node).numel() <= most_real_elements:
            note = "there is room for it"
            continue
        try:
            if feeds_compiled_code(module):
                raise _CannotDefer("more compiled code follows this graph, after a graph break")
            if not _is_beside_a_loss(node, products, floats):
                continue
            tail, inputs = _cut_tail(module, node, floats)
        except _CannotDefer as reason:
            note = obstacle = str(reason)
        else:
            tails[tuple(place for place, x in enumerate(results) if x is node)] = tail
            extra += inputs
    if tails:
        gone = {place for places in tails for place in places}
        output.args = ((*(x for place, x in enumerate(results) if place not in gone), *extra),)
        module.recompile()
    return Deferred(tails, len(tails) or note, obstacle)


def _is_float(node: Any) -> bool:
    return isinstance(value := example_of(node), torch.Tensor) and value.is_floating_point()


def _elements(node: fx.Node) -> int:
    value = example_of(node)
    return math.prod(map(concrete, value.shape)) if isinstance(value, torch.Tensor) else 0


def _op_name(node: fx.Node) -> str:
    """Return the name of a torch op or method, or "" for a user's op, whose name means nothing."""
    if node.target is getattr:
        return str(node.args[1])
    defined_in = getattr(node.target, "__module__", None) or ""
    is_known = defined_in in (
        "torch",
        "torch._C._nn",
        "torch.nn.functional",
        "torch.functional",
        "_operator",
    )
    if node.op == "call_method":
        return str(node.target)
    return getattr(node.target, "__name__", "") if is_known else ""


def _is_beside_a_loss(
    node: fx.Node, products: Sequence[fx.Node], outputs: Collection[fx.Node]
) -> bool:
    """Return whether a much smaller output is a scalar or is computed from these matmuls.

    Without such a loss, the large output is sure to be read.
    """
    downstream = set(products)
    for each in node.graph.nodes:
        if not downstream.isdisjoint(each.all_input_nodes):
            downstream.add(each)
    small = (x for x in outputs if _WIDE_TO_NARROW_RATIO * _elements(x) < _elements(node))
    return any(x in downstream or _elements(x) == 1 for x in small)


def _widens(product: fx.Node) -> bool:
    activations = (x for x in product.all_input_nodes if not _is_resident(x))
    return _elements(product) > _WIDE_TO_NARROW_RATIO * sum(map(_elements, activations))


def _is_resident(node: fx.Node) -> bool:
    """Return whether the node is an input of the graph, or a view or a cast of one."""
    is_view = _op_name(node) in _VIEWS | _CASTS and all(map(_is_resident, node.all_input_nodes))
    return node.op == "placeholder" or is_view


def _wide_sources(output: fx.Node) -> list[fx.Node]:
    """Return the output and the wide nodes that it is computed from, back to the matmuls."""
    nodes = [output]
    for node in nodes:
        for source in () if _op_name(node) in _MATMULS else node.all_input_nodes:
            is_wide = _WIDE_TO_NARROW_RATIO * _elements(source) >= _elements(output)
            if is_wide and source not in nodes and not _is_resident(source):
                nodes.append(source)
    return nodes


def _cut_tail(
    module: fx.GraphModule, output: fx.Node, outputs: Collection[fx.Node]
) -> tuple[Tail, list[fx.Node]]:
    """Return the tail that computes `output`, and the nodes that the graph must return for it."""
    nodes = _wide_sources(output)
    for node in nodes:
        views = (x for x in node.all_input_nodes if _is_resident(x) and x.op != "placeholder")
        nodes += [view for view in views if view not in nodes]
    sources = {x for node in nodes for x in node.all_input_nodes}.difference(nodes)
    inputs = sorted(x for x in sources if x.op == "placeholder")
    returned = sorted(sources.difference(inputs))
    _check_deferrable(output, sorted(nodes), [*inputs, *returned], outputs)

    graph = fx.Graph()
    copies = {x: graph.placeholder(x.name) for x in (*inputs, *returned)}
    for node in sorted(nodes):
        copies[node] = _without_autocast(node, copies, graph)
    graph.output(copies[output])
    placeholders = module.graph.find_nodes(op="placeholder")
    positions = [placeholders.index(node) for node in inputs]
    return Tail(fx.GraphModule({}, graph), positions, len(returned)), returned


def _check_deferrable(
    output: fx.Node,
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    outputs: Collection[fx.Node],
) -> None:
    for node in reversed(nodes):
        if _op_name(node) not in _MATMULS | _CASTS | _VIEWS | _ARITHMETIC or "out" in node.kwargs:
            raise _CannotDefer(
                f"{_op_name(node) or node.name} makes it, and is not known to be safe to put off"
            )
    values = {
        x: example_of(x) for x in (*nodes, *inputs) if isinstance(example_of(x), torch.Tensor)
    }
    for node, value in values.items():
        if not isinstance(value, FakeTensor) or value.layout is not torch.strided:
            raise _CannotDefer(f"{node.name} is not a plain tensor")
        if value.device != example_of(output).device or value.is_complex():
            raise _CannotDefer(f"{node.name} is complex, or on another device")
    written = {_storage(x) for node in output.graph.nodes for x in _written_by(node)} - {None}
    for node in (x for x in values if _storage(x) in written):
        raise _CannotDefer(f"the graph changes {node.name} in place")
    if any(x is not output and _storage(x) == _storage(output) for x in outputs):
        raise _CannotDefer("another output shares its memory")


def _storage(node: fx.Node) -> StorageWeakRef | None:
    value = example_of(node)
    is_dense = isinstance(value, FakeTensor) and value.layout is torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else None


def _written_by(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that are written in place, judging by this node's version and its name.

    The version is not enough, as `.data` has its own counter and some ops increment none.
    """
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    written = [node] if _storage(node) and example_of(node)._version else []
    if node.op.startswith("call") and name.endswith("_") and not name.endswith("__"):
        fx.map_arg(node.args[:1], written.append)
    return written


def _without_autocast(node: fx.Node, copies: Mapping[fx.Node, fx.Node], graph: fx.Graph) -> fx.Node:
    """Copy the node into `graph`, with the casts and detaches that reproduce how it was traced."""
    value = example_of(node)

    def operand(source: fx.Node) -> fx.Node:
        needs_cast = (
            _is_float(source)
            and example_of(source).ndim
            and example_of(source).dtype != value.dtype
        )
        return (
            graph.call_method("to", (copies[source], value.dtype)) if needs_cast else copies[source]
        )

    if _op_name(node) in _CASTS:
        copy = graph.call_method("to", (copies[node.all_input_nodes[0]], value.dtype))
    else:
        copy = graph.create_node(
            node.op, node.target, *fx.map_arg((node.args, node.kwargs), operand)
        )
    # A view that was created under `no_grad` says that it requires a gradient, and passes none on.
    is_same = any(example_of(source) is value for source in node.all_input_nodes)
    return copy if is_same or value.grad_fn else graph.call_method("detach", (copy,))
