"""Compute a projection and its cross-entropy in tiles of rows, with no more matmuls than eager.

Each tile's gradients are computed right after its loss, and are scaled once the backward supplies
the incoming gradient. Rows whose label is ignored never reach the projection. A loss for each row,
which the script may weight in any way, takes one more matmul unless the projection's weight is
frozen or all rows are weighted equally.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from compile_budget.compat.autograd import is_batched
from compile_budget.ir.tiles import CPU_ACCUMULATION_CHUNKS, MAX_TILES_SUMMED_IN_16_BITS, bounds_of

# Counts of rows are rounded up to a multiple of this, which suits tensor cores.
ROW_MULTIPLE = 16
# float16 gradients are rescaled if the true incoming gradient is within this ratio of the assumed
# one, which loses two bits at most. Otherwise they are recomputed.
_MAX_RESCALE_RATIO = 4


class Keeps(Enum):
    """What a tiled loss saves for its backward."""

    GRADIENTS = auto()
    LOGITS = auto()  # For few rows, they are smaller than the weight's gradient.
    NOTHING = auto()  # The logits are recomputed.


class LossTiling(NamedTuple):
    """One way to run a tiled loss: the most rows in a tile, and what the forward saves."""

    most_rows: int
    keeps: Keeps


class Elementwise(NamedTuple):
    """One function between the projection and the loss: `to`, `mul`, `div` or `tanh`."""

    name: str
    operands: tuple[Any, ...] = ()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return getattr(values, self.name)(*self.operands)  # type: ignore[no-any-return]

    def backward(self, given: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Return the gradient of the input `given`, from the gradient of the output."""
        if self.name == "tanh":
            return torch.ops.aten.tanh_backward(gradient, self(given))  # type: ignore[no-any-return]
        return gradient.to(given.dtype) if self.name == "to" else self(gradient)

    @property
    def gain(self) -> float:
        """Return the largest factor by which the function's backward enlarges a gradient."""
        power = {"mul": 1, "div": -1}.get(self.name)
        return max(abs(self.operands[0]) ** power, 1) if power else 1.0


class Loss(NamedTuple):
    """The definition of a cross-entropy loss, apart from its tensors."""

    dtype: torch.dtype  # of the projection
    functions: tuple[Elementwise, ...]
    smoothing: float
    reduction: str  # as for `cross_entropy`
    result_dtype: torch.dtype

    @property
    def wide_dtype(self) -> torch.dtype:
        """Return the dtype in which the softmax is computed, which is at least float32."""
        given = [x.operands[0] for x in self.functions if x.name == "to"]
        return torch.promote_types([self.dtype, *given][-1], torch.float32)

    @property
    def is_by_row(self) -> bool:
        return self.reduction == "none"

    def divisor(self, rows: LossRows) -> int:
        """Return the number by which the sum of the rows' losses is divided."""
        return rows.counted if self.reduction == "mean" else 1

    @property
    def has_float16(self) -> bool:
        return torch.float16 in (self.dtype, *(y for x in self.functions for y in x.operands))

    def of_a_tile(
        self, logits: torch.Tensor, labels: torch.Tensor, scale: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """Return each row's loss, as the only item of a list. A negative label is ignored.

        Given a `scale` for each row's loss, it also overwrites `logits` with their gradient.
        """
        values, counts, classes = [logits], labels >= 0, logits.shape[1]
        for function in self.functions:
            values.append(function(values[-1]))
        dtype, scores = values[-1].dtype, values.pop().to(self.wide_dtype)
        log_total, labels = scores.logsumexp(1, keepdim=True), labels.clamp(min=0)[:, None]
        losses = log_total - (1 - self.smoothing) * scores.gather(1, labels)
        if self.smoothing:
            losses = losses - self.smoothing * scores.mean(1, keepdim=True)
        if scale is not None:
            scores = (scores - log_total).exp()
            is_label = torch.arange(classes, device=logits.device) == labels
            scores = torch.where(is_label, scores - (1 - self.smoothing), scores)
            scores = scores - self.smoothing / classes if self.smoothing else scores
            # As in eager, an ignored row gets 0 even if its scale is not finite.
            scores = (scores * torch.where(counts, scale, 0)[:, None]).to(dtype)
            for function in reversed(self.functions):
                scores = function.backward(values.pop(), scores)
            logits.copy_(scores)
        return [torch.where(counts, losses[:, 0], 0)]


class LossRows(NamedTuple):
    """The rows of the projection that the loss reads, with those that have a label first.

    Ignored rows are included only to pad the count to a multiple of `ROW_MULTIPLE`.
    """

    positions: torch.Tensor  # among the rows of the projection's input
    labels: torch.Tensor  # negative if ignored
    counted: int  # how many are not ignored
    places: torch.Tensor  # among the labels that were given
    given: int  # how many those were

    def spread(self, losses: torch.Tensor) -> torch.Tensor:
        """Return the rows' losses in the order of the labels that were given."""
        return losses.new_zeros(self.given).index_copy(0, self.places, losses)

    def with_nonzero_gradient(self, incoming: torch.Tensor) -> LossRows:
        """Return the rows whose incoming gradient is not 0. It syncs with the device once."""
        is_skipped = (incoming[self.places] == 0) | (self.labels < 0)
        order = _counted_rows_first(is_skipped, counted := len(is_skipped) - int(is_skipped.sum()))
        labels = self.labels.masked_fill(is_skipped, -1)[order]
        return LossRows(self.positions[order], labels, counted, self.places[order], self.given)


def rows_of(
    positions: torch.Tensor, labels: torch.Tensor, ignored: int | None, classes: int
) -> LossRows | None:
    """Return the rows to compute for these labels, or None if a label is out of range.

    `positions` has each label's row in the projection's input, and `ignored` is the loss's
    `ignore_index`. It syncs with the device once.
    """
    is_ignored = (
        torch.zeros_like(labels, dtype=torch.bool) if ignored is None else labels == ignored
    )
    is_invalid = ~is_ignored & ((labels < 0) | (labels >= classes))
    skipped, invalid = torch.stack([is_ignored.sum(), is_invalid.sum()]).tolist()
    counted = len(labels) - skipped
    order, labels = _counted_rows_first(is_ignored, counted), labels.masked_fill(is_ignored, -1)
    return (
        None if invalid else LossRows(positions[order], labels[order], counted, order, len(labels))
    )


def _counted_rows_first(is_skipped: torch.Tensor, counted: int) -> torch.Tensor:
    """Return the indices of the `counted` rows that are not skipped, then of some as padding."""
    return is_skipped.to(torch.uint8).argsort(stable=True)[: padded(counted)]


def padded(rows: int) -> int:
    """Round a count of rows up to a positive multiple of `ROW_MULTIPLE`."""
    return max(math.ceil(rows / ROW_MULTIPLE), 1) * ROW_MULTIPLE


def total_dtype(weight: torch.dtype, tiles: int) -> torch.dtype:
    """Return the dtype in which the weight's gradient is added up."""
    return (
        torch.promote_types(weight, torch.float32)
        if tiles > MAX_TILES_SUMMED_IN_16_BITS
        else weight
    )


@dataclass(eq=False)
class TiledLoss:
    """A projection with its cross-entropy, as a differentiable function that runs in tiles."""

    loss: Loss
    # `Loss.of_a_tile`, or a compiled function with the same signature.
    tile: Callable[..., Sequence[torch.Tensor]]
    # The gradient that the last backward started from, if that was the same for all rows.
    last_incoming: float | None = None

    def __call__(self, tiling: LossTiling, x: Any, weight: Any, bias: Any, rows: LossRows) -> Any:
        """Return the loss of `linear(x, weight, bias)`. `weight` has a row for each class."""
        return _TiledLossFunction.apply(
            (self, tiling, rows, torch.is_grad_enabled()), x, weight, bias
        )

    def run(
        self,
        most_rows: int,
        rows: LossRows,
        tensors: Any,
        wanted: Sequence[bool],
        incoming: Any,
        kept: list[torch.Tensor] | None = None,
    ) -> tuple[torch.Tensor, list[Any]]:
        """Return the loss, and the `wanted` gradients of `tensors`: the input, weight and bias.

        `incoming` is the loss's gradient. A run without gradients appends each tile's logits to
        `kept`, and a run with gradients consumes those.
        """
        (x, weight, bias), loss = tensors, self.loss
        bounds, wide = bounds_of(len(rows.labels), most_rows), loss.wide_dtype
        dtypes = x.dtype, total_dtype(weight.dtype, len(bounds)), wide
        gradients: list[Any] = [
            torch.zeros(given.shape, dtype=dtype, device=x.device) if is_wanted else None
            for given, dtype, is_wanted in zip(tensors, dtypes, wanted, strict=True)
        ]
        incoming = (
            incoming[rows.places] if loss.is_by_row and torch.is_tensor(incoming) else incoming
        )
        scales = x.new_ones(len(rows.labels), dtype=wide) * incoming / max(loss.divisor(rows), 1)
        losses, matrix = x.new_empty(len(rows.labels), dtype=wide), x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            weight, bias = _cast(loss.dtype, weight, bias)
            for start, stop in bounds:
                positions, labels = rows.positions[start:stop], rows.labels[start:stop].clone()
                given = matrix.index_select(0, positions).to(loss.dtype)
                logits = (
                    kept.pop(0) if kept and any(wanted) else functional.linear(given, weight, bias)
                )
                if kept is not None and not any(wanted):
                    kept.append(logits)
                scale = [scales[start:stop].clone()] if any(wanted) else []
                (losses[start:stop],) = self.tile(logits, labels, *scale)
                _add_a_tile(gradients, logits, given, weight, positions)
                del logits, given  # before the next tile's are allocated
        del weight, matrix
        total = rows.spread(losses) if loss.is_by_row else losses.sum() / loss.divisor(rows)
        pairs = zip(gradients, tensors, strict=True)
        return total.to(loss.result_dtype), [y if y is None else y.to(z.dtype) for y, z in pairs]

    def whole(self, rows: LossRows, x: Any, weight: Any, bias: Any) -> torch.Tensor:
        """Return the loss without tiles, as in eager, which can be differentiated twice."""
        loss, given = self.loss, (x.reshape(-1, x.shape[-1])[rows.positions], weight, bias)
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(*_cast(loss.dtype, *given))
            for function in loss.functions:
                logits = function(logits)
            total = functional.cross_entropy(
                logits.to(loss.wide_dtype),
                rows.labels,
                ignore_index=-1,
                reduction=loss.reduction,
                label_smoothing=loss.smoothing,
            )
        return (rows.spread(total) if loss.is_by_row else total).to(loss.result_dtype)

    def assumed_incoming(self, learns_a_weight: bool) -> float | None:
        """Return the incoming gradient that the forward assumes, or None if it can assume none.

        Gradients in float16 vanish or overflow unless they are computed at about their true scale.
        Those of a weight are sums over the rows, which can afterwards only be scaled all alike.
        """
        if self.loss.has_float16:
            return None if self.loss.is_by_row else self.last_incoming
        is_unequal = self.loss.is_by_row and learns_a_weight and self.last_incoming is None
        return None if is_unequal else 1.0

    def scaled_by_row(
        self, gradients: Sequence[Any] | None, incoming: torch.Tensor, rows: LossRows, wanted: Any
    ) -> list[Any] | None:
        """Scale the forward's gradients in place by each row's incoming gradient, and return them.

        Return None if they must be recomputed, as when a weight trains and the rows' scales differ.
        """
        incoming, has_sums = incoming[rows.places].masked_fill(rows.labels < 0, 0), any(wanted[1:])
        if has_sums:
            least, most = torch.stack(incoming[: max(rows.counted, 1)].aminmax()).tolist()
            self.last_incoming = most if least == most else None
        if not gradients or (has_sums and self.last_incoming is None):
            return None
        if has_sums:
            return [x if x is None else x.mul_(incoming[0]) for x in gradients]
        matrix = gradients[0].view(-1, gradients[0].shape[-1])
        matrix.mul_(
            incoming.new_zeros(len(matrix)).index_copy(0, rows.positions, incoming)[:, None]
        )
        return [*gradients]

    def may_scale(
        self, gradients: Sequence[Any], assumed: float | None, incoming: Any, rows: LossRows
    ) -> bool:
        """Return whether gradients that were computed for `assumed` may be scaled to `incoming`.

        In float16, they must overflow exactly when eager's would.
        """
        if not self.loss.has_float16:
            return bool(assumed)
        self.last_incoming = now = float(incoming)
        most = now * math.prod(x.gain for x in self.loss.functions)
        is_safe = abs(most) / max(self.loss.divisor(rows), 1) < torch.finfo(torch.half).max
        if not (
            assumed and is_safe and 1 / _MAX_RESCALE_RATIO <= now / assumed <= _MAX_RESCALE_RATIO
        ):
            return False
        ends = (end for x in gradients if x is not None for end in x.aminmax())
        return now == assumed or all(end.isfinite() for end in ends)


def _cast(dtype: torch.dtype, *tensors: torch.Tensor | None) -> list[Any]:
    return [x if x is None else x.to(dtype) for x in tensors]


def _add_a_tile(
    gradients: Sequence[Any], grad_logits: Any, given: Any, weight: Any, positions: torch.Tensor
) -> None:
    """Add one tile's contribution to the gradients of the input, weight and bias."""
    grad_x, grad_weight, grad_bias = gradients
    if grad_x is not None:
        grad_x.view(-1, grad_x.shape[-1]).index_copy_(
            0, positions, (grad_logits @ weight).to(grad_x.dtype)
        )
    if grad_weight is not None and grad_weight.dtype == given.dtype:
        torch.addmm(grad_weight, grad_logits.T, given, out=grad_weight)
    elif grad_weight is not None:  # In chunks, as the whole product is as large as the weight.
        rows = padded(len(weight) // CPU_ACCUMULATION_CHUNKS)
        for total, part in zip(grad_weight.split(rows), grad_logits.T.split(rows), strict=True):
            total.add_(part @ given)
    if grad_bias is not None:
        grad_bias.add_(grad_logits.sum(0))


class _TiledLossFunction(torch.autograd.Function):
    """The autograd function behind `TiledLoss`."""

    @staticmethod
    def forward(
        ctx: Any, known: tuple[TiledLoss, LossTiling, LossRows, bool], *tensors: Any
    ) -> Any:
        tiled, (most_rows, keeps), rows, has_gradients = ctx.known = known
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        is_early = has_gradients and keeps is Keeps.GRADIENTS
        ctx.assumed = tiled.assumed_incoming(any(ctx.needs_input_grad[2:])) if is_early else None
        ctx.logits = [] if has_gradients and keeps is Keeps.LOGITS else None
        wanted = [bool(x and ctx.assumed) for x in ctx.needs_input_grad[1:]]
        given = most_rows, rows, tensors, wanted
        total, ctx.gradients = tiled.run(*given, ctx.assumed or 1.0, ctx.logits)
        return total

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, incoming: torch.Tensor | None) -> Any:
        (tiled, (most_rows, _), rows, _), wanted = ctx.known, ctx.needs_input_grad[1:]
        tensors, gradients, ctx.gradients = ctx.saved_tensors, ctx.gradients, None
        if incoming is None:
            return None, None, None, None
        if (is_differentiated := torch.is_grad_enabled()) or is_batched(incoming):
            with torch.enable_grad():
                # A gradient that is taken at a weight itself would call the weight's hooks.
                aliases: list[Any] = [x if x is None else x.view_as(x) for x in tensors]
                total = tiled.whole(rows, *aliases)
            differentiable = [x for x, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
            found = iter(
                torch.autograd.grad(total, differentiable, incoming, None, is_differentiated)
            )
            return None, *(next(found) if is_wanted else None for is_wanted in wanted)
        if tiled.loss.is_by_row:
            gradients = gradients if ctx.assumed else None
            if scaled := tiled.scaled_by_row(gradients, incoming, rows, wanted):
                return None, *scaled
            rows = rows if ctx.logits else rows.with_nonzero_gradient(incoming)
        elif gradients and tiled.may_scale(gradients, ctx.assumed, incoming, rows):
            factor = incoming / ctx.assumed if rows.counted else 0  # 0 times inf would be NaN.
            return None, *(x if x is None else x.mul_(factor) for x in gradients)
        del gradients
        return None, *tiled.run(most_rows, rows, tensors, wanted, incoming, ctx.logits)[1]
