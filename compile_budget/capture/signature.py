"""Compute digests that recognise a graph or a model in a later compile or another process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from compile_budget.compat.private import OptimizedModule
from compile_budget.ir.sizes import concrete, sizes_of
from compile_budget.planning.quotas import Shapes, Signature


def _digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def source_of(placeholder: fx.Node) -> str:
    """Return the expression through which Dynamo reached this input, or "" if it has none."""
    return getattr(getattr(placeholder, "_dynamo_source", None), "name", "")


def is_state(source: str) -> bool:
    """Return whether a Dynamo source names a parameter, a buffer or a quantized weight.

    bitsandbytes keeps an 8-bit weight and its scales in a plain attribute.
    """
    is_registered = "._parameters[" in source or "._buffers[" in source
    return is_registered or source.endswith((".state.CB", ".state.SCB"))


def _example(node: fx.Node) -> torch.Tensor | None:
    """Return the node's example tensor, or None if it is a scalar that needs no gradient.

    Dynamo passes dynamic floats as such scalars, which a static graph does not have.
    """
    value = node.meta.get("example_value")
    return (
        value if isinstance(value, torch.Tensor) and (value.ndim or value.requires_grad) else None
    )


def batch_inputs(module: fx.GraphModule) -> dict[int, torch.Tensor]:
    """Return the example tensors of the inputs that are not parameters or buffers, by position."""
    return {
        position: tensor
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if (tensor := _example(node)) is not None
        and not (isinstance(tensor, nn.Parameter) or is_state(source_of(node)))
    }


def batch_sizes(module: fx.GraphModule) -> dict[int, Sequence[Any]]:
    """Return the shapes of the batch's inputs, by position.

    A dynamic integer input that sets some other tensor's shape follows, as a shape of length 1.
    """
    sizes = {position: sizes_of(tensor) for position, tensor in batch_inputs(module).items()}
    examples = (_example(node) for node in module.graph.nodes)
    elsewhere = symbols_in(sizes_of(x) for x in examples if x is not None) - symbols_in(
        sizes.values()
    )
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        number = node.meta.get("example_value")
        if isinstance(number, torch.SymInt) and symbols_in([[number]]) & elsewhere:
            sizes[position] = (number,)
    return sizes


def symbols_in(shapes: Iterable[Sequence[Any]]) -> set[Any]:
    """Return the SymPy symbols on which these shapes depend."""
    dynamic = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return {symbol for size in dynamic for symbol in size.node.expr.free_symbols}


def paired(traced: Iterable[Sequence[Any]], shapes: Shapes) -> list[tuple[torch.SymInt, int]]:
    """Pair each dynamic size in the `traced` shapes with the number that it has in `shapes`."""
    return [
        (size, number)
        for sizes, shape in zip(traced, shapes, strict=False)
        for size, number in zip(sizes, shape, strict=False)
        if isinstance(size, torch.SymInt)
    ]


def signature_of(module: fx.GraphModule, owners: Sequence[str]) -> Signature:
    """Return a digest of the graph that ignores the batch's sizes, along with those sizes.

    `owners` has the path of the module that owns each input.
    """
    batch = batch_inputs(module)
    inputs = [
        (x.dtype, x.requires_grad, x.ndim if i in batch else (owners[i], [*map(concrete, x.shape)]))
        for i, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if (x := _example(node)) is not None
    ]
    shapes = tuple(tuple(map(concrete, sizes)) for sizes in batch_sizes(module).values())
    return Signature(_digest((inputs, list(_ops(module)))), shapes)


def _ops(module: fx.GraphModule) -> Iterator[tuple[Any, ...]]:
    """Yield each op's name, dtype and constants, except integers, which may be sizes."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if node.op.startswith("call") and (tensor := _example(node)) is not None:
                arguments = (*node.args, *node.kwargs.values())
                constants = [value for value in arguments if isinstance(value, (float, bool))]
                yield getattr(node.target, "__name__", node.target), tensor.dtype, constants


def fingerprint_of(model: nn.Module) -> str:
    """Return a digest of the model's layers and parameters that ignores values and devices."""
    layers = [type(m).__name__ for m in model.modules() if not isinstance(m, OptimizedModule)]
    parameters = [
        (name.replace("_orig_mod.", ""), tuple(p.shape), p.dtype, p.requires_grad)
        for name, p in model.named_parameters()
    ]
    return _digest((layers, parameters))
