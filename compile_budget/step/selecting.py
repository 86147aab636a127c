"""Which plan is compiled, and when: once it is needed to fit, or once it has paid for itself."""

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
_MAIN_KIND = 1 / 8
_NOTABLE_GAIN = 0.02  # of the step's time. Less is within the cost model's error.
_NOTABLE_FALL = 0.02  # of the peak
_EAGER_OVER_COMPILED = 1.15  # a guess, for a block that has no plan yet
# A graph that the user compiled has no eager row, so it gets this many plans without waiting.
_PLANS_AT_ONCE = 3
# Any later plan waits until so many micro-batches have shown which sizes are usual, and until it
# would pay for its compile in a job that goes on for so many times as long as it has run.
_SAMPLE, _LONGER_JOB = 32, 10
_NEAR_EQUAL = 1.01
_LONGER = 1.25  # A plan for changing lengths is to serve batches this much larger too.
_MANY_CALLS = 3  # With so many, a mixture of two rows fills any room.
_KEY_BITS = 7  # Rooms that agree in so many bits share a cached plan, within its headroom.
_MOST_WEIGHED = 24  # plans. More of them differ too little to be worth the time.
# It gets the table, the size to plan for, what to pick, and what finds it in the cache.
Compile = Callable[[GraphCall, Pick | None, str], None]


@dataclass(frozen=True)
class Selector:
    """Solves a problem, and first compiles what its next call needs or what has become due."""

    problem: Problem
    call: GraphCall
    compile: Compile

    def solution(self) -> Solution:
        table, problem = self.call.table, self.problem
        if not table.runners:
            self.compile_the_first()
        found = problem.solve(may_drop_inputs=False)
        if found.peak <= problem.safe_room:
            return problem.solve() if self._compiled_for_speed(found) else found
        later = problem.that_may_go_lower() - {table}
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
        is_lower = hoped.peak < (1 - _NOTABLE_FALL) * found.peak
        return is_lower or hoped.peak <= self.problem.safe_room

    def compile_the_first(self) -> None:
        """It is plain compile's if that plainly fits, and otherwise the lowest."""
        table, problem = self.call.table, self.problem
        if problem.batch.model and table.trains:
            return self._compile_to_fit(problem.that_may_go_lower() - {table})
        assert table.trace is not None
        calls = table.trace.capture.likely_calls

        def pick(alternatives: Alternatives) -> Footprint | None:
            plan = alternatives.variants[0][0].plain
            given = alternatives.given_bytes(table.caller)
            need = (calls - 1) * plan.saved_bytes + plan.peak + given
            return Footprint(*[problem.batch.room.usable] * 4) if 2 * need <= problem.aim else None

        self.compile(self.call, pick if table.trains else None, "first")

    def _compile_to_fit(self, later: set[PlanTable]) -> None:
        table, problem = self.call.table, self.problem
        if table.ask_for_a_trace:
            table.ask_for_a_trace()
            table.ask_for_a_trace = None
        elif not (problem.batch.model and table.trains) or table.has_tried_to_fit(self.call.size):
            self.compile(self.call, None, "lowest")
        else:
            table.tried.append(self.call.size.elements)
            self._compile_the_best([self._longer()], later, must_fit=True)

    def _longer(self) -> Problem:
        return self.problem.scaled(_LONGER if self.call.table.is_dynamic else 1)

    def _compiled_for_speed(self, found: Solution) -> bool:
        table, batch = self.call.table, self.problem.batch
        if not may_be_due(batch, table):
            return False
        is_free = batch.history.has_news and self._need_not_wait(found)
        # The plan is made for this batch's size, so it must be one of those that lose time.
        is_paid = _is_paid(batch, table) and _is_losing(table, found)
        if not (is_free or is_paid):
            return False
        recent = [self.problem.scaled(calls=calls) for calls in batch.history.recent]
        problems = [self.problem.scaled(), *(recent if table.is_dynamic else ())]
        others = {call.table for call in self.problem.calls} - {table}
        hoped = {each for each in others if each.trace and not each.plans}
        if table.is_planned_near(self.call.size):
            gain, loss, ends_the_excess = self._gain_and_loss(problems, hoped)
            spared = gain * table.lost_seconds * _LONGER_JOB
            worth = is_paid and spared > loss * compile_seconds(table)
            is_notable = gain > _NOTABLE_GAIN * found.seconds * len(problems)
            if not (worth or (is_free and (is_notable or ends_the_excess))):
                table.patience *= 2 if is_paid else 1
                return False
        table.lost_seconds, table.patience = 0.0, 1.0
        self._compile_the_best(problems, hoped, must_fit=False)
        return True

    def _need_not_wait(self, found: Solution) -> bool:
        table, is_losing = self.call.table, _is_losing(self.call.table, found)
        if not table.is_block:
            return is_losing and len(table.plans) < _PLANS_AT_ONCE
        # Each such plan is measured in its turn, so their number must be bounded.
        if _repeats_too_much(table, found) and len(table.plans) < _PLANS_AT_ONCE:
            return True
        own = (place for place, call in enumerate(found.calls) if call.table is table)
        is_main = sum(found.cost_at(place).seconds for place in own) >= _MAIN_KIND * found.seconds
        if all(plan.is_lowest for plan in table.plans) and is_main:
            return is_losing or not table.plans
        return not table.plans and found.binding is table and is_losing

    def _gain_and_loss(
        self, problems: Sequence[Problem], hoped: set[PlanTable]
    ) -> tuple[float, float, bool]:
        """Return the seconds that the best new plan would spare, and those that are lost now.

        The third says whether it would bring the repeated FLOPs down to checkpointing's.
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
            longer = self._longer()
            fits = longer.solve(hoped=hoped | {self.call.table}).peak <= longer.room
            same = (x for x in longer.calls if x.site == self.call.site)
            kinds = dict.fromkeys(call.table.kind for call in longer.calls)
            bases = longer.intervals({kind: place for place, kind in enumerate(kinds)}).base
            step = 1 << max(longer.aim.bit_length() - _KEY_BITS, 0)
            key = (
                f"{EXACT} {longer.aim // step} {(bases // step).tolist()} {self.call.table.caller}"
            )
            self.compile(next(same) if fits else self.call, pick, key)
        else:
            self.compile(self.call, pick, f"best of {calls} calls")

    @property
    def _takes_one_plan(self) -> bool:
        """Such a graph gets a plan that is made for its very room."""
        table = self.call.table
        calls = sum(call.table is table for call in self.problem.calls)
        return not table.is_block and calls < _MANY_CALLS

    def _best(
        self,
        alternatives: Alternatives,
        problems: Sequence[Problem],
        hoped: set[PlanTable],
        must_fit: bool,
    ) -> Prediction | Footprint | None:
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
        near = (i for i, x in enumerate(ranks) if x[0] == over and x[1] <= _NEAR_EQUAL * seconds)
        best: Any = offers[min(near, key=lambda place: (ranks[place][2], ranks[place][1]))]
        return None if must_fit and over[0] else best.estimate


def promised(batch: MicroBatch, call: GraphCall) -> Runner | None:
    """Return the plan that was made for this very step, unless the step has since changed."""
    table, history = call.table, batch.history
    if (promise := table.promise) is None or not promise.covers(call.size):
        return None
    others = (x.table.promise for x in batch.calls if x.table.trains)
    is_one_step = all(x and x.step == promise.step for x in others)
    calls = sum(x.table.kind == table.kind and x.is_waiting for x in batch.calls)
    batch.is_as_promised &= is_one_step and calls < promise.most_calls
    if promise.runner.is_lowest:  # The user has been told what it takes.
        history.told_peak = max(history.told_peak, promise.told_peak)
    has_missed = history.has_missed and not (table.step and table.step.is_on_trial)
    is_kept = batch.is_as_promised and history.keeps_promises and not has_missed
    return promise.runner if is_kept else None


def may_be_due(batch: MicroBatch, table: PlanTable) -> bool:
    """Return whether the table's next call is one at which a faster plan is considered."""
    history = batch.history
    is_possible = table.trace and table.trains and table.can_compile and not table.prefers_eager
    if not (is_possible and (batch.model or history.is_blind)):
        return False
    if any(call.table is table for call in batch.calls):
        return False
    recurs = any(call.table is table for calls in [*history.recent][-1:] for call in calls)
    return recurs and (history.has_news or _is_paid(batch, table))


def _is_paid(batch: MicroBatch, table: PlanTable) -> bool:
    is_enough = table.lost_seconds * _LONGER_JOB >= table.patience * compile_seconds(table)
    return is_enough and batch.history.count >= _SAMPLE


def _is_losing(table: PlanTable, found: Solution) -> bool:
    return lost_seconds(found).get(table, 0) > _NOTABLE_GAIN * found.seconds


def _repeats_too_much(table: PlanTable, found: Solution) -> bool:
    """Return whether the step repeats more than under checkpointing, and this table most of all."""
    if not found.excess_flops:
        return False
    excess: Counter[PlanTable] = Counter()
    for place, call in enumerate(found.calls):
        excess[call.table] += int(found.repeated_by(place) - call.checkpoint_flops)
    return table in (found.binding, excess.most_common(1)[0][0])


def _offer(table: PlanTable, prediction: Prediction) -> Runner:
    return Runner(prediction, replay=next((x.replay for x in table.runners), None))


def undominated(table: PlanTable, alternatives: Alternatives, size: Size) -> list[Runner]:
    """Return the plans that no other beats in time and in every part of its memory."""
    offers = [_offer(table, each) for each in alternatives.predictions(table.caller)]
    best: list[tuple[Runner, Sequence[int]]] = []
    for offer in sorted(offers, key=lambda offer: offer.work.seconds):
        memory = table.cost_of(offer, size, Conditions())[:3]
        if not any(all(np.less_equal(faster, memory)) for _, faster in best):
            best.append((offer, memory))
    places = np.linspace(0, len(best) - 1, min(len(best), _MOST_WEIGHED)).round().astype(int)
    return [best[place][0] for place in places]


def lost_seconds(found: Solution) -> dict[PlanTable, float]:
    """Return, for each table, the most that better rows of it could spare this micro-batch."""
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
    return now, min(possible, default=now / _EAGER_OVER_COMPILED)
