"""Let bitsandbytes' layers be traced and recomputed.

Their first forward writes to the layer. The 8-bit ones also keep each input where no checkpoint can
free it, so they get a forward of ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from compile_budget.compat.patches import INT8_FORWARD
from compile_budget.ir.quantized import INT8_MM
from compile_budget.state import state

_KEY = "bitsandbytes"
_LARGEST_INT8 = 127


def prepare(model: nn.Module) -> None:
    """Call it before the model's blocks first run."""
    layers: Any = sys.modules.get("bitsandbytes.nn")
    for layer in model.modules() if layers else ():
        is_4bit = isinstance(layer, layers.Linear4bit)
        if is_4bit and layer.bias is not None and layer.compute_dtype:
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)  # type: ignore[arg-type, union-attr]
        if not isinstance(layer, layers.Linear8bitLt):
            continue
        if getattr(layer.weight, "CB", None) is not None:
            layer.init_8bit_state()  # type: ignore[operator]
        if _KEY not in state.running:
            state.running[_KEY] = _Patch()


class _Patch:
    def __init__(self) -> None:
        self._patch = INT8_FORWARD.replaced_by(_traceable(INT8_FORWARD.current()))
        self._patch.__enter__()

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._patch.__exit__(None, None, None)


def _traceable(own: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        known, bias = self.state, None if self.bias is None else self.bias.to(x.dtype)
        is_frozen = not known.has_fp16_weights and known.CB is not None
        is_plain = x.ndim in (2, 3) and x.numel() > 0
        if not (
            is_frozen and is_plain and (torch.is_grad_enabled() or torch.compiler.is_compiling())
        ):
            return own(self, x)
        # On these devices, training multiplies by the dequantized weight.
        threshold = None if self.training and x.device.type in ("cpu", "xpu") else known.threshold
        return _Linear.apply(x, known.CB, known.SCB, bias, threshold)  # type: ignore[no-any-return]

    return forward


def _dequantized(weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.to(dtype).mul_((scales * (1 / _LARGEST_INT8))[:, None])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, scales: Any, bias: Any, threshold: Any) -> Any:
        ctx.save_for_backward(weight, scales)
        ctx.dtype = x.dtype
        if threshold is None:
            return functional.linear(x, _dequantized(weight, scales, x.dtype), bias)
        rows = x.reshape(-1, x.shape[-1])
        outliers = (rows.half().abs() >= threshold).any(0) if threshold > 0 else None
        product = INT8_MM(scales, outliers, bias, rows, weight.T, threshold=float(threshold))
        # A view of a function's own result could not be written to.
        return torch.ops.aten._unsafe_view(product, (*x.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = gradient.to(ctx.dtype) @ _dequantized(*ctx.saved_tensors, ctx.dtype)  # type: ignore[call-arg]
        if ctx.needs_input_grad[3]:
            of_bias = gradient.flatten(0, -2).sum(0, dtype=ctx.dtype)
        return of_x, None, None, of_bias, None
