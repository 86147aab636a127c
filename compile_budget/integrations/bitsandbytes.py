"""Patch bitsandbytes' layers so that they can be traced and recomputed.

Their first forward writes to the layer. The 8-bit ones also keep each input where no checkpoint can
free it, so they get a forward of ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from compile_budget.compat.patches import INT8_FORWARD, MATMUL_4BIT
from compile_budget.ir.quantized import INT8_MM
from compile_budget.state import state

_KEY = "bitsandbytes"
_LARGEST_INT8 = 127  # bitsandbytes scales each row so that its largest magnitude maps to this.


def prepare(model: nn.Module) -> None:
    """Make the writes of each quantized layer's first forward now, and install the patches.

    Call it before the model's blocks first run.
    """
    layers: Any = sys.modules.get("bitsandbytes.nn")
    kinds = (layers.Linear4bit, layers.Linear8bitLt) if layers else ()
    layer: Any
    for layer in (x for x in model.modules() if isinstance(x, kinds)):
        if layer.bias is not None and getattr(layer, "compute_dtype", None):
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)
        if getattr(layer.weight, "CB", None) is not None:
            layer.init_8bit_state()
        if _KEY not in state.running:
            state.running[_KEY] = _Patches()


class _Patches(ExitStack):
    """The installed replacements of the 8-bit forward and the 4-bit matmul."""

    def __init__(self) -> None:
        super().__init__()
        self.enter_context(INT8_FORWARD.replaced_by(_traceable(INT8_FORWARD.current())))
        self.enter_context(MATMUL_4BIT.replaced_by(_with_autocast(MATMUL_4BIT.current())))

    def flush(self) -> None:
        pass


def _with_autocast(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap `matmul_4bit` to cast explicitly, as a trace cannot see the autocast inside its op."""

    def matmul_4bit(A: Any, B: Any, quant_state: Any, out: Any = None, bias: Any = None) -> Any:
        if torch.compiler.is_compiling() and torch.is_autocast_enabled(A.device.type):
            dtype = torch.get_autocast_dtype(A.device.type)
            A, bias = A.to(dtype), None if bias is None else bias.to(dtype)
        return original(A, B, quant_state, out, bias)

    return matmul_4bit


def _traceable(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap the 8-bit layer's forward so that a frozen layer can be traced and keeps no input."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        layer_state, bias = self.state, None if self.bias is None else self.bias.to(x.dtype)
        is_frozen = not layer_state.has_fp16_weights and layer_state.CB is not None
        is_plain = x.ndim in (2, 3) and x.numel() > 0
        if not (
            is_frozen and is_plain and (torch.is_grad_enabled() or torch.compiler.is_compiling())
        ):
            return original(self, x)
        # On these devices, training multiplies by the dequantized weight.
        threshold = (
            None if self.training and x.device.type in ("cpu", "xpu") else layer_state.threshold
        )
        return _Int8Linear.apply(x, layer_state.CB, layer_state.SCB, bias, threshold)  # type: ignore[no-any-return]

    return forward


def _dequantized(weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.to(dtype).mul_((scales * (1 / _LARGEST_INT8))[:, None])


class _Int8Linear(torch.autograd.Function):
    """A linear layer with a frozen int8 weight, which saves only that weight and its scales."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, scales: Any, bias: Any, threshold: Any) -> Any:
        ctx.save_for_backward(weight, scales)
        ctx.dtype = x.dtype
        if threshold is None:
            return functional.linear(x, _dequantized(weight, scales, x.dtype), bias)
        rows = x.reshape(-1, x.shape[-1])
        outliers = (rows.half().abs() >= threshold).any(0) if threshold > 0 else None
        product = INT8_MM(scales, outliers, bias, rows, weight.T, threshold=float(threshold))
        # Autograd forbids in-place writes to an ordinary view that a custom function returns.
        return torch.ops.aten._unsafe_view(product, (*x.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = gradient.to(ctx.dtype) @ _dequantized(*ctx.saved_tensors, ctx.dtype)  # type: ignore[call-arg]
        if ctx.needs_input_grad[3]:
            grad_bias = gradient.flatten(0, -2).sum(0, dtype=ctx.dtype)
        return grad_x, None, None, grad_bias, None
