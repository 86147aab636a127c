"""Recognise a head whose logits go, row by row, into a cross-entropy that is one number."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.integrations.head_program import Step
from compile_budget.ir.formulas import Size
from compile_budget.runtime.cross_entropy import Elementwise, Loss, Rows, rows_of
from compile_budget.step import profile
from compile_budget.step.controller import controller_of
from compile_budget.step.loss_table import Operands, loss_table
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.running import Invocation
from compile_budget.step.starting import Start

MOST_HEADS = 16  # A script that applies other functions each time gets its logits whole.
_CASTS = ("float", "double", "half", "bfloat16", "to", "type_as", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_SCALINGS = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "mul"),
    **dict.fromkeys(("div", "true_divide", "__truediv__"), "div"),
}


class Losses:
    """The tables of one model's cross-entropies."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._tables: dict[Hashable, PlanTable] = {}

    def call(self, last: Step, model: nn.Module, head: str, start: Callable[[], Start]) -> Any:
        """Return None for any other use of the logits, which is then traced and planned."""
        if (found := _head_loss_of(last)) is None:
            return None
        loss, x, weight, *_ = found
        learns = (torch.is_grad_enabled() and y is not None and y.requires_grad for y in found[1:4])
        operands = Operands(x.shape[-1], len(weight), x.dtype, weight.dtype, *learns)
        key, size, device = (loss, operands, x.device), Size((), x.numel()), device_at(x.device)
        controller = controller_of(device)
        if key not in self._tables:
            if len(self._tables) >= MOST_HEADS:
                return None
            with controller.compiling(f"{self._name}: compiling the loss", is_brief=True):
                table = loss_table(self._name, loss, operands, size, self._options, device)
            self._tables[key] = table
        if whole_step := profile.current.get():
            whole_step.owners[self._tables[key]] = [model]
        invocation = Invocation(self._tables[key], size, found[1:], head, head, activation=0)
        return controller.call(invocation, start)


class _HeadLoss(NamedTuple):
    loss: Loss
    x: torch.Tensor
    weight: torch.Tensor  # with a row for each class
    bias: torch.Tensor | None
    rows: Rows


def _head_loss_of(last: Step) -> _HeadLoss | None:
    if last.function is not functional.cross_entropy:
        return None
    args, kwargs = last.arguments
    steps, labels, ignored, reduction, smoothing, is_plain = _arguments(*args, **kwargs)
    if not (is_plain and reduction in ("mean", "sum") and 0 <= smoothing <= 1):
        return None
    projection, *steps = steps
    if any(x.has_gradients != last.has_gradients for x in (projection, *steps)):
        return None
    (x, weight, *bias), classes = projection.arguments[0], projection.result.shape[-1]
    if type(labels) is not torch.Tensor or (labels.dtype, labels.device) != (torch.long, x.device):
        return None
    logits = _Logits(projection, x.device)
    if any(map(torch.is_tensor, bias)) and bias[0].shape != (classes,):
        return None
    if not (all(map(logits.follow, steps)) and logits.axis == 1):
        return None
    positions = logits.positions.squeeze(1)
    if positions.shape != labels.shape or not labels.numel():
        return None
    if not (rows := rows_of(positions.flatten(), labels.flatten(), ignored, classes)):
        return None
    dtype = logits.dtype
    if dict(last.autocast)["enabled"]:
        dtype = torch.promote_types(dtype, torch.float32)
    functions = tuple(logits.functions)
    loss = Loss(projection.result.dtype, functions, smoothing, reduction == "mean", dtype)
    weight = weight if projection.function is functional.linear else weight.T
    return _HeadLoss(loss, x, weight, bias[0] if bias else None, rows)


def _arguments(
    input: Step,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, ...]:
    """It has `cross_entropy`'s signature. The steps are returned from the projection on."""
    steps = [input]
    while isinstance(steps[0], Step) and steps[0].arguments[0]:
        steps.insert(0, steps[0].arguments[0][0])
    is_plain = weight is size_average is reduce is None and len(steps) > 1 and steps[1].is_first
    return steps[1:], target, ignore_index, reduction, label_smoothing, is_plain


class _Logits:
    """Follows the rows through views, and collects what is done to each element."""

    def __init__(self, projection: Step, device: torch.device) -> None:
        *leading, self._classes = projection.result.shape
        self.dtype, self.axis, self._device = projection.result.dtype, len(leading), device
        self.functions: list[Elementwise] = []
        # It has the logits' shape, but for one class. Each element is its row's number.
        self.positions = torch.arange(torch.Size(leading).numel(), device=device).view(*leading, 1)

    def follow(self, step: Step) -> bool:
        """Return False if the step mixes rows or classes, or reads another tensor."""
        (_, *args), kwargs = step.arguments
        name, (shape, dtype, device) = step.function.__name__, step.result
        is_last, was = self.axis == self.positions.ndim - 1, self.dtype
        is_by_a_number = [*map(type, args)] in ([int], [float]) and args[0] and not kwargs
        self.dtype = dtype
        if device != self._device or not dtype.is_floating_point:
            return False
        if name in _CASTS:
            self.functions += [Elementwise("to", (dtype,))] * (dtype != was)
        elif name == "tanh":
            self.functions.append(Elementwise(name))
        elif name in _SCALINGS and is_by_a_number:
            self.functions.append(Elementwise(_SCALINGS[name], (args[0],)))
        elif name in ("transpose", "permute"):
            marked = [1 + (axis == self.axis) for axis in range(len(shape))]
            moved = step.function(torch.empty(marked, device="meta"), *args, **kwargs)
            self.positions = step.function(self.positions, *args, **kwargs)
            self.axis = moved.shape.index(2)
        elif name in (*_RESHAPES, "__getitem__") and is_last and shape[-1:] == (self._classes,):
            return dtype == was and self._reshape(name, args, (*shape[:-1], 1))
        else:
            return False
        return dtype == was or name in _CASTS

    def _reshape(self, name: str, args: list[Any], shape: tuple[int, ...]) -> bool:
        if name == "__getitem__":
            spread = self.positions.expand(*self.positions.shape[:-1], self._classes)[args[0]]
            if spread.stride(-1):  # The index has taken the classes' axis away.
                return False
            self.positions = spread[..., :1]
        self.positions, self.axis = self.positions.reshape(shape), len(shape) - 1
        return True
