"""Hold the ways to run one kind of block or one graph, and price each for a call of any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from compile_budget.capture.outputs import Outputs
from compile_budget.capture.trace import Trace
from compile_budget.config.options import Options
from compile_budget.device.protocol import Device
from compile_budget.ir.formulas import Size
from compile_budget.planning.footprint import Footprint
from compile_budget.planning.quotas import StepLimit
from compile_budget.step.choose import RowCost
from compile_budget.step.memory_model import Curve
from compile_budget.step.recompute import Replay
from compile_budget.verify.prediction import Alternatives, Caller, CompileSummary, Work

EAGER, CHECKPOINT, PLAN, TILES = "eager", "checkpoint", "plan", "tiles"
HEAD = "the head"
# The cache of priced rows is cleared above this many entries. It must hold the sizes that recur in
# a job, yet not grow for ever when every batch has a new one.
_MOST_CACHED_ROW_SETS = 1 << 12
# A plan's tiles and its balance of attention against matmuls suit sizes within this factor.
PLAN_SIZE_RATIO = 4
# Outside these multiples of the size that it was planned for, a lowest-memory plan may have the
# wrong tiles, or too few. A narrower range costs more compiles.
_LEAST_SIZE_RATIO, _MOST_SIZE_RATIO = 0.8, 1.5


class Estimate(Protocol):
    """A prediction of a runner's time, FLOPs and memory."""

    @property
    def work(self) -> Work: ...

    def footprint(self, size: Size, caller: Caller, is_replanned: bool = False) -> Footprint: ...


@dataclass(eq=False)
class Runner:
    """A function that runs a call, with its estimate: the script's own code, or a compiled plan."""

    estimate: Estimate | None  # None if only measurements tell
    function: Callable[..., Any] | None = None  # None for a plan that has not been compiled
    replay: Replay | None = None  # None if it must not run twice
    is_eager: bool = False
    name: str | None = None  # of its row, if that is neither `EAGER` nor `PLAN`
    graph_id: str | None = None
    outcome: CompileSummary | None = None
    is_lowest: bool = False  # No plan was found that needs less.
    has_run: bool = False
    # The bytes measured above the estimate: kept, and at the peaks of forward and backward.
    excess: Curve = field(default_factory=Curve)

    def __post_init__(self) -> None:
        self.work = self.estimate.work if self.estimate else Work(1, 0, 0, 0, 0, 0)


class TableRow(NamedTuple):
    """One way to run a call: a runner, and what is done with the tensors that it saves."""

    runner: Runner
    is_checkpointed: bool = False  # They are dropped, and recomputed in the backward.
    is_offloaded: bool = False  # Those that are left, and the input, wait on the host.

    @property
    def name(self) -> str:
        name = self.runner.name or (EAGER if self.runner.is_eager else PLAN)
        if not self.is_checkpointed:
            return name
        return CHECKPOINT if name == EAGER else f"{name}, checkpointed"

    @property
    def repeated_flops(self) -> float:
        work = self.runner.work
        return work.repeated_flops + work.replay_flops * self.is_checkpointed


class RowSet(NamedTuple):
    """The rows that a call can take, and the cost of each."""

    rows: Sequence[TableRow]
    costs: Sequence[RowCost]

    def where(self, holds: Callable[[TableRow, RowCost], bool]) -> RowSet:
        pairs = [pair for pair in zip(*self, strict=True) if holds(*pair)]
        return RowSet([row for row, _ in pairs], [cost for _, cost in pairs])


class FixedPlan(NamedTuple):
    """A plan that was compiled to fit a known step, and that runs in that step without a search."""

    runner: Runner
    size: Size  # the largest that it was planned for
    step: Hashable  # equal for the graphs of one step
    most_calls: int
    reported_peak: float  # If the plan does not fit, the user knows of any peak up to this.

    def covers(self, size: Size) -> bool:
        pairs = zip(size.values, self.size.values, strict=True)
        return all(now <= most for (_, now), (_, most) in pairs)


class Conditions(NamedTuple):
    """Everything but its size that a call's costs depend on."""

    frees_gradients: bool = False  # The caller frees gradients as the backward hands them over.
    input_bytes: int = 0  # nonzero if its input and saved tensors may be offloaded
    is_hypothetical: bool = False  # The batch is hypothetical, and would get plans of its own.
    is_lower_bound: bool = False  # Only what is certain to be needed counts.
    shares_its_input: bool = False  # Other code holds the input, so it cannot be offloaded.


@dataclass(eq=False)
class PlanTable:
    """The runners of one kind of block or one graph, from which its rows and costs follow.

    Compiled code keeps the table alive, so the table must not refer to a model.
    """

    name: str  # of the model
    label: str  # of the block or graph
    kind: Hashable  # shared by the tables of one graph at static and dynamic sizes
    options: Options
    device: Device
    trace: Trace | None = None  # None for a block that runs as it was written
    is_block: bool = False  # We chose it as the unit, and not the user.
    outputs: Outputs | None = None  # set if the script did not ask for a compile
    step: StepLimit | None = None  # from `plan_step` or `tune`
    runners: list[Runner] = field(default_factory=list)
    fixed_plan: FixedPlan | None = None
    alternatives: dict[str, Alternatives] = field(default_factory=dict)  # by solver
    trains: bool = True
    is_pure: bool = False  # A call that has failed has changed nothing.
    can_compile: bool = True
    retraces: int = 0  # how many tables its graph had before this one
    prefers_eager: bool = False  # The script does what a plan can serve only by running twice.
    measured_sizes: set[Size] = field(default_factory=set)
    replay: Replay | None = None  # of a block, as its eager code was found to allow
    gradient_bytes: int = 0  # of its parameters
    tried: list[int] = field(default_factory=list)  # the sizes for which a plan was compiled to fit
    must_checkpoint: bool = False  # It communicates, and other ranks recompute it.
    # For a block without a trace: raises to request one, and returns only if there can be none.
    ask_for_a_trace: Callable[[], None] | None = None
    caller: Caller = Caller()  # noqa: RUF009
    has_seen_its_caller: bool = False
    lost_seconds: float = 0.0  # time that a better row might have saved since the last such compile
    patience: float = 1.0  # how many compile times must be lost before a new plan is considered
    records: list[Any] = field(default_factory=list)  # the log's rows of its last compile
    _rows: dict[Hashable, RowSet] = field(default_factory=dict)

    @property
    def plans(self) -> list[Runner]:
        return [runner for runner in self.runners if not runner.is_eager]

    @property
    def dtype(self) -> Any:
        """Return the dtype in which it does the most FLOPs, if that is known."""
        return next((x.work.dtype for x in self.runners if x.work.dtype), None)

    @property
    def is_head(self) -> bool:
        return self.label == HEAD

    @property
    def is_dynamic(self) -> bool:
        return self.trace is None or self.trace.is_dynamic

    @property
    def predicted(self) -> int:
        """Return the predicted peak of its last plan, at the size that it was planned for."""
        return sum(record["graphs"][0].get("predicted_peak_bytes", 0) for record in self.records)

    def for_another_trace(self, trace: Trace) -> PlanTable:
        """Return a copy for a new trace of the same graph, with only the eager runners."""
        eager = [runner for runner in self.runners if runner.is_eager]
        fresh: dict[str, Any] = {"alternatives": {}, "tried": [], "_rows": {}, "fixed_plan": None}
        return replace(self, trace=trace, runners=eager, **fresh)

    def kept_by(self, runner: Runner, size: Size) -> int:
        """Return the bytes that a call keeps if it is neither checkpointed nor offloaded."""
        rows, costs = self.rows_at(size, Conditions())
        return next(
            (x.kept for row, x in zip(rows, costs, strict=True) if row == TableRow(runner)), 0
        )

    def add(self, runner: Runner) -> None:
        self.runners.append(runner)
        self.forget()

    def prefer_eager(self) -> None:
        """Drop the plans if there is an eager row. Compile new ones only if nothing else fits."""
        eager = [runner for runner in self.runners if runner.is_eager]
        if eager and not self.prefers_eager:
            self.runners, self.tried, self.prefers_eager = eager, [], True
            self.forget()

    def replay_as(self, replay: Replay | None) -> None:
        """Set how all runners are run a second time. None forbids that."""
        self.replay = replay
        for runner in self.runners:
            runner.replay = replay
        self.forget()

    def forget(self) -> None:
        """Clear the cached costs. Call it when something that they depend on has changed."""
        self._rows.clear()

    def scaled(self, size: Size, factor: float) -> Size:
        """Return the size of a call with `factor` times as many elements."""
        if factor == 1:
            return size
        if self.trace is None:
            return Size((), max(round(size.elements * factor), 1))
        return self.trace.scaled(size, factor)

    def rows_at(self, size: Size, conditions: Conditions, more: Runner | None = None) -> RowSet:
        """Return the rows that a call can take, or could if `more` were compiled too."""
        key = size, conditions
        if key not in self._rows:
            if len(self._rows) > _MOST_CACHED_ROW_SETS:
                self.forget()
            pairs = [x for each in self.runners for x in self._rows_of(each, size, conditions)]
            self._rows[key] = RowSet([row for row, _ in pairs], [cost for _, cost in pairs])
        rows, costs = self._rows[key]
        if more is None:
            return self._rows[key]
        pairs = self._rows_of(more, size, conditions)
        return RowSet([*rows, *(row for row, _ in pairs)], [*costs, *(cost for _, cost in pairs)])

    def _rows_of(
        self, runner: Runner, size: Size, conditions: Conditions
    ) -> list[tuple[TableRow, RowCost]]:
        """Return a runner's rows with their costs: as it is, checkpointed, and each offloaded."""
        cost, growth = self.cost_of(runner, size, conditions), self.growth(runner.work, size)
        rows = [(TableRow(runner), cost)]
        if runner.replay is None or not cost.backward:
            return rows
        replay_seconds = runner.work.replay_seconds * growth
        again = cost.checkpointed(replay_seconds)
        rows = [*rows[self.must_checkpoint :], (TableRow(runner, is_checkpointed=True), again)]
        for row, own in rows[:] if conditions.input_bytes else ():
            given = conditions.input_bytes * (not conditions.shares_its_input)
            if (offloaded := own.offloaded(given, self.device.rates, replay_seconds)).host > 0:
                rows.append((row._replace(is_offloaded=True), offloaded))
        return rows

    def growth(self, work: Work, size: Size) -> float:
        """Return the factor by which `work` grows for a call of this size.

        Attention grows faster than the batch, so a plan for a short sequence would look cheap. All
        rows are therefore scaled to the same FLOPs, which are known at their sizes.
        """
        known = sorted((x.work.elements, x.work.flops / x.work.elements) for x in self.runners)
        if not (work.flops and known and all(flops for _, flops in known)):
            return size.elements / work.elements
        return size.elements * float(np.interp(size.elements, *np.transpose(known))) / work.flops

    def cost_of(self, runner: Runner, size: Size, conditions: Conditions) -> RowCost:
        kept, forward, backward = self.bytes_of(runner, size, conditions)
        return RowCost(
            kept, forward, backward, runner.work.seconds * self.growth(runner.work, size)
        )

    def bytes_of(self, runner: Runner, size: Size, conditions: Conditions) -> tuple[int, ...]:
        """Return the kept bytes and the two peaks: the estimate plus any measured excess."""
        found = self.estimated(runner, size, conditions)
        if not runner.excess:
            return found
        excess = (runner.excess.least if conditions.is_lower_bound else runner.excess.most)(
            size.elements
        )
        return tuple(map(sum, zip(found, excess, strict=True)))

    def estimated(self, runner: Runner, size: Size, conditions: Conditions) -> tuple[int, ...]:
        """Return what is kept, and the peaks of forward and backward, without measurements."""
        if runner.estimate is None:
            return 0, 0, 0
        found = runner.estimate.footprint(size, self.caller_now(), conditions.is_hypothetical)
        return *found[:2], found.backward_freeing if conditions.frees_gradients else found.backward

    def excess_at(self, size: Size) -> Sequence[int]:
        """Return the highest measured excess of its plans, which a new plan may have too."""
        found = [x.excess.most(size.elements) for x in self.plans if x.excess]
        return [*map(max, zip(*found, (0, 0, 0), strict=True))]

    def has_tried_to_fit(self, size: Size) -> bool:
        """Return whether a plan has been compiled to fit at half this size or more."""
        return any(size.elements <= 2 * elements for elements in self.tried)

    def caller_now(self) -> Caller:
        """Return the caller's usage, or until that is measured the one with the lowest memory."""
        if self.has_seen_its_caller or self.is_block or self.trace is None:
            return self.caller
        return Caller(freed=tuple((position, 0) for position in self.trace.capture.parameters))

    def may_go_lower(self, size: Size) -> bool:
        """Return whether a new plan might need less at this size than every row does."""
        if self.trace is None:
            return self.ask_for_a_trace is not None
        ratios = (size.elements / x.work.elements for x in self.plans if x.is_lowest)
        return self.can_compile and not any(
            _LEAST_SIZE_RATIO <= ratio <= _MOST_SIZE_RATIO for ratio in ratios
        )

    def is_planned_near(self, size: Size) -> bool:
        """Return whether the solver's alternatives were found for a size near this one."""
        known = self.alternatives.get(self.options.solver)
        return (
            known is not None
            and abs(math.log(size.elements / known.planned.elements, PLAN_SIZE_RATIO)) <= 1
        )
