"""Run a step without values, to find its calls and what lies outside them.

Each block is replaced by a function that only holds its inputs and makes its outputs. The
allocator is read at the marks at which training reads it, and the same memory model learns that.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from compile_budget.compat.private import (
    disable_current_modes,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from compile_budget.device import device_at
from compile_budget.errors import UsageError
from compile_budget.integrations import transformers
from compile_budget.integrations.blocks import blocks_of, kind_of
from compile_budget.integrations.head import WIDENING
from compile_budget.ir.formulas import Size
from compile_budget.ir.sizes import gradient_bytes
from compile_budget.runtime.cross_entropy import Loss, TiledLoss
from compile_budget.step.loss_table import Operands, table_of_tiles
from compile_budget.step.memory_model import MemoryModel
from compile_budget.step.micro_batch import GraphCall, Site, handed_to, keys_of
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.readings import BEFORE_THE_CALLS, Event, Reading, split
from compile_budget.tools.bench.workloads import Workload
from compile_budget.tools.estimate.as_on_a_gpu import Allocator, fused_attention
from compile_budget.tools.estimate.job import META
from compile_budget.tools.estimate.tables import Tracer


class Survey(NamedTuple):
    calls: Sequence[GraphCall]
    model: MemoryModel
    seconds: float  # of what lies outside the calls
    flops: float
    input_bytes: int


class Surveyor:
    def __init__(self, model: nn.Module, tracer: Tracer) -> None:
        self.tracer = tracer
        self.blocks = {name: (x, kind_of(x)) for name, x in blocks_of(model).items()}
        self.gradient_bytes = {
            x: gradient_bytes(y.parameters()) for x, (y, _) in self.blocks.items()
        }
        inside = {id(x) for block, _ in self.blocks.values() for x in block.modules()}
        others = [x for x in model.modules() if id(x) not in inside]
        self.trained = [*{x for each in others for x in each.parameters(False) if x.requires_grad}]
        linear = (x for x in others if isinstance(x, nn.Linear))
        self.heads = [x for x in linear if x.out_features >= WIDENING * x.in_features]

    def survey(
        self, workload: Workload, has_tiles: bool, accumulates: bool, like: Survey | None = None
    ) -> Survey:
        """With `has_tiles` the head is a call too. `like` differs only in its batch size."""
        for parameter in self.trained:
            parameter.grad = torch.empty_like(parameter) if accumulates else None
        try:
            return _SurveyedStep(self, accumulates, like).run(workload, has_tiles)
        except (RuntimeError, IndexError) as error:
            raise UsageError(
                f"Cannot run {workload.name} without values: {type(error).__name__}: {error}\n"
                "To learn what fits, run `compile-budget tune --max-length` on a GPU."
            ) from error


class _AtTheHead(Exception):
    """It ends the model's forward, as the loss is part of the head's call."""


class _SurveyedStep:
    def __init__(self, surveyor: Surveyor, accumulates: bool, like: Survey | None) -> None:
        self._surveyor, self._accumulates, self._like = surveyor, accumulates, like
        self._allocator, self._readings = Allocator(), list[Reading]()
        self._calls: list[GraphCall] = []
        self._occurrences: Counter[str] = Counter()
        self._known: dict[Hashable, Any] = {}
        self._last_outputs: set[int] = set()
        self._of_blocks = 0  # the bytes of their gradients so far
        self._loss: torch.Tensor | None = None

    def run(self, workload: Workload, has_tiles: bool) -> Survey:
        surveyor = self._surveyor
        with ExitStack() as stack:
            for name, (block, kind) in surveyor.blocks.items():
                hook = functools.partial(self._block, name, block, kind)
                stack.callback(vars(block).pop, "_call_impl")
                vars(block)["_call_impl"] = hook
            for head in surveyor.heads if has_tiles else ():
                stack.enter_context(head.register_forward_pre_hook(self._head))
            stack.enter_context(fused_attention())
            stack.enter_context(self._allocator)
            with suppress(_AtTheHead):
                self._loss = workload.loss_fn(workload.model(*workload.args, **workload.kwargs))
            if not self._calls:
                raise UsageError(f"{workload.name} calls none of its blocks.")
            assert self._loss is not None
            self._loss.backward()
            self.mark(Event.END, BEFORE_THE_CALLS)
        given = sum(x.nbytes for x in workload.tensors)
        allocator = self._allocator
        return Survey(self._calls, self._learnt(), allocator.seconds, allocator.flops, given)

    def mark(self, event: Event, call: int) -> None:
        allocator, made = self._allocator, self._of_blocks
        if not self._accumulates:
            made += sum(x.grad.nbytes for x in self._surveyor.trained if x.grad is not None)
        if event is Event.FINISHED and not self._accumulates:
            own = self._calls[call]
            size = self._surveyor.gradient_bytes.get(own.module, 0) * (own.site.occurrence == 0)
            self._of_blocks, allocator.level = self._of_blocks + size, allocator.level + size
        peak = max(allocator.peak, allocator.level)
        self._readings.append(Reading(event, call, peak, allocator.level, made))
        allocator.peak = allocator.level

    def _block(self, name: str, block: nn.Module, kind: Hashable, *args: Any, **kwargs: Any) -> Any:
        for cache in transformers.caches_among(args, kwargs):
            args, kwargs = transformers.without(cache, args, kwargs)
        values = tree_leaves((args, kwargs))
        tensors = [x for x in values if torch.is_tensor(x)]
        learns = torch.is_grad_enabled() and bool(
            self._surveyor.gradient_bytes[name] or any(x.requires_grad for x in tensors)
        )
        key = kind, len(values), learns, *(x.shape for x in tensors)
        if key not in self._known:
            with disable_current_modes():
                self._known[key] = self._traced(block, args, kwargs, learns)
        table, size, outputs = self._known[key]
        leaves, structure = tree_flatten(outputs)
        blanks = [x for x in leaves if torch.is_tensor(x)]
        made = iter(self._call(name, table, size, tensors, blanks, learns))
        return tree_unflatten([next(made) if torch.is_tensor(x) else x for x in leaves], structure)

    def _traced(self, block: nn.Module, args: Any, kwargs: Any, learns: bool) -> Any:
        if self._like is None:
            if learns and args and torch.is_tensor(args[0]) and args[0].is_floating_point():
                args = args[0].detach().requires_grad_(), *args[1:]  # All then share one trace.
            return self._surveyor.tracer.call(block, args, kwargs)
        base = self._like.calls[len(self._calls)]
        given = _activation([x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)])
        factor = given.nbytes / max(base.input_bytes, 1)
        size = Size(base.size.values, round(base.size.elements * factor), factor)
        with torch.no_grad():
            return base.table, size, block.forward(*args, **kwargs)

    def _head(self, head: Any, args: Sequence[torch.Tensor]) -> None:
        if not self._calls:
            return
        (x,), weight = args, head.weight
        learns = x.requires_grad, weight.requires_grad, False
        operands = Operands(head.in_features, head.out_features, x.dtype, weight.dtype, *learns)
        tiled = TiledLoss(loss := Loss(x.dtype, (), 0.0, "mean", torch.float32), loss.of_a_tile)
        size, options = Size((), x.numel()), self._surveyor.tracer.options
        row_bytes = operands.classes * x.dtype.itemsize
        table = table_of_tiles("", tiled, operands, row_bytes, size, options, device_at(META))
        blank = torch.empty((), device=META)
        (self._loss,) = self._call("the head", table, size, [x, weight], [blank], learns=True)
        raise _AtTheHead

    def _call(
        self,
        name: str,
        table: PlanTable,
        size: Size,
        tensors: Sequence[torch.Tensor],
        blanks: Sequence[torch.Tensor],
        learns: bool,
    ) -> Sequence[torch.Tensor]:
        index, given = len(self._calls), _activation(tensors)
        site = Site(name, self._occurrences[name])
        is_chained = given.untyped_storage()._cdata in self._last_outputs
        self._calls.append(call := GraphCall(site, table, size, name, given.nbytes, is_chained))
        self._occurrences[name] += 1
        self.mark(Event.FORWARD, index)
        weights = torch.empty(0, device=META, requires_grad=learns)
        outputs = _StandIn.apply(
            functools.partial(self.mark, call=index), blanks, weights, *tensors
        )
        call.output_bytes = sum(table.device.rounded(x.nbytes) for x in outputs)
        self._last_outputs = {x.untyped_storage()._cdata for x in outputs}
        self.mark(Event.RETURNED, index)
        return outputs  # type: ignore[no-any-return]

    def _learnt(self) -> MemoryModel:
        calls, model, before = self._calls, MemoryModel(), 0
        found = split(self._readings, [x.output_bytes for x in calls], Reading(Event.END, -1, 0, 0))
        for index in reversed(range(BEFORE_THE_CALLS, len(calls))):
            call, following = (
                calls[x] if 0 <= x < len(calls) else None for x in (index, index + 1)
            )
            own, size = found.calls[index], (call or calls[0]).size.elements
            new, before = max(own.gradients - before, 0), max(own.gradients, before)
            model.learn(
                keys_of(call, following)[:1], size, own, new, False, False, handed_to(following)
            )
        model.note_a_batch(1, is_provisional=False)
        return model


def _activation(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return next((x for x in tensors if x.is_floating_point()), tensors[0])


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mark: Callable[[Event], None], blanks: Any, _: Any, *tensors: Any) -> Any:
        ctx.mark = mark
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(torch.empty(x.shape, dtype=x.dtype, device=META) for x in blanks)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.mark(Event.BACKWARD)
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        gradients = [
            torch.empty(x.shape, dtype=x.dtype, device=META) if y else None for x, y in pairs
        ]
        ctx.mark(Event.FINISHED)
        return None, None, None, *gradients
