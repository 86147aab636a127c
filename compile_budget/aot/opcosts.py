"""How an op runs under the compiler and what it costs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor import lowering
from torch._ops import OpOverload

from compile_budget.aot.flops import flop_formula, flops_of
from compile_budget.aot.hazards import is_symbolic
from compile_budget.aot.purity import TRITON_KERNEL, triton_sources
from compile_budget.aot.sizes import Layouts, tensors_in
from compile_budget.device.protocol import Device
from compile_budget.planning.costs import UNKNOWN_FLOPS_PER_ELEMENT, Rates
from compile_budget.planning.graph import Kind


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REDUCTIONS = _names(
    "sum mean prod amax amin max min argmax argmin any all var var_mean std logsumexp "
    "linalg_vector_norm prepare_softmax_online xor_sum"
)
_BUFFERS = _names(
    "cat cumsum cumprod logcumsumexp cummax cummin index_put _unsafe_index_put scatter "
    "scatter_add scatter_reduce _unsafe_masked_index_put_accumulate as_strided_scatter "
    "inductor_seeds _low_memory_max_pool_with_offsets bucketize searchsorted"
)
SCATTERS = _names("index_put _unsafe_index_put _unsafe_masked_index_put_accumulate")
_GATHERS = _names(
    "embedding gather index _unsafe_index _unsafe_masked_index index_select constant_pad_nd "
    "_low_memory_max_pool_offsets_to_indices"
)
# Inductor's CPU backend stores these when they have several readers.
_STORED_WHEN_SHARED = _names("exp log log10 log1p log2 sigmoid tanh")
_TRANSCENDENTAL = _STORED_WHEN_SHARED | _names("erf erfc erfinv exp2 expm1 sin cos tan atan atan2")
_RANDOM = _names("inductor_random inductor_randint rand randn rand_like randn_like bernoulli")
# Ops that are not tagged pointwise but also take a few passes over memory and no more.
_MEMORY_BOUND = (
    _REDUCTIONS
    | _GATHERS
    | _RANDOM
    | _BUFFERS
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


@dataclass(frozen=True)
class Cost:
    kind: Kind
    seconds: float
    flops: int = 0
    known: bool = True
    heavy: bool = False


def op_name(node: fx.Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) else ""


@functools.cache
def is_memory_bound(target: Any) -> bool:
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


def _is_pooling(name: str) -> bool:
    return "pool" in name and name not in _GATHERS


@functools.cache
def _inductor_kind(target: Any) -> Kind:
    if not isinstance(target, OpOverload):
        return Kind.KERNEL
    name = target._opname
    is_generated = target in lowering.lowerings and target not in lowering.fallbacks
    # Inductor lowers a few ops by hand and falls back only for odd arguments.
    is_generated = is_generated or name in _BUFFERS | _REDUCTIONS
    if not is_generated or not is_memory_bound(target) or name in _LIBRARY_CALLS:
        return Kind.KERNEL
    if _is_pooling(name):
        return Kind.WINDOW
    if name in _BUFFERS:
        return Kind.BUFFER
    if name in _REDUCTIONS and torch.Tag.pointwise not in target.tags:
        return Kind.REDUCTION
    return Kind.RANDOM if name in _RANDOM else Kind.POINTWISE


def cost_of(node: fx.Node, layouts: Layouts, device: Device, fuses: bool) -> Cost:
    name, rates = op_name(node), device.rates
    outputs = tensors_in(layouts[node])
    if not outputs and name != "_local_scalar_dense" and (is_symbolic(node) or "assert" in name):
        return Cost(Kind.POINTWISE, 0.0)
    inputs = [layout for source in node.all_input_nodes for layout in tensors_in(layouts[source])]
    sized_by = inputs if name in _REDUCTIONS else outputs
    if _is_pooling(name):
        sized_by = [*inputs, *outputs]
    elements = max((layout.elements for layout in sized_by), default=0)
    seconds = elements * _weight(name, rates) / rates.elements

    kind = _inductor_kind(node.target) if fuses else Kind.KERNEL
    if kind is not Kind.KERNEL:
        return Cost(kind, seconds, heavy=device.is_host and name in _STORED_WHEN_SHARED)

    counted = flops_of(node, layouts)
    known, flops = counted is not None or _is_cheap(node), counted or 0
    largest = max((layout.elements for layout in (*inputs, *outputs)), default=0)
    priced_flops = flops if known else largest * UNKNOWN_FLOPS_PER_ELEMENT
    moved = sum(layout.touched_bytes for layout in (*inputs, *outputs))
    if flops and "attention" in name and inputs[0].shape:
        # About one exponential for each score, which takes four FLOPs per channel.
        seconds += flops / (4 * inputs[0].shape[-1]) * rates.transcendental_weight / rates.elements
    # By its operands: an 8-bit product has a 16-bit result.
    factors = [layout.dtype for layout in inputs if len(layout.shape) > 1 and flops]
    speedup = device.speedup(str(node.target), factors[0]) if factors else 1.0
    return Cost(kind, seconds + rates.kernel_seconds(priced_flops, moved, speedup), flops, known)


def _is_cheap(node: fx.Node) -> bool:
    """A Triton kernel without a matmul takes a few passes over memory."""
    if str(node.target) == TRITON_KERNEL:
        return not any("dot" in source for source in triton_sources(node))
    return is_memory_bound(node.target)


def _weight(name: str, rates: Rates) -> float:
    if name in _RANDOM:
        return rates.random_weight
    if name == "tanh":
        return rates.tanh_weight
    if name in _TRANSCENDENTAL or name in ("gelu", "silu") or "softmax" in name:
        return rates.transcendental_weight
    if _is_pooling(name):
        return rates.pooling_weight
    return rates.gather_weight if name in _GATHERS else 1.0
