"""Describe bitsandbytes' quantized matmuls to the planner, and define our own 8-bit one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from compile_budget.compat.private import OpOverload

GEMM_4BIT = "bitsandbytes::gemm_4bit"
DEQUANTIZING = ("bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise")
_INT8_MM = "compile_budget::int8_mm"
# bitsandbytes' 8-bit matmuls, each with the position of its weight among the arguments.
_INT8_MATMULS = {"bitsandbytes::int8_scaled_mm": 1, "bitsandbytes::int8_mixed_scaled_mm": 2}
PURE = (GEMM_4BIT, *DEQUANTIZING, _INT8_MM)
# Under double quantization, bitsandbytes quantizes the scales in blocks of this many.
_SCALES_PER_NESTED_BLOCK = 256


def name_of(target: Any) -> str:
    """Return the op's name as "namespace::name", or "" if it is no `OpOverload`."""
    return target._schema.name if isinstance(target, OpOverload) else ""


def decompositions() -> dict[OpOverload, Callable[..., torch.Tensor]]:
    """Return the decomposition of a 4-bit matmul, if bitsandbytes has registered that op.

    As a dequantization and a plain matmul, it can be tiled with one dequantization for all tiles.
    """
    op = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    return {op.default: _dequantized_then_multiplied} if op else {}


def _dequantized_then_multiplied(
    x: torch.Tensor,
    packed: torch.Tensor,
    shape: Sequence[int],
    absmax: torch.Tensor,
    block: int,
    kind: str,
    bias: torch.Tensor | None = None,
    absmax_8bit: torch.Tensor | None = None,
    absmax_code: torch.Tensor | None = None,
    absmax_offset: torch.Tensor | None = None,
) -> torch.Tensor:
    ops = torch.ops.bitsandbytes
    if absmax_8bit is not None:
        nested = absmax_8bit, absmax, absmax_code, _SCALES_PER_NESTED_BLOCK, torch.float32
        absmax = ops.dequantize_blockwise.default(*nested) + absmax_offset
    weight = ops.dequantize_4bit.default(packed, absmax, block, kind, shape, x.dtype)
    with torch.autocast(x.device.type, enabled=False):  # The op was traced with the dtype of `x`.
        return functional.linear(x, weight, bias)


def _int8_mm(
    scales: Any, outliers: Any, bias: Any, rows: Any, weight: Any, *, threshold: float
) -> Any:
    """Compute LLM.int8() with bitsandbytes' own kernels.

    Those look for outlier columns only in the rows that they are given. `outliers` marks the
    columns of the whole batch, so a tile gets exactly the values that it would get in that batch.
    """
    ops = torch.ops.bitsandbytes
    # The CPU kernel temporarily writes into its operand, so it gets a copy.
    halves = rows.to(torch.float16, copy=rows.is_cpu)
    quantized, row_scales, _ = ops.int8_vectorwise_quant.default(halves, threshold)
    del halves
    operands = quantized, weight.T, row_scales, scales
    if outliers is None:
        return ops.int8_scaled_mm.default(*operands, bias, rows.dtype)
    quantized.masked_fill_(outliers, 0)
    product, _ = ops.int8_mixed_scaled_mm.default(rows, *operands, outliers.nonzero()[:, 0], bias)
    # Under autocast, its dtype depends on whether there are outliers.
    return product.to(rows.dtype)


_library = torch.library.Library("compile_budget", "FRAGMENT")
# Its last two operands are those of `mm`.
_library.define(
    "int8_mm(Tensor scales, Tensor? outliers, Tensor? bias, Tensor rows, Tensor weight, *, "
    "float threshold) -> Tensor",
    tags=torch.Tag.needs_exact_strides,
)
_library.impl("int8_mm", _int8_mm, "CompositeExplicitAutograd")
torch.library.register_fake(
    _INT8_MM, lambda *args, **_: args[3].new_empty(args[3].shape[0], args[4].shape[1]), lib=_library
)
INT8_MM = torch.ops.compile_budget.int8_mm.default


def flop_formula(target: Any) -> Callable[..., int] | None:
    """Return a function from a quantized matmul's arguments to its FLOPs, or None for other ops."""
    if target is INT8_MM:
        return lambda *args, **_: 2 * args[3].numel() * args[4].shape[1]
    if name_of(target) == GEMM_4BIT:
        return lambda x, _, shape, *__, **___: 2 * x.numel() * shape[0]
    if name_of(target) in _INT8_MATMULS:
        place = _INT8_MATMULS[name_of(target)]
        return lambda *args, **_: 2 * args[0].numel() * args[place].shape[0]
    return None


def scratch_of(target: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
    """Return the sizes in bytes of the temporaries that a quantized op holds at its peak.

    `arguments` is keyed by name, and has a `Layout` for each tensor. For other ops, return None.
    """
    if name_of(target) == GEMM_4BIT:
        weights = torch.Size(arguments["shapeB"]).numel()
        # Double quantization needs the float32 scales twice: before and after adding the offset.
        scales = [4 * weights // arguments["blocksize"]] * 2 * ("absmax_8bit" in arguments)
        return [weights * arguments["A"].dtype.itemsize, *scales]
    if target is INT8_MM:
        size_in = arguments["rows"].elements
        size_out = arguments["rows"].shape[0] * arguments["weight"].shape[1]
        # The peak is at the float16 operand and the search for outliers, or at the int32 product.
        return max(
            [2 * size_in, 2 * size_in, size_in, size_in],
            [size_in, 4 * size_out, 2 * size_out],
            key=sum,
        )
    return [] if name_of(target) in DEQUANTIZING else None
