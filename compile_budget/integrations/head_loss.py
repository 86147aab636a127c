"""Recognise a head whose logits go, row by row, into a cross-entropy, however that is written.

Such a head needs no trace: `runtime/cross_entropy.py` runs it in tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.integrations.head_program import HeadOp, pick
from compile_budget.ir.formulas import Size
from compile_budget.runtime.cross_entropy import Elementwise, Loss, LossRows, rows_of
from compile_budget.step import profile
from compile_budget.step.controller import controller_of
from compile_budget.step.loss_table import Operands, loss_table
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.running import Invocation
from compile_budget.step.starting import Start

# The most distinct head computations that are compiled for one model. Further ones get their logits
# whole, so a script that applies other functions at each step does not compile without end.
MOST_HEADS = 16
_CASTS = ("float", "double", "half", "bfloat16", "to", "type_as", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_SCALINGS = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "mul"),
    **dict.fromkeys(("div", "true_divide", "__truediv__"), "div"),
}


class Losses:
    """The plan tables of one model's cross-entropies, one for each distinct loss and operands."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._tables: dict[Hashable, PlanTable] = {}

    def call(self, last: HeadOp, model: nn.Module, head: str, start: Callable[[], Start]) -> Any:
        """Run the ops that end in `last` as a tiled cross-entropy, and return its result.

        `head` is the projection's module name, and `start` describes the micro-batch if this call
        begins one. Return None for any other use of the logits, which is then traced and planned.
        """
        if (found := _head_loss_of(last)) is None:
            return None
        loss, x, weight, *_, matched = found
        needs_grad = (
            torch.is_grad_enabled() and y is not None and y.requires_grad for y in found[1:4]
        )
        operands = Operands(x.shape[-1], len(weight), x.dtype, weight.dtype, *needs_grad)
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
        invocation = Invocation(self._tables[key], size, found[1:5], head, head, activation=0)
        result = controller.call(invocation, start)
        result = result.view(matched.shape) if loss.is_by_row else result
        return result if matched.factor == 1 else result * matched.factor


class _Reduction(NamedTuple):
    """The op that reduces the rows, expressed as a multiple of a cross-entropy."""

    given: Any  # the op that produced its input
    labels: Any  # None if it reads all the classes alike
    shape: Any  # of its result, if that is not reduced
    axis: int  # of the classes in its input
    ignored: int | None = None
    reduction: str = "none"
    smoothing: float = 0.0
    factor: float = 1.0
    needs_log_probabilities: bool = True
    dtype: torch.dtype | None = None  # of its result, if not its input's


class _HeadLoss(NamedTuple):
    """A recognised cross-entropy with its operands."""

    loss: Loss
    x: torch.Tensor
    weight: torch.Tensor  # with a row for each class
    bias: torch.Tensor | None
    rows: LossRows
    matched: _Reduction


def _head_loss_of(last: HeadOp) -> _HeadLoss | None:
    """Return the cross-entropy that the ops up to `last` compute, or None if they are not one."""
    if (matched := _match_reduction(last)) is None or not (ops := _chain_to(matched.given)):
        return None
    if any(x.has_gradients != last.has_gradients for x in ops):
        return None
    projection, *ops = ops
    (x, weight, *bias), classes = projection.arguments[0], projection.result.shape[-1]
    logits = _LogitsTracker(projection, x.device)
    if any(map(torch.is_tensor, bias)) and bias[0].shape != (classes,):
        return None
    if not (all(map(logits.follow, ops)) and logits.is_axis(matched.axis)):
        return None
    if logits.sign == 0 if matched.needs_log_probabilities else logits.sign < 0:
        return None
    positions, labels = logits.positions.squeeze(logits.axis), matched.labels
    labels = torch.zeros_like(positions) if labels is None else labels
    if type(labels) is not torch.Tensor or (labels.dtype, labels.device) != (torch.long, x.device):
        return None
    if positions.shape != labels.shape or not labels.numel():
        return None
    if not (rows := rows_of(positions.flatten(), labels.flatten(), matched.ignored, classes)):
        return None
    dtype, functions = matched.dtype or logits.dtype, tuple(logits.functions)
    loss = Loss(projection.result.dtype, functions, matched.smoothing, matched.reduction, dtype)
    weight = weight if projection.function is functional.linear else weight.T
    matched = matched._replace(factor=matched.factor * (logits.sign or 1))
    return _HeadLoss(loss, x, weight, bias[0] if bias else None, rows, matched)


def _chain_to(last: Any) -> list[HeadOp]:
    """Return the ops from the projection to `last`, or [] unless each is the next one's input."""
    ops = [last]
    while isinstance(ops[0], HeadOp) and ops[0].arguments[0]:
        ops.insert(0, ops[0].arguments[0][0])
    return ops[1:] if len(ops) > 1 and ops[1].is_first else []


def _match_reduction(last: HeadOp) -> _Reduction | None:
    (args, kwargs), name = last.arguments, last.function.__name__
    if not (args and isinstance(args[0], HeadOp)):
        return None
    if last.function is pick:
        return _match_gather(*args, **kwargs)
    if last.function in (functional.cross_entropy, functional.nll_loss):
        found = _match_loss(*args, **kwargs)
        is_autocast, dtype = dict(last.autocast)["enabled"], args[0].result.dtype
        return found and found._replace(
            needs_log_probabilities=last.function is functional.nll_loss,
            dtype=torch.promote_types(dtype, torch.float32) if is_autocast else None,
        )
    return _match_sum_or_mean(last, *args, **kwargs) if name in ("sum", "mean") else None


def _match_loss(
    input: HeadOp,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> _Reduction | None:
    """Match a loss. The signature is that of `cross_entropy`, which includes that of `nll_loss`."""
    is_plain = weight is size_average is reduce is None and torch.is_tensor(target)
    if not (is_plain and reduction in ("mean", "sum", "none") and 0 <= label_smoothing <= 1):
        return None
    return _Reduction(input, target, target.shape, 1, ignore_index, reduction, label_smoothing)


def _match_gather(input: HeadOp, dim: int, index: Any) -> _Reduction | None:
    """Match a gather of one log-probability from each row, which is a negated cross-entropy."""
    if type(index) is not torch.Tensor or index.shape[-1] != 1:
        return None
    return _Reduction(input, index.squeeze(-1), index.shape, dim, factor=-1)


def _match_sum_or_mean(last: HeadOp, input: HeadOp, *args: Any, **kwargs: Any) -> _Reduction | None:
    """Match a sum or mean of each row's log-probabilities: a cross-entropy with smoothing of 1."""
    axis, (shape, dtype, device) = [*args, kwargs.get("dim")][0], input.result
    if type(axis) is not int or not -len(shape) <= axis < len(shape):
        return None
    with torch.autocast(**dict(last.autocast)):
        like = last.function(
            torch.empty([1] * len(shape), dtype=dtype, device=device), *args, **kwargs
        )
    if torch.promote_types(dtype, like.dtype) != like.dtype or like.is_complex():
        return None
    narrow = [*shape]
    narrow[axis % len(shape) : axis % len(shape) + 1] = [1] * (like.ndim == len(shape))
    is_a_sum = last.function.__name__ == "sum"
    if is_a_sum and like.dtype is torch.float16:  # It may overflow, and the mean would not.
        return None
    factor = -shape[axis] if is_a_sum else -1
    return _Reduction(input, None, narrow, axis, smoothing=1.0, factor=factor, dtype=like.dtype)


class _LogitsTracker:
    """A tracker that follows the logits' rows through views, and collects the elementwise ops."""

    def __init__(self, projection: HeadOp, device: torch.device) -> None:
        *leading, self._classes = projection.result.shape
        self.dtype, self.axis, self._device = projection.result.dtype, len(leading), device
        self.functions: list[Elementwise] = []
        self.sign = 0  # After a `log_softmax` it is 1, or -1 if that has been negated.
        # This has the logits' shape with a single class. Each element is its row's index.
        self.positions = torch.arange(torch.Size(leading).numel(), device=device).view(*leading, 1)

    def is_axis(self, axis: Any) -> bool:
        """Return whether `axis`, counted from either end, is that of the classes."""
        return type(axis) is int and axis in (self.axis, self.axis - self.positions.ndim)

    def follow(self, op: HeadOp) -> bool:
        """Account for the next op. Return False if it mixes rows or classes, or reads a tensor."""
        (_, *args), kwargs = op.arguments
        name, (shape, dtype, device) = op.function.__name__, op.result
        is_last, previous_dtype = self.axis == self.positions.ndim - 1, self.dtype
        has_scalar_operand = [*map(type, args)] in ([int], [float]) and args[0] and not kwargs
        self.dtype = dtype
        if device != self._device or not dtype.is_floating_point:
            return False
        if name == "log_softmax" and not self.sign:
            self.functions += [Elementwise("to", (dtype,))] * (dtype != previous_dtype)
            self.sign = 1
            return self.is_axis([*args, kwargs.get("dim")][0])
        if self.sign and name in _CASTS:
            return torch.promote_types(previous_dtype, dtype) == dtype
        if self.sign and name in ("neg", "__neg__"):
            self.sign = -self.sign
        elif self.sign and (name == "tanh" or name in _SCALINGS):
            return False
        elif name in _CASTS:
            self.functions += [Elementwise("to", (dtype,))] * (dtype != previous_dtype)
        elif name == "tanh":
            self.functions.append(Elementwise(name))
        elif name in _SCALINGS and has_scalar_operand:
            self.functions.append(Elementwise(_SCALINGS[name], (args[0],)))
        elif name in ("transpose", "permute"):
            marked = [1 + (axis == self.axis) for axis in range(len(shape))]
            moved = op.function(torch.empty(marked, device="meta"), *args, **kwargs)
            self.positions = op.function(self.positions, *args, **kwargs)
            self.axis = moved.shape.index(2)
        elif name in (*_RESHAPES, "__getitem__") and is_last and shape[-1:] == (self._classes,):
            return dtype == previous_dtype and self._reshape(name, args, (*shape[:-1], 1))
        else:
            return False
        return dtype == previous_dtype or name in _CASTS

    def _reshape(self, name: str, args: list[Any], shape: tuple[int, ...]) -> bool:
        if name == "__getitem__":
            spread = self.positions.expand(*self.positions.shape[:-1], self._classes)[args[0]]
            if spread.stride(-1):  # The index has taken the classes' axis away.
                return False
            self.positions = spread[..., :1]
        self.positions, self.axis = self.positions.reshape(shape), len(shape) - 1
        return True
