"""Find the runs of fused ops that a planned graph repeats, and replace each with a single op.

The layers of a model get different plans, but they contain few distinct runs. Nothing fuses across
the kernels around a run, so compiling it alone gives the same loops. Such a run is a shared kernel,
and `shared_calls.py` compiles it once.
"""

from __future__ import annotations

import hashlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compile_budget.compat.dynamo import is_dynamos_signal
from compile_budget.errors import SharedKernelError
from compile_budget.ir.hazards import hazard_of, is_symbolic, is_view
from compile_budget.ir.kinds import kind_of
from compile_budget.ir.nodes import op_name
from compile_budget.ir.ops import BARRIER
from compile_budget.passes.masks import FROM_BYTES_KEY
from compile_budget.planning.graph import Kind

# A call adds microseconds to every step, so sharing must save compile time. A run is shared if it
# occurs `FEWEST_CALLS` times, and only if Inductor then has `FEWEST_SPARED_OPS` fewer ops to lower
# in the whole graph. Lower values would slow the step for little gain.
FEWEST_CALLS, FEWEST_SPARED_OPS = 3, 200
# These ops write into an operand, or rely on strides that it may not have in a shared kernel.
_UNSHAREABLE_OPS = ("scatter", "index_put", "as_strided")
# These are allowed if they scatter into a constant, as the gradient of a slice does.
_PADDING_OPS = ("slice_scatter", "select_scatter")

_library = torch.library.Library("compile_budget", "FRAGMENT")
_library.define("shared_kernel(str digest, Tensor[] operands) -> Tensor[]")
SHARED_KERNEL = torch.ops.compile_budget.shared_kernel.default


class SharedKernel(NamedTuple):
    """One occurrence of a run of fused ops. Its nodes belong to the graph that it was found in."""

    operands: list[fx.Node]
    sizes: list[fx.Node]
    nodes: list[fx.Node]  # with the views through which they read
    results: list[fx.Node]
    donated: list[bool]  # for each operand, whether nothing reads it afterwards


# While their graph compiles, this maps each digest to a copy of the run and to which operands it
# may overwrite.
shared_kernels: dict[str, tuple[fx.Graph, Sequence[bool]]] = {}


@torch.library.register_fake("compile_budget::shared_kernel", lib=_library)
def _(digest: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    results: Any = shared_kernels[digest][0].output_node().args[0]
    values = (node.meta["val"] for node in results)
    return [operands[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values]


@contextmanager
def with_shared_kernels(module: fx.GraphModule) -> Iterator[None]:
    """Replace the repeated runs in `module` in place, for a compile inside the `with` block.

    If any were replaced, a failure in the block is raised as `SharedKernelError`, so that the
    caller can compile again without them.
    """
    graph, alike = module.graph, defaultdict(list)
    places = {node: place for place, node in enumerate(graph.nodes)}
    for run in _runs(graph):
        if found := _shared_kernel_of(run, places):
            alike[_description(found)].append(found)
    repeated = {
        hashlib.sha256(repr(description).encode()).hexdigest()[:24]: group
        for description, group in alike.items()
        if len(group) >= FEWEST_CALLS
    }
    if sum(len(x.nodes) for group in repeated.values() for x in group[1:]) < FEWEST_SPARED_OPS:
        yield
        return
    shared_kernels.update(
        {digest: (_copy_of(x), x.donated) for digest, (x, *_) in repeated.items()}
    )
    calls = [(digest, each) for digest, group in repeated.items() for each in group]
    # Replace the last first, so that each one's operands are still the nodes that were found.
    for digest, each in sorted(calls, key=lambda call: -places[call[1].results[0]]):
        _replace(each, digest, graph)
    module.recompile()
    try:
        yield
    except Exception as error:
        if is_dynamos_signal(error):
            raise
        raise SharedKernelError from error
    finally:
        for digest in repeated:
            del shared_kernels[digest]


def _is_inlined(node: fx.Node) -> bool:
    """Return whether `node` has no memory of its own, so each run that reads it gets a copy."""
    is_part = node.target is operator.getitem and is_view(node.all_input_nodes[0])
    return is_view(node) or is_part or FROM_BYTES_KEY in node.meta


def _runs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Yield each sequence of fusible ops that lies between two kernels."""
    run: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") or _is_inlined(node) or is_symbolic(node):
            continue
        if node.target is BARRIER:
            is_fused = not node.args[1]
        elif node.target is operator.getitem:
            is_fused = node.args[0] in run
        else:
            is_fused = node.op == "call_function" and kind_of(node, True) is not Kind.KERNEL
        if is_fused:
            run[node] = None
        elif run:
            yield [*run]
            run = {}


def _shared_kernel_of(run: Sequence[fx.Node], places: dict[fx.Node, int]) -> SharedKernel | None:
    """Return `run` with its operands and results, or None if it cannot be compiled on its own."""
    nodes: dict[fx.Node, None] = {}
    inputs: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        for source in node.all_input_nodes:
            if source not in nodes and _is_inlined(source):
                add(source)
            elif source not in nodes:
                inputs[source] = None
        nodes[node] = None

    for node in run:
        add(node)
    operands, own = [node for node in inputs if not is_symbolic(node)], set(run)
    results = [node for node in run if not own.issuperset(_readers(node))]
    edges = [node.meta.get("val") for node in (*operands, *results)]
    if not (operands and results and all(map(_is_shareable, nodes)) and _can_be_passed(edges)):
        return None
    sizes = [node for node in inputs if is_symbolic(node)]
    values = [node.meta["val"] for node in sizes]
    if not all(isinstance(x, torch.SymInt) for x in values) or free_unbacked_symbols(values):
        return None
    if any(node.op == "get_attr" for node in operands):
        return None
    donated = [
        node.op == "call_function"
        and max(map(places.__getitem__, _readers(node))) <= places[run[-1]]
        for node in operands
    ]
    return SharedKernel(operands, sizes, [*nodes], results, donated)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if _is_inlined(user) else [user]


def _is_shareable(node: fx.Node) -> bool:
    if node.target is BARRIER:
        return True
    name = op_name(node)
    must_stay = hazard_of(node) or node.meta.get("unbacked_bindings") or node.meta.get("custom")
    if name in _PADDING_OPS and op_name(node.all_input_nodes[0]) == "full":
        return not must_stay
    return not (must_stay or "assert" in name or any(word in name for word in _UNSHAREABLE_OPS))


def _can_be_passed(values: Sequence[Any]) -> bool:
    return all(
        isinstance(x, torch.Tensor)
        and (x.layout, x.device) == (torch.strided, values[0].device)
        and not (x.is_conj() or x.is_neg() or x.is_complex())
        for x in values
    ) and not free_unbacked_symbols(values)


def _description(shared_kernel: SharedKernel) -> tuple[Any, ...]:
    """Return a key that is equal only for runs with the same ops and the same kind of operands."""
    inputs = [*shared_kernel.operands, *shared_kernel.sizes]
    numbers = {node: _NodeReference(x) for x, node in enumerate([*inputs, *shared_kernel.nodes])}
    steps = (
        (
            str(node.target),
            repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__)),
            node.meta.get("low_precision_pointwise_barrier"),
        )
        for node in shared_kernel.nodes
    )
    edges = (_metadata_of(node.meta["val"]) for node in (*inputs, *shared_kernel.results))
    return (
        *steps,
        *edges,
        *map(numbers.__getitem__, shared_kernel.results),
        *shared_kernel.donated,
    )


class _NodeReference(NamedTuple):
    """A node's position in its run, which cannot be confused with an integer argument."""

    number: int


def _metadata_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.device, *map(_metadata_of, (*value.shape, *value.stride())))
    return value.node.expr if isinstance(value, torch.SymInt) else value


def _copy_of(shared_kernel: SharedKernel) -> fx.Graph:
    graph, copies = fx.Graph(), {}
    for number, node in enumerate([*shared_kernel.operands, *shared_kernel.sizes]):
        copies[node] = graph.placeholder(f"given_{number}")
        copies[node].meta["val"] = node.meta["val"]
    for node in shared_kernel.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in shared_kernel.results])
    return graph


def _replace(shared_kernel: SharedKernel, digest: str, graph: fx.Graph) -> None:
    own = [node for node in shared_kernel.nodes if not _is_inlined(node)]
    with graph.inserting_before(own[0]):
        call = graph.call_function(SHARED_KERNEL, (digest, shared_kernel.operands))
        call.meta["val"] = [node.meta["val"] for node in shared_kernel.results]
        for place, node in enumerate(shared_kernel.results):
            result = graph.call_function(operator.getitem, (call, place))
            node.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(shared_kernel.nodes):
        if not (_is_inlined(node) and node.users):
            graph.erase_node(node)
