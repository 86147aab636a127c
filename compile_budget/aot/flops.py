"""The arithmetic of matmuls, convolutions and attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

from compile_budget.aot.sizes import Layouts
from compile_budget.device.layout import Layout

# These kernels do the same arithmetic as one that PyTorch has a formula for.
_SAME_FLOPS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
}
_PRODUCTS = (
    *("_int_mm", "_scaled_mm_v2"),
    *("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
)
# Attention's backward makes the scores again, and has four more products of that size.
_BACKWARD_OVER_FORWARD = 2.5


def _product(left: Any, right: Any, *_: Any, **__: Any) -> int:
    """Groups that split one matrix between them add up to a single product."""
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return int(2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1])


def _flex(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Without its sparsity, which depends on the data."""
    return int(2 * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1]))


def _flex_backward(*args: Any, **_: Any) -> int:
    return int(_BACKWARD_OVER_FORWARD * _flex(*args))


def _flash(op: OpOverload, *args: Any, **kwargs: Any) -> int:
    names = (declared.name for declared in op._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    length = given.get("max_seqlen_k") or given["k"].shape[-3]
    factor = _BACKWARD_OVER_FORWARD if "backward" in op._opname else 1
    return int(4 * factor * given["q"].numel() * length)


def flop_formula(target: Any) -> Callable[..., int] | None:
    if not isinstance(target, OpOverload):
        return {"flex_attention": _flex, "flex_attention_backward": _flex_backward}.get(str(target))
    name = target._opname
    if target.namespace == "aten" and name in _PRODUCTS:
        return _product
    if target.namespace.startswith("flash_attn") and name.startswith("_flash_attn_"):
        has_operands = {"q", "k"} <= {declared.name for declared in target._schema.arguments}
        return functools.partial(_flash, target) if has_operands else None
    twin = _SAME_FLOPS.get(name)
    return flop_registry.get(getattr(torch.ops.aten, twin) if twin else target.overloadpacket)


def flops_of(node: fx.Node, layouts: Layouts) -> int | None:
    formula = flop_formula(node.target)
    if formula is None:
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: _shapes(layouts[source]))
    if isinstance(node.target, OpOverload) and "attention" in node.target._opname:
        args = _with_all_heads(args)
    return int(formula(*args, **kwargs, out_val=_shapes(layouts[node])))


def _shapes(described: Any) -> Any:
    if isinstance(described, Layout):
        return torch.empty(described.shape, dtype=described.dtype, device="meta")
    return tuple(map(_shapes, described)) if isinstance(described, tuple) else described


def _with_all_heads(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Not every version's formula accepts grouped-query attention, which costs the same."""
    first = args[0]
    return tuple(
        arg.new_empty((*first.shape[:2], *arg.shape[2:]))
        if isinstance(arg, torch.Tensor) and arg.ndim == first.ndim == 4
        else arg
        for arg in args
    )
