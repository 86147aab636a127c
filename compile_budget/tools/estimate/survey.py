"""Run a step on the meta device, to find its calls of blocks and the memory outside them.

Each block is replaced by a function that only saves its inputs and allocates its outputs. The
allocator is read at the same points as in training, and the same memory model learns from those
readings.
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
from compile_budget.integrations.head import MIN_HEAD_WIDTH_RATIO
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
    """The calls of one simulated step, with the cost of everything outside them."""

    calls: Sequence[GraphCall]
    model: MemoryModel  # of the memory outside the calls
    seconds: float  # of the ops outside the calls
    flops: float  # of the same ops
    input_bytes: int


class Surveyor:
    """A simulator of one model's steps, which knows its blocks and its output heads."""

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
        self.heads = [x for x in linear if x.out_features >= MIN_HEAD_WIDTH_RATIO * x.in_features]

    def survey(
        self, workload: Workload, has_tiles: bool, accumulates: bool, like: Survey | None = None
    ) -> Survey:
        """Simulate one forward and backward of `workload`, and return what it found.

        With `has_tiles`, the head and its loss are a call too. With `accumulates`, gradients exist
        before the step. `like` is a survey that differs only in batch size, whose traces are
        reused.
        """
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
    """A signal that ends the model's forward at the head, whose call includes the loss."""


class _SurveyedStep:
    """One simulated step, which collects its calls and the allocator's readings."""

    def __init__(self, surveyor: Surveyor, accumulates: bool, like: Survey | None) -> None:
        self._surveyor, self._accumulates, self._base_survey = surveyor, accumulates, like
        self._allocator, self._readings = Allocator(), list[Reading]()
        self._calls: list[GraphCall] = []
        self._occurrences: Counter[str] = Counter()
        self._traces: dict[Hashable, Any] = {}
        self._last_outputs: set[int] = set()
        self._block_gradient_bytes = 0  # grows as each block's backward ends
        self._loss: torch.Tensor | None = None

    def run(self, workload: Workload, has_tiles: bool) -> Survey:
        surveyor = self._surveyor
        with ExitStack() as stack:
            for name, (block, kind) in surveyor.blocks.items():
                hook = functools.partial(self._run_block, name, block, kind)
                stack.callback(vars(block).pop, "_call_impl")
                vars(block)["_call_impl"] = hook
            for head in surveyor.heads if has_tiles else ():
                stack.enter_context(head.register_forward_pre_hook(self._run_head))
            stack.enter_context(fused_attention())
            stack.enter_context(self._allocator)
            with suppress(_AtTheHead):
                self._loss = workload.loss_fn(workload.model(*workload.args, **workload.kwargs))
            if not self._calls:
                raise UsageError(f"{workload.name} calls none of its blocks.")
            assert self._loss is not None
            self._loss.backward()
            self.mark(Event.END, BEFORE_THE_CALLS)
        input_bytes = sum(x.nbytes for x in workload.tensors)
        allocator = self._allocator
        return Survey(
            self._calls, self._memory_model(), allocator.seconds, allocator.flops, input_bytes
        )

    def mark(self, event: Event, call: int) -> None:
        """Read the allocator at `event` of the call with this index, and start a new peak."""
        allocator, gradients = self._allocator, self._block_gradient_bytes
        if not self._accumulates:
            gradients += sum(x.grad.nbytes for x in self._surveyor.trained if x.grad is not None)
        if event is Event.FINISHED and not self._accumulates:
            own = self._calls[call]
            size = self._surveyor.gradient_bytes.get(own.module, 0) * (own.site.occurrence == 0)
            self._block_gradient_bytes, allocator.level = (
                self._block_gradient_bytes + size,
                allocator.level + size,
            )
        peak = max(allocator.peak, allocator.level)
        self._readings.append(Reading(event, call, peak, allocator.level, gradients))
        allocator.peak = allocator.level

    def _run_block(
        self, name: str, block: nn.Module, kind: Hashable, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for a block's forward: record the call, and return empty outputs."""
        for cache in transformers.caches_among(args, kwargs):
            args, kwargs = transformers.without(cache, args, kwargs)
        values = tree_leaves((args, kwargs))
        tensors = [x for x in values if torch.is_tensor(x)]
        needs_grad = torch.is_grad_enabled() and bool(
            self._surveyor.gradient_bytes[name] or any(x.requires_grad for x in tensors)
        )
        key = kind, len(values), needs_grad, *(x.shape for x in tensors)
        if key not in self._traces:
            with disable_current_modes():
                self._traces[key] = self._traced(block, args, kwargs, needs_grad)
        table, size, outputs = self._traces[key]
        leaves, structure = tree_flatten(outputs)
        templates = [x for x in leaves if torch.is_tensor(x)]
        results = iter(self._record_call(name, table, size, tensors, templates, needs_grad))
        return tree_unflatten(
            [next(results) if torch.is_tensor(x) else x for x in leaves], structure
        )

    def _traced(self, block: nn.Module, args: Any, kwargs: Any, needs_grad: bool) -> Any:
        """Return the block's table, the call's size and its outputs, as `Tracer.call` does."""
        if self._base_survey is None:
            # The first block's input may need no gradient. Giving it one lets all share a trace.
            if needs_grad and args and torch.is_tensor(args[0]) and args[0].is_floating_point():
                args = args[0].detach().requires_grad_(), *args[1:]
            return self._surveyor.tracer.call(block, args, kwargs)
        base = self._base_survey.calls[len(self._calls)]
        given = _activation([x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)])
        factor = given.nbytes / max(base.input_bytes, 1)
        size = Size(base.size.values, round(base.size.elements * factor), factor)
        with torch.no_grad():
            return base.table, size, block.forward(*args, **kwargs)

    def _run_head(self, head: Any, args: Sequence[torch.Tensor]) -> None:
        """Record the head and a tiled cross-entropy as one call, and end the forward."""
        if not self._calls:
            return
        (x,), weight = args, head.weight
        needs_grad = x.requires_grad, weight.requires_grad, False
        operands = Operands(head.in_features, head.out_features, x.dtype, weight.dtype, *needs_grad)
        tiled = TiledLoss(loss := Loss(x.dtype, (), 0.0, "mean", torch.float32), loss.of_a_tile)
        size, options = Size((), x.numel()), self._surveyor.tracer.options
        row_bytes = operands.classes * x.dtype.itemsize
        table = table_of_tiles("", tiled, operands, row_bytes, size, options, device_at(META))
        template = torch.empty((), device=META)
        (self._loss,) = self._record_call(
            "the head", table, size, [x, weight], [template], needs_grad=True
        )
        raise _AtTheHead

    def _record_call(
        self,
        name: str,
        table: PlanTable,
        size: Size,
        tensors: Sequence[torch.Tensor],
        templates: Sequence[torch.Tensor],
        needs_grad: bool,
    ) -> Sequence[torch.Tensor]:
        """Record a call on `tensors`, and return new tensors with the shapes of `templates`."""
        index, given = len(self._calls), _activation(tensors)
        site = Site(name, self._occurrences[name])
        is_chained = given.untyped_storage()._cdata in self._last_outputs
        self._calls.append(call := GraphCall(site, table, size, name, given.nbytes, is_chained))
        self._occurrences[name] += 1
        self.mark(Event.FORWARD, index)
        weights = torch.empty(0, device=META, requires_grad=needs_grad)
        outputs = _StandIn.apply(
            functools.partial(self.mark, call=index), templates, weights, *tensors
        )
        call.output_bytes = sum(table.device.rounded(x.nbytes) for x in outputs)
        self._last_outputs = {x.untyped_storage()._cdata for x in outputs}
        self.mark(Event.RETURNED, index)
        return outputs  # type: ignore[no-any-return]

    def _memory_model(self) -> MemoryModel:
        """Return a memory model that has learnt this step's readings."""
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
    """An autograd node that allocates a call's outputs and input gradients, and nothing else."""

    @staticmethod
    def forward(
        ctx: Any, mark: Callable[[Event], None], templates: Any, _: Any, *tensors: Any
    ) -> Any:
        ctx.mark = mark
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(torch.empty(x.shape, dtype=x.dtype, device=META) for x in templates)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.mark(Event.BACKWARD)
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        gradients = [
            torch.empty(x.shape, dtype=x.dtype, device=META) if y else None for x, y in pairs
        ]
        ctx.mark(Event.FINISHED)
        return None, None, None, *gradients
