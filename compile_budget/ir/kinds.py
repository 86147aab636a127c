"""Classify ops by how the compiler runs them, and count the FLOPs of library kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from compile_budget.compat.private import OpOverload, lowering
from compile_budget.device.layout import Layout
from compile_budget.ir import quantized
from compile_budget.ir.hazards import is_symbolic
from compile_budget.ir.nodes import op_name
from compile_budget.ir.sizes import Layouts
from compile_budget.planning.graph import Kind

# These kernels do the same arithmetic as one that PyTorch has a formula for.
_SAME_FLOPS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
}
_OTHER_MATMULS = (
    *("_int_mm", "_scaled_mm_v2"),
    *("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
)
# Attention's forward has two matmuls. Its backward has five of that size: one to recompute the
# scores, and four for the gradients.
_ATTENTION_BACKWARD_FLOPS_RATIO = 2.5


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


REDUCTIONS = _names(
    "sum mean prod amax amin max min argmax argmin any all var var_mean std logsumexp "
    "linalg_vector_norm prepare_softmax_online xor_sum"
)
_FILLS_A_BUFFER = _names(
    "cat cumsum cumprod logcumsumexp cummax cummin index_put _unsafe_index_put scatter "
    "scatter_add scatter_reduce _unsafe_masked_index_put_accumulate as_strided_scatter "
    "inductor_seeds _low_memory_max_pool_with_offsets bucketize searchsorted"
)
SCATTERS = _names("index_put _unsafe_index_put _unsafe_masked_index_put_accumulate")
GATHERS = _names(
    "embedding gather index _unsafe_index _unsafe_masked_index index_select constant_pad_nd "
    "_low_memory_max_pool_offsets_to_indices"
)
# Inductor's CPU backend stores these when they have several readers.
STORED_WHEN_SHARED = _names("exp log log10 log1p log2 sigmoid tanh")
TRANSCENDENTAL = STORED_WHEN_SHARED | _names("erf erfc erfinv exp2 expm1 sin cos tan atan atan2")
RANDOM = _names("inductor_random inductor_randint rand randn rand_like randn_like bernoulli")
# Ops that are not tagged pointwise but also take a few passes over memory and no more.
_MEMORY_BOUND = (
    REDUCTIONS
    | GATHERS
    | RANDOM
    | _FILLS_A_BUFFER
    | _names(
        "_to_copy copy copy_ clone stack repeat flip roll tril triu full zeros ones empty arange "
        "iota scalar_tensor fill lift_fresh_copy slice_scatter select_scatter slice_backward "
        "select_backward embedding_dense_backward convert_element_type inductor_lookup_seed "
        "rev diagonal_scatter "
        "one_hot glu index_add fma _local_scalar_dense"
    )
)
_MEMORY_BOUND_WORDS = (
    *("_norm", "softmax", "pool", "upsample", "_like", "new_", "dropout", "nll_loss", "mse_loss"),
    *("_pad", "empty", "assert", "constrain"),
)
_LIBRARY_CALLS = _names("bernoulli rand randn _local_scalar_dense")


@functools.cache
def is_memory_bound(target: Any) -> bool:
    """Return whether the op is known to cost only a few passes over memory."""
    if not isinstance(target, OpOverload):
        return False
    name = target._opname
    if target.namespace not in ("aten", "prims") or flop_formula(target):
        return False
    return (
        torch.Tag.pointwise in target.tags
        or name in _MEMORY_BOUND
        or any(word in name for word in _MEMORY_BOUND_WORDS)
    )


def is_pooling(name: str) -> bool:
    return "pool" in name and name not in GATHERS


@functools.cache
def _inductor_kind(target: Any) -> Kind:
    if not isinstance(target, OpOverload):
        return Kind.KERNEL
    name = target._opname
    is_generated = target in lowering.lowerings and target not in lowering.fallbacks
    # Inductor lowers a few ops by hand and falls back only for odd arguments.
    is_generated = is_generated or name in _FILLS_A_BUFFER | REDUCTIONS
    if not is_generated or not is_memory_bound(target) or name in _LIBRARY_CALLS:
        return Kind.KERNEL
    if is_pooling(name):
        return Kind.WINDOW
    if name in _FILLS_A_BUFFER:
        return Kind.BUFFER
    if name in REDUCTIONS and torch.Tag.pointwise not in target.tags:
        return Kind.REDUCTION
    return Kind.RANDOM if name in RANDOM else Kind.POINTWISE


def kind_of(node: fx.Node, fuses: bool) -> Kind:
    """Return how the node runs. Unless the compiler `fuses`, each op that does work is a kernel."""
    return (
        Kind.POINTWISE if is_free(node) else _inductor_kind(node.target) if fuses else Kind.KERNEL
    )


def is_free(node: fx.Node) -> bool:
    """Return whether the node is arithmetic on sizes or an assertion, which cost nothing."""
    name = op_name(node)
    is_assertion = "assert" in name and not isinstance(node.meta.get("val"), torch.Tensor)
    return is_assertion or (is_symbolic(node) and name != "_local_scalar_dense")


def _matmul_flops(left: Any, right: Any, *_: Any, **__: Any) -> int:
    """Count a matmul's FLOPs. Groups that split one matrix between them add up to one matmul."""
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return int(2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1])


def _flex_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Count `flex_attention` as dense, because its sparsity depends on the data."""
    return int(2 * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1]))


def _flex_backward_flops(*args: Any, **_: Any) -> int:
    return int(_ATTENTION_BACKWARD_FLOPS_RATIO * _flex_flops(*args))


def _flash_flops(op: OpOverload, *args: Any, **kwargs: Any) -> int:
    names = (declared.name for declared in op._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    length = given.get("max_seqlen_k") or given["k"].shape[-3]
    factor = _ATTENTION_BACKWARD_FLOPS_RATIO if "backward" in op._opname else 1
    return int(4 * factor * given["q"].numel() * length)


def _convolution_backward_flops(*args: Any, **__: Any) -> int:
    """Count the forward's FLOPs for each gradient. PyTorch's formula leaves out the groups."""
    gradient, x, weight, *_, is_transposed, _, _, output_mask = args
    return int(
        2
        * (x if is_transposed else gradient).numel()
        * weight.shape[1:].numel()
        * sum(output_mask[:2])
    )


def flop_formula(target: Any) -> Callable[..., int] | None:
    """Return a function from the op's arguments to its FLOPs, or None if there is no formula."""
    if not isinstance(target, OpOverload):
        return {"flex_attention": _flex_flops, "flex_attention_backward": _flex_backward_flops}.get(
            str(target)
        )
    name = target._opname
    if formula := quantized.flop_formula(target):
        return formula
    if target.namespace == "aten" and name in _OTHER_MATMULS:
        return _matmul_flops
    if target is torch.ops.aten.convolution_backward.default:
        return _convolution_backward_flops
    if target.namespace.startswith("flash_attn") and name.startswith("_flash_attn_"):
        has_operands = {"q", "k"} <= {declared.name for declared in target._schema.arguments}
        return functools.partial(_flash_flops, target) if has_operands else None
    equivalent = _SAME_FLOPS.get(name)
    return flop_registry.get(
        getattr(torch.ops.aten, equivalent) if equivalent else target.overloadpacket
    )


def flops_of(node: fx.Node, layouts: Layouts) -> int | None:
    """Return the node's FLOPs at the planned sizes, or None if its op has no formula."""
    formula = flop_formula(node.target)
    if formula is None:
        return None
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda source: _as_meta_tensors(layouts[source])
    )
    if isinstance(node.target, OpOverload) and "attention" in node.target._opname:
        args = with_all_heads(args)
    return int(formula(*args, **kwargs, out_val=_as_meta_tensors(layouts[node])))


def _as_meta_tensors(described: Any) -> Any:
    if isinstance(described, Layout):
        return torch.empty(described.shape, dtype=described.dtype, device="meta")
    return tuple(map(_as_meta_tensors, described)) if isinstance(described, tuple) else described


def with_all_heads(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return attention's arguments with as many heads in each tensor as the first one has.

    Not every version's FLOP formula accepts grouped-query attention, which costs the same.
    """
    first = args[0]
    return tuple(
        arg.new_empty((*first.shape[:2], *arg.shape[2:]))
        if isinstance(arg, torch.Tensor) and arg.ndim == first.ndim == 4
        else arg
        for arg in args
    )
