"""The matmuls of quantized weights: what bitsandbytes' ops do, and our form of its 8-bit one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from compile_budget.compat.private import OpOverload

GEMM_4BIT = "bitsandbytes::gemm_4bit"
DEQUANTIZING = ("bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise")
_INT8_MM = "compile_budget::int8_mm"
# bitsandbytes' own, each with the position of its weight.
_INT8_PRODUCTS = {"bitsandbytes::int8_scaled_mm": 1, "bitsandbytes::int8_mixed_scaled_mm": 2}
PURE = (GEMM_4BIT, *DEQUANTIZING, _INT8_MM)
_NESTED_BLOCK = 256  # scales, which share one scale of their own under double quantization


def name_of(target: Any) -> str:
    return target._schema.name if isinstance(target, OpOverload) else ""


def decompositions() -> dict[OpOverload, Callable[..., torch.Tensor]]:
    """As two ops, a 4-bit matmul can be tiled with its weight dequantized once for all tiles."""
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
        nested = absmax_8bit, absmax, absmax_code, _NESTED_BLOCK, torch.float32
        absmax = ops.dequantize_blockwise.default(*nested) + absmax_offset
    weight = ops.dequantize_4bit.default(packed, absmax, block, kind, shape, x.dtype)
    with torch.autocast(x.device.type, enabled=False):  # The op was traced with the dtype of `x`.
        return functional.linear(x, weight, bias)


def _int8_mm(
    scales: Any, outliers: Any, bias: Any, rows: Any, weight: Any, *, threshold: float
) -> Any:
    """LLM.int8() by bitsandbytes' own kernels.

    Those find the columns with outliers in the rows that they are given. `outliers` marks the
    columns of the whole batch, so a tile gets the very values that it would get as a part of that.
    """
    ops = torch.ops.bitsandbytes
    # A CPU's kernel writes into its operand for a while.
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
    if target is INT8_MM:
        return lambda *args, **_: 2 * args[3].numel() * args[4].shape[1]
    if name_of(target) == GEMM_4BIT:
        return lambda x, _, shape, *__, **___: 2 * x.numel() * shape[0]
    if name_of(target) in _INT8_PRODUCTS:
        place = _INT8_PRODUCTS[name_of(target)]
        return lambda *args, **_: 2 * args[0].numel() * args[place].shape[0]
    return None


def scratch_of(target: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
    """Return the most blocks that the op takes while it runs, if it is one of these."""
    if name_of(target) == GEMM_4BIT:
        weights = torch.Size(arguments["shapeB"]).numel()
        scales = [4 * weights // arguments["blocksize"]] * 2 * ("absmax_8bit" in arguments)
        return [weights * arguments["A"].dtype.itemsize, *scales]
    if target is INT8_MM:
        given = arguments["rows"].elements
        made = arguments["rows"].shape[0] * arguments["weight"].shape[1]
        # First the operand in float16 and the search for outliers, then the product in int32.
        return max([2 * given, 2 * given, given, given], [given, 4 * made, 2 * made], key=sum)
    return [] if name_of(target) in DEQUANTIZING else None
