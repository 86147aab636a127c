"""Trace and plan each kind of block as training does, but generate no code."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from compile_budget.capture.frame import capture_of
from compile_budget.compat.dynamo import BLOCK_SETTINGS, without_dynamos_advice
from compile_budget.compat.private import (
    TorchDynamoException,
    dynamo_config,
    inductor_config,
    tree_flatten,
)
from compile_budget.config.options import LARGEST_LIMIT, OWN_KNAPSACKS, PEAK, Options
from compile_budget.diagnostics import messages
from compile_budget.errors import UsageError
from compile_budget.integrations.blocks import kind_of
from compile_budget.integrations.kinds import with_dynamic_lengths
from compile_budget.ir.formulas import Size
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.planner import Planner
from compile_budget.pipeline.attempts import compile_until_it_fits
from compile_budget.pipeline.caching import without_the_cache
from compile_budget.step.dispatch import table_of
from compile_budget.step.eager_row import eager_runner
from compile_budget.step.plan_table import Conditions, PlanTable
from compile_budget.step.selecting import undominated
from compile_budget.tools.estimate.as_on_a_gpu import Allocator
from compile_budget.verify.prediction import Work, alternatives_of

# Attention's FLOPs in a step over those of its forward, which has two matmuls to the backward's 5.
_ATTENTION_STEP_OVER_FORWARD = 3.5
_function_numbers = itertools.count()


class _PlansFound(BaseException):
    """A signal that ends a compile once the plans are known.

    It is not an `Exception`, so that the planner's own fallback does not catch it.
    """


@dataclass(eq=False)
class EstimatedTable(PlanTable):
    """A table whose rows are planned at one size and never compiled.

    It has no rows at other sizes to learn from, so `note` tells it how FLOPs grow with the size.
    """

    flops_at: dict[Any, float] = field(default_factory=dict)  # by the values of its dynamic sizes
    passes: float = 0.0  # a step's FLOPs over the forward's, for the ops other than attention

    def note(self, size: Size, forward: float, of_attention: float) -> None:
        """Record the FLOPs of a forward at `size`, in all and of attention alone.

        The first call must be for the size that was traced.
        """
        others, attention = forward - of_attention, _ATTENTION_STEP_OVER_FORWARD * of_attention
        if not self.flops_at:
            self.passes = max(self.runners[0].work.flops - attention, 0) / (others or 1)
        self.flops_at[size.values] = self.passes * others + attention

    def growth(self, work: Work, size: Size) -> float:
        known = self.flops_at.get(size.values, 0) * size.scale
        return known / work.flops if known and work.flops else size.elements / work.elements

    def plan(self, size: Size) -> None:
        """Plan at `size` and add a row for each plan that no other beats. Only do so once."""

        def choose(planner: Planner, request: Request) -> Choice:
            self.alternatives = {
                x: alternatives_of(planner.candidates(x), request) for x in solvers
            }
            raise _PlansFound

        if not (self.can_compile and self.trains and self.trace):
            return
        trace, solvers = self.trace, (PEAK, *OWN_KNAPSACKS)
        request = Request(
            Options(peak_memory=LARGEST_LIMIT),
            trace.capture,
            sizes=trace.symbols_at(size),
            why_one_stage="a block hands its gradients over when it ends",
            size=size,
            is_for_a_table=True,
        )
        # Constant folding would replace whatever is on the meta device with an empty tensor.
        unfolded = inductor_config.patch(joint_graph_constant_folding=False)
        with suppress(_PlansFound), without_the_cache(), unfolded, trace.resumed(size):
            compile_until_it_fits(trace.module, trace.inputs, request, choose)
        if self.alternatives:
            offers = undominated(self, self.alternatives[PEAK], size)
            costs = {x: self.cost_of(x, size, Conditions()) for x in offers}
            min(offers, key=lambda x: costs[x].kept + max(costs[x][1:3])).is_lowest = True
            for offer in offers:
                self.add(offer)
        self.can_compile = False


class Tracer:
    """A tracer of blocks that builds one table for each graph that Dynamo captures."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self.options = model, options
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._label = ""  # of the block that is being called
        self._last_call: tuple[EstimatedTable, Size] | None = None

    def call(
        self, block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[EstimatedTable, Size, Any]:
        """Run `block` under Dynamo, and return its table, the call's size and its outputs."""
        values, structure = tree_flatten((args, kwargs))
        key = kind_of(block), structure, tuple(getattr(x, "ndim", None) for x in values)
        if key not in self._compiled:
            # Dynamo caches by code object, so each kind of block gets its own.
            code = _forward.__code__.replace(co_name=f"estimated_{next(_function_numbers)}")
            function = types.FunctionType(code, globals())
            self._compiled[key] = torch.compile(function, backend=self._backend, fullgraph=True)
        self._label = type(block).__name__
        try:
            with (
                dynamo_config.patch(BLOCK_SETTINGS),
                with_dynamic_lengths(values),
                without_dynamos_advice(),
            ):
                outputs = self._compiled[key](block, *args, **kwargs)
        except TorchDynamoException as error:
            raise UsageError(
                f"Cannot follow {self._label} without values: {messages.with_its_line(error)}\n"
                "The one line can still checkpoint it. To learn what fits, run "
                "`compile-budget tune --max-length` on a GPU."
            ) from error
        assert self._last_call is not None
        return *self._last_call, outputs

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capture = capture_of(module, inputs, "a block returns what it computes", self._model)
        plain = table_of(
            module, inputs, replace(capture, is_part=True, is_block=True), self.options
        )
        table = EstimatedTable(**vars(plain))
        table.label, table.kind, table.is_block = self._label, table, True
        if (runner := eager_runner(table, inputs, allowance=0)) is None:
            raise NotImplementedError("it has an op that runs only when it is compiled")
        table.replay = runner.replay
        table.add(runner)

        def run(*args: Any) -> Any:
            assert table.trace is not None
            self._last_call = table, (size := table.trace.size_of(args))
            with torch.no_grad(), Allocator() as counted:
                outputs = module(*args)
            table.note(size, counted.flops, counted.attention_flops)
            return outputs

        return run


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self.forward(*args, **kwargs)
