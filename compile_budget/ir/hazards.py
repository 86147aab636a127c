"""Find the ops that give another result, or repeat an effect, when they run a second time."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import fx

from compile_budget.compat.private import HigherOrderOperator, OpOverload, kernel_side_table
from compile_budget.ir import quantized

aten = torch.ops.aten
_BUILTIN = ("aten", "prims")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
# Arguments that switch an op's randomness off.
_NOT_RANDOM_WHEN = {"dropout_p": 0, "train": False}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Ops outside aten and prims that are known to be pure. If one has a dropout, it must be 0.
PURE_OPS = (
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
    "flash_attn_3::_flash_attn_forward",
    "torch_attn::_varlen_attn",
    *quantized.PURE,
)
TRITON_KERNEL = "triton_kernel_wrapper_functional"
# A Triton kernel whose source has one of these may vary between runs, or write unseen by tracing.
_IMPURE_WORDS = (
    *("atomic_", "inline_asm", "extern_", "device_print", "pointer_type", "pi32_t"),
    *("globaltimer", "smid", "volatile"),
)


class Hazard(Enum):
    """A reason why an op must not run twice.

    The value completes the sentence "it is never recomputed, because it ...".
    """

    RANDOM = "draws random numbers"
    COLLECTIVE = "communicates with other ranks"
    EFFECT = "has a side effect"
    DATA_DEPENDENT = "has a size or value that only its first run can bind"
    OPAQUE = "is a custom or higher-order op that may be random or have side effects"
    SNAPSHOT = "is a copy of an input that the forward may overwrite"


SNAPSHOT_KEY = "compile_budget_snapshot"


def is_view(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and (
        target.is_view or target is aten._unsafe_view.default
    )


def is_symbolic(node: fx.Node) -> bool:
    """Return whether the node's value is a SymInt, a SymFloat or a SymBool."""
    return isinstance(node.meta.get("val"), _SYMBOLS)


def is_tagged_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def hazard_of(node: fx.Node) -> Hazard | None:
    """Return why the node must not run twice, or None if it is safe to recompute."""
    target = node.target
    if node.op != "call_function" or target is operator.getitem:
        return None
    if SNAPSHOT_KEY in node.meta:
        return Hazard.SNAPSHOT
    if isinstance(target, HigherOrderOperator):
        if _is_pure_higher_order_op(node):
            return None
        has_effect = target.name() == "with_effects" or "auto_functionalized" in target.name()
        return Hazard.EFFECT if has_effect or node.is_impure() else Hazard.OPAQUE
    if not isinstance(target, OpOverload):
        return None if is_symbolic(node) else Hazard.OPAQUE
    if target.namespace in _COLLECTIVES:
        return Hazard.COLLECTIVE
    if target._schema.is_mutable or not target._schema.returns:
        return Hazard.EFFECT
    if is_tagged_random(node) and not _randomness_is_off(node, target):
        return Hazard.RANDOM
    if node.meta.get("unbacked_bindings") and not is_view(node):
        return Hazard.DATA_DEPENDENT
    if target._schema.name in PURE_OPS:
        has_dropout = any(argument.name == "dropout_p" for argument in target._schema.arguments)
        return Hazard.OPAQUE if has_dropout and not _randomness_is_off(node, target) else None
    is_known = target.namespace in _BUILTIN or target._schema.name == "compile_budget::tiles"
    return None if is_known else Hazard.OPAQUE


def _is_pure_higher_order_op(node: fx.Node) -> bool:
    """Only Triton kernels and `flex_attention` can be inspected, so all others count as impure."""
    if node.meta.get("unbacked_bindings"):
        return False
    if str(node.target) == TRITON_KERNEL:
        return is_pure_triton(node)
    if str(node.target) != "flex_attention":
        return False
    owner: Any = node.graph.owning_module
    parts = (x for x in node.all_input_nodes if x.op == "get_attr")
    graphs = [getattr(getattr(owner, str(x.target), None), "graph", None) for x in parts]
    inner = (each for graph in graphs if graph for each in graph.nodes)
    return owner is not None and not any(map(hazard_of, inner))


def _randomness_is_off(node: fx.Node, target: OpOverload) -> bool:
    """Return whether an argument disables the op's randomness.

    Attention kernels are tagged random even when their dropout is 0.
    """
    for position, argument in enumerate(target._schema.arguments):
        is_known = target.namespace in _BUILTIN or target._schema.name in PURE_OPS
        if is_known and argument.name in _NOT_RANDOM_WHEN:
            given = node.kwargs.get(argument.name, argument.default_value)
            value = node.args[position] if position < len(node.args) else given
            return isinstance(value, (int, float)) and value == _NOT_RANDOM_WHEN[argument.name]
    return False


def is_pure_triton(node: fx.Node) -> bool:
    """Return whether a Triton kernel's source is available and shows nothing impure."""
    sources = triton_sources(node)
    return bool(sources) and not any(word in text for text in sources for word in _IMPURE_WORDS)


def triton_sources(node: fx.Node) -> list[str]:
    """Return the source of a Triton kernel and of the user's functions that it calls or takes."""
    arguments: Any = node.kwargs
    constants = kernel_side_table.get_constant_args(arguments["constant_args_idx"])
    given = [kernel_side_table.get_kernel(arguments["kernel_idx"]), *constants.values()]
    kernels = [kernel for kernel in map(_without_autotuner, given) if hasattr(kernel, "src")]
    for kernel in kernels:
        kernels += [helper for helper in _called_triton_functions(kernel) if helper not in kernels]
    return [kernel.src for kernel in kernels]


def _without_autotuner(kernel: Any) -> Any:
    while hasattr(kernel, "fn") and not hasattr(kernel, "src"):
        kernel = kernel.fn
    return kernel


def _called_triton_functions(kernel: Any) -> Iterator[Any]:
    """Yield the user's other Triton functions that it names, directly or through a module."""
    function = kernel.fn
    names = function.__code__.co_names
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in found:
        if isinstance(value, ModuleType):
            members = (vars(value)[name] for name in names if name in vars(value))
            is_users = not value.__name__.startswith("triton")
            found += [
                member
                for member in members
                if is_users and not any(member is each for each in found)
            ]
        elif hasattr(value, "src") and not value.fn.__module__.startswith("triton"):
            yield value
