"""Decide which plan to compile and when: once it is needed to fit, or would pay for itself."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compile_budget.ir.formulas import Size
from compile_budget.planning.footprint import Footprint
from compile_budget.step.compiling import EXACT, Pick, compile_seconds
from compile_budget.step.micro_batch import GraphCall, MicroBatch
from compile_budget.step.offers import bounds_in
from compile_budget.step.plan_table import Conditions, PlanTable, Runner
from compile_budget.step.problem import Problem, Solution
from compile_budget.verify.prediction import Alternatives, Prediction

# A kind of block with this share of the step's time gets its first plan without waiting. Few
# kinds can have it, so the wait does not grow with their number.
_MAIN_KIND_TIME_SHARE = 1 / 8
# A smaller share of the step's time is within the cost model's error.
_LEAST_TIME_GAIN_SHARE = 0.02
# A plan that neither fits nor lowers the peak by this share is not worth its compile.
_LEAST_PEAK_FALL_SHARE = 0.02
# A guess at eager's time over compiled code's, for a block that has no plan yet. A higher one makes
# its first plan come sooner.
_EAGER_TIME_RATIO = 1.15
# A graph that the user compiled has no eager row, so it gets this many plans without waiting. So
# does a block that recomputes more than checkpointing. Each one delays the start of training.
_MOST_PLANS_WITHOUT_WAITING = 3
# Any later plan waits until this many micro-batches have shown which sizes are usual, and until it
# would pay for its compile in a job this many times as long as the run so far. Compiling sooner
# wastes time in short jobs, and compiling later leaves long jobs slow for longer.
_LEAST_BATCHES_SEEN, _JOB_LENGTH_RATIO = 32, 10
# Estimated times within this ratio cannot be told apart, so the plan with fewer FLOPs wins.
_SAME_TIME_RATIO = 1.01
# A plan for changing lengths is planned for a batch this many times as large, so that the next
# longer one needs no compile. A higher ratio recomputes more than usual batches need.
_SIZE_HEADROOM_RATIO = 1.25
# With this many calls of a table, a mixture of two rows fills any room.
_LEAST_CALLS_TO_MIX_ROWS = 3
# Rooms that agree in this many leading bits share a cached plan. They differ by at most 1/64, which
# is about the headroom that a plan leaves.
_ROOM_KEY_BITS = 7
# Each candidate plan costs a solve, and more than this many differ too little to be worth it.
_MOST_CANDIDATES = 24
# Compiles a plan. It takes a call with the table and size to plan for, what to pick, and the plan's
# cache key.
Compile = Callable[[GraphCall, Pick | None, str], None]


@dataclass(frozen=True)
class Selector:
    """Solves a problem, first compiling any plan that the next call needs or that is due."""

    problem: Problem
    call: GraphCall
    compile: Compile

    def solution(self) -> Solution:
        """Return rows for all calls. Inputs are dropped only if no lower plan would help."""
        table, problem = self.call.table, self.problem
        if not table.runners:
            self.compile_the_first()
        found = problem.solve(may_drop_inputs=False)
        if found.peak <= problem.safe_room:
            return problem.solve() if self._compiled_for_speed(found) else found
        later = problem.tables_that_may_go_lower() - {table}
        while (found := problem.solve(hoped=later, may_drop_inputs=False)).peak > problem.safe_room:
            if not table.may_go_lower(self.call.size) or not self._gains_from_a_lower_plan(
                found, later
            ):
                found = problem.solve(hoped=later)
                break
            self._compile_to_fit(later)
        return problem.solve(hoped=later) if self._compiled_for_speed(found) else found

    def _gains_from_a_lower_plan(self, found: Solution, later: set[PlanTable]) -> bool:
        hoped = self.problem.solve(hoped=later | {self.call.table}, may_drop_inputs=False)
        is_lower = hoped.peak < (1 - _LEAST_PEAK_FALL_SHARE) * found.peak
        return is_lower or hoped.peak <= self.problem.safe_room

    def compile_the_first(self) -> None:
        """Compile a table's first plan.

        In a measured step it is one that fits. Otherwise it is plain compile's if that needs at
        most half of the aim, and else the lowest-memory plan.
        """
        table, problem = self.call.table, self.problem
        if problem.batch.model and table.trains:
            return self._compile_to_fit(problem.tables_that_may_go_lower() - {table})
        assert table.trace is not None
        calls = table.trace.capture.likely_calls

        def pick(alternatives: Alternatives) -> Footprint | None:
            plan = alternatives.variants[0][0].plain
            given = alternatives.given_bytes(table.caller)
            need = (calls - 1) * plan.saved_bytes + plan.peak + given
            return Footprint(*[problem.batch.room.usable] * 4) if 2 * need <= problem.aim else None

        self.compile(self.call, pick if table.trains else None, "first")

    def _compile_to_fit(self, later: set[PlanTable]) -> None:
        """Compile the fastest plan that fits, or the lowest-memory one if that has been tried.

        `later` are the other tables that may still get a lower plan.
        """
        table, problem = self.call.table, self.problem
        if table.ask_for_a_trace:
            table.ask_for_a_trace()
            table.ask_for_a_trace = None
        elif not (problem.batch.model and table.trains) or table.has_tried_to_fit(self.call.size):
            self.compile(self.call, None, "lowest")
        else:
            table.tried.append(self.call.size.elements)
            self._compile_the_best([self._with_size_headroom()], later, must_fit=True)

    def _with_size_headroom(self) -> Problem:
        return self.problem.scaled(_SIZE_HEADROOM_RATIO if self.call.table.is_dynamic else 1)

    def _compiled_for_speed(self, found: Solution) -> bool:
        """Compile a faster plan if one is worth it now, and return whether one was compiled."""
        table, batch = self.call.table, self.problem.batch
        if not may_compile_for_speed(batch, table):
            return False
        is_immediate = batch.history.was_just_measured and self._need_not_wait(found)
        # The plan is for this batch's size, so this batch must be one of those that lose time.
        is_paid = _has_paid_for_a_compile(batch, table) and _loses_time(table, found)
        if not (is_immediate or is_paid):
            return False
        recent = [self.problem.scaled(calls=calls) for calls in batch.history.recent]
        problems = [self.problem.scaled(), *(recent if table.is_dynamic else ())]
        others = {call.table for call in self.problem.calls} - {table}
        hoped = {each for each in others if each.trace and not each.plans}
        if table.is_planned_near(self.call.size):
            gain, loss, ends_the_excess = self._gain_and_loss(problems, hoped)
            spared = gain * table.lost_seconds * _JOB_LENGTH_RATIO
            worth = is_paid and spared > loss * compile_seconds(table)
            is_notable = gain > _LEAST_TIME_GAIN_SHARE * found.seconds * len(problems)
            if not (worth or (is_immediate and (is_notable or ends_the_excess))):
                table.patience *= 2 if is_paid else 1
                return False
        table.lost_seconds, table.patience = 0.0, 1.0
        self._compile_the_best(problems, hoped, must_fit=False)
        return True

    def _need_not_wait(self, found: Solution) -> bool:
        """Return whether the table may get a plan before that has paid for its compile."""
        table, is_losing = self.call.table, _loses_time(self.call.table, found)
        if not table.is_block:
            return is_losing and len(table.plans) < _MOST_PLANS_WITHOUT_WAITING
        # Each such plan is measured, which may call for another, so their number is bounded.
        if _repeats_too_much(table, found) and len(table.plans) < _MOST_PLANS_WITHOUT_WAITING:
            return True
        own = (place for place, call in enumerate(found.calls) if call.table is table)
        is_main = (
            sum(found.cost_at(place).seconds for place in own)
            >= _MAIN_KIND_TIME_SHARE * found.seconds
        )
        if all(plan.is_lowest for plan in table.plans) and is_main:
            return is_losing or not table.plans
        return not table.plans and found.binding is table and is_losing

    def _gain_and_loss(
        self, problems: Sequence[Problem], hoped: set[PlanTable]
    ) -> tuple[float, float, bool]:
        """Return the seconds that the best new plan would save, and those that are lost now.

        The third result says whether it would bring the repeated FLOPs down to checkpointing's.
        """
        table = self.call.table
        alternatives = table.alternatives[table.options.solver]
        picked = self._best(alternatives, problems, hoped, must_fit=False)
        if isinstance(picked, Footprint):
            picked = alternatives.within(picked, table.caller)
        now = [each.solve(hoped=hoped) for each in problems]
        loss = sum(lost_seconds(each).get(table, 0) for each in now)
        if picked is None:
            return 0.0, loss, False
        then = [each.solve({table: _offer(table, picked)}, hoped) for each in problems]
        gain = sum(x.seconds - y.seconds for x, y in zip(now, then, strict=True))
        return gain, loss, now[0].excess_flops > 0 == then[0].excess_flops

    def _compile_the_best(
        self, problems: Sequence[Problem], hoped: set[PlanTable], must_fit: bool
    ) -> None:
        pick = functools.partial(self._best, problems=problems, hoped=hoped, must_fit=must_fit)
        calls = sum(call.table is self.call.table for call in self.problem.calls)
        if self._takes_one_plan:
            longer = self._with_size_headroom()
            fits = longer.solve(hoped=hoped | {self.call.table}).peak <= longer.room
            same = (x for x in longer.calls if x.site == self.call.site)
            kinds = dict.fromkeys(call.table.kind for call in longer.calls)
            bases = longer.intervals({kind: place for place, kind in enumerate(kinds)}).base
            step = 1 << max(longer.aim.bit_length() - _ROOM_KEY_BITS, 0)
            key = (
                f"{EXACT} {longer.aim // step} {(bases // step).tolist()} {self.call.table.caller}"
            )
            self.compile(next(same) if fits else self.call, pick, key)
        else:
            self.compile(self.call, pick, f"best of {calls} calls")

    @property
    def _takes_one_plan(self) -> bool:
        """Return whether the graph has too few calls to mix rows, and so needs an exact plan."""
        table = self.call.table
        calls = sum(call.table is table for call in self.problem.calls)
        return not table.is_block and calls < _LEAST_CALLS_TO_MIX_ROWS

    def _best(
        self,
        alternatives: Alternatives,
        problems: Sequence[Problem],
        hoped: set[PlanTable],
        must_fit: bool,
    ) -> Prediction | Footprint | None:
        """Return what to compile for these problems, as a `Pick` does."""
        table = self.call.table
        if self._takes_one_plan:
            problem = self.problem.scaled(alternatives.planned.elements / self.call.size.elements)
            bounds, peak = bounds_in(problem, table, alternatives)
            return bounds if peak <= problem.room or not must_fit else None
        offers = undominated(table, alternatives, self.call.size)

        def rank(offer: Runner) -> tuple[tuple[int, bool], float, float]:
            found = [each.solve({table: offer}, hoped) for each in problems]
            seconds, flops = (sum(x.seconds for x in found), sum(x.repeated_flops for x in found))
            over = max(found[0].peak - problems[0].room, 0), bool(found[0].excess_flops)
            return over, seconds, flops

        ranks = [*map(rank, offers)]
        over, seconds, _ = min(ranks)
        # Times are estimates and FLOPs are counts, so those decide between near equals.
        near = (
            i for i, x in enumerate(ranks) if x[0] == over and x[1] <= _SAME_TIME_RATIO * seconds
        )
        best: Any = offers[min(near, key=lambda place: (ranks[place][2], ranks[place][1]))]
        return None if must_fit and over[0] else best.estimate


def fixed_runner(batch: MicroBatch, call: GraphCall) -> Runner | None:
    """Return the plan that was compiled for this very step, or None if the step has changed."""
    table, history = call.table, batch.history
    if (fixed_plan := table.fixed_plan) is None or not fixed_plan.covers(call.size):
        return None
    others = (x.table.fixed_plan for x in batch.calls if x.table.trains)
    is_one_step = all(x and x.step == fixed_plan.step for x in others)
    calls = sum(x.table.kind == table.kind and x.is_waiting for x in batch.calls)
    batch.follows_its_fixed_plans &= is_one_step and calls < fixed_plan.most_calls
    if fixed_plan.runner.is_lowest:  # The user has been told what it takes.
        history.reported_peak = max(history.reported_peak, fixed_plan.reported_peak)
    has_missed = history.has_missed and not (table.step and table.step.is_on_trial)
    is_kept = batch.follows_its_fixed_plans and history.follows_fixed_plans and not has_missed
    return fixed_plan.runner if is_kept else None


def may_compile_for_speed(batch: MicroBatch, table: PlanTable) -> bool:
    """Return whether the table's next call is one at which a faster plan is considered."""
    history = batch.history
    is_possible = table.trace and table.trains and table.can_compile and not table.prefers_eager
    if not (is_possible and (batch.model or history.measuring_failed)):
        return False
    if any(call.table is table for call in batch.calls):
        return False
    recurs = any(call.table is table for calls in [*history.recent][-1:] for call in calls)
    return recurs and (history.was_just_measured or _has_paid_for_a_compile(batch, table))


def _has_paid_for_a_compile(batch: MicroBatch, table: PlanTable) -> bool:
    """Return whether the table has lost enough time, in enough batches, to justify a compile."""
    is_enough = table.lost_seconds * _JOB_LENGTH_RATIO >= table.patience * compile_seconds(table)
    return is_enough and batch.history.count >= _LEAST_BATCHES_SEEN


def _loses_time(table: PlanTable, found: Solution) -> bool:
    """Return whether better rows of this table could save a notable share of the step's time."""
    return lost_seconds(found).get(table, 0) > _LEAST_TIME_GAIN_SHARE * found.seconds


def _repeats_too_much(table: PlanTable, found: Solution) -> bool:
    """Return whether the step repeats more than under checkpointing, and this table most of all."""
    if not found.excess_flops:
        return False
    excess: Counter[PlanTable] = Counter()
    for place, call in enumerate(found.calls):
        excess[call.table] += int(found.repeated_by(place) - call.checkpoint_flops)
    return table in (found.binding, excess.most_common(1)[0][0])


def _offer(table: PlanTable, prediction: Prediction) -> Runner:
    """Return a runner for a plan that has not been compiled, so that it can be priced."""
    return Runner(prediction, replay=next((x.replay for x in table.runners), None))


def undominated(table: PlanTable, alternatives: Alternatives, size: Size) -> list[Runner]:
    """Return the plans that no other beats in time and in every part of its memory."""
    offers = [_offer(table, each) for each in alternatives.predictions(table.caller)]
    best: list[tuple[Runner, Sequence[int]]] = []
    for offer in sorted(offers, key=lambda offer: offer.work.seconds):
        memory = table.cost_of(offer, size, Conditions())[:3]
        if not any(all(np.less_equal(faster, memory)) for _, faster in best):
            best.append((offer, memory))
    places = np.linspace(0, len(best) - 1, min(len(best), _MOST_CANDIDATES)).round().astype(int)
    return [best[place][0] for place in places]


def lost_seconds(found: Solution) -> dict[PlanTable, float]:
    """Return, for each table, the most time that better rows of it could save this micro-batch."""
    lost: dict[PlanTable, float] = {}
    recomputing = 0.0
    bests: dict[Hashable, tuple[float, float]] = {}
    for place, call in enumerate(found.calls):
        table, taken = call.table, found.cost_at(place).seconds
        if (key := (table, call.size)) not in bests:
            bests[key] = _fastest_seconds(table, call.size)
        now, possible = bests[key]
        lost[table] = lost.get(table, 0) + max(taken - possible, 0)
        recomputing += max(taken - now, 0)
    if binding := found.binding:  # A lower peak there would leave the others more room.
        lost[binding] = max(lost[binding], recomputing)
    return lost


def _fastest_seconds(table: PlanTable, size: Size) -> tuple[float, float]:
    """Return the time of a call in the table's fastest row, and under plain compile."""
    plain = [x.outcome.plain.work for x in table.plans if x.outcome and x.outcome.plain]
    now = min(x.work.seconds * table.growth(x.work, size) for x in table.runners)
    possible = (work.seconds * table.growth(work, size) for work in plain)
    return now, min(possible, default=now / _EAGER_TIME_RATIO)
