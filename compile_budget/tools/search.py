"""Find the fastest setting that fits one workload: simulate all, measure the best few."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compile_budget.backend import Backend
from compile_budget.compat.dynamo import many_variants
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.log import Row
from compile_budget.log.appending import append
from compile_budget.log.ranking import fastest_within, tunable
from compile_budget.log.schema import PLAIN
from compile_budget.log.settings import measured_setting
from compile_budget.step.plan_step import Spread, record, spread_over
from compile_budget.step.profile import Profile
from compile_budget.tools.bench.compiling import block_names, compiled, plain_backend
from compile_budget.tools.bench.gradients import GradientChecker
from compile_budget.tools.bench.measure import (
    Forward,
    is_out_of_memory,
    step_peak,
    timed,
)
from compile_budget.tools.bench.rows import failure_row, logged, totals, workload_columns
from compile_budget.tools.bench.workloads import Workload

# How many of the best distinct plans are measured. Estimated times can put close plans in the
# wrong order, but each measured plan costs a compile.
MAX_MEASURED_PLANS = 3
# How often a plan that was measured over the limit is planned lower. Each time costs a compile,
# and doubles the weight of the overshoot in the margin, so that a few are enough.
_MAX_REPLANS = 3


@dataclass(frozen=True)
class SearchSpec:
    """The limit and the solvers that a search tries, and how it compiles and times them."""

    options: Options  # holds the limit; its solver is not used
    solvers: Sequence[str]
    per_block: bool
    rounds: int
    announce: Callable[[str], None]
    counts_inputs: bool = False  # The limit falls as the inputs grow, as under `device_memory`.

    @property
    def limit(self) -> int:
        assert self.options.peak_memory is not None
        return self.options.peak_memory


@dataclass
class Trial:
    """One set-up that the search tried to measure: a plan, or plain compile as the baseline."""

    row: Row  # of `measurements`
    spread: Spread | None = None  # None for the baseline
    forward: Forward | None = None


@dataclass(frozen=True)
class Search:
    """The result of a search. `winner` is None if no plan both fit and gave right gradients."""

    simulated: Sequence[Spread]  # the best first
    trials: Sequence[Trial]
    winner: Trial | None


def profile_of(workload: Workload, request: SearchSpec) -> Profile:
    """Trace and run one step, and return the profile from which each solver is simulated."""
    profile = Profile(solvers=request.solvers)
    workload.clear_gradients()
    with many_variants():
        forward = compiled(workload.model, Backend(request.options), request.per_block)
        record(profile, lambda: workload.step(forward))
    workload.clear_gradients()
    return profile


def search(workload: Workload, request: SearchSpec, profile: Profile | None = None) -> Search:
    """Simulate every solver, measure the best plans that fit, and log all of them.

    A `profile` of this workload saves tracing it again.
    """
    request.announce("tracing the step and simulating each solver")
    profile = profile or profile_of(workload, request)
    simulated = sorted(
        (spread_over(profile, request.limit, solver) for solver in request.solvers),
        key=lambda spread: (
            max(spread.row["predicted_peak_bytes"], request.limit),
            spread.row["estimated_seconds"],
        ),
    )
    append(request.options.log_dir, {"steps": [spread.row for spread in simulated]})
    distinct: dict[str, Spread] = {}
    for spread in simulated:
        if spread.limit.fits:
            distinct.setdefault(spread.digest, spread)
    if not distinct:
        return Search(simulated, [], None)
    with many_variants():
        trials = _Trials(workload, request, profile).run([*distinct.values()][:MAX_MEASURED_PLANS])
    return Search(simulated, trials, winner_of(trials, request.limit))


def winner_of(trials: Sequence[Trial], limit: int) -> Trial | None:
    """Return the best trial within `limit` bytes, or None.

    It ranks the rows as they are logged, so that `report` and the dashboard name the same winner.
    """
    by_setting = {measured_setting(trial.row, []): trial for trial in trials}
    winner = fastest_within(tunable(by_setting), limit)
    return by_setting[winner] if winner else None


class _Trials:
    """A runner that measures plain compile and the chosen plans on one workload."""

    def __init__(self, workload: Workload, request: SearchSpec, profile: Profile) -> None:
        self._workload, self._request, self._profile = workload, request, profile
        self._checker = GradientChecker(workload, request.options.compiler)

    def run(self, spreads: Sequence[Spread]) -> list[Trial]:
        """Measure and time the plans. What was measured is logged even after an interrupt."""
        trials: list[Trial] = []
        try:
            trials.append(self._baseline(spreads[0].row["plain_peak_bytes"]))
            for spread in spreads:
                self._try_until_it_fits(spread, trials)
            self._time([trial for trial in trials if trial.forward is not None])
        finally:
            workload, options = self._workload, self._request.options
            shared = workload_columns(workload) | {"per_block": self._request.per_block or None}
            shared |= {"blocks": block_names(workload.model)} if self._request.per_block else {}
            for trial in trials:
                trial.row = logged(options, workload.name, trial.row | shared)
                trial.forward = None
        return trials

    def _baseline(self, predicted_peak: int) -> Trial:
        workload, request = self._workload, self._request
        request.announce(f"measuring {PLAIN}")
        plain = compiled(workload.model, plain_backend(request.options.compiler), request.per_block)
        # On a CPU, running out of memory ends the process.
        device = device_at(workload.device)
        if device.is_host and predicted_peak > device.free_bytes():
            self._checker.find_reference(request.per_block, None)
            reason = "It would need more memory than this machine has."
            return Trial({"solver": PLAIN, "status": "skipped", "error": reason})
        is_reference = self._checker.find_reference(request.per_block, plain).name == PLAIN
        trial = self._measured({"solver": PLAIN}, plain)
        if is_reference:
            trial.row["gradient_check"] = "reference"
        return trial

    def _try_until_it_fits(self, spread: Spread, trials: list[Trial]) -> None:
        """Measure a plan, and plan it lower while it is over the limit. Append each trial."""
        request, solver, margin = self._request, spread.row["solver"], 0
        options = replace(request.options, solver=solver, on_miss="warn")
        for correction in range(_MAX_REPLANS + 1):
            request.announce(f"measuring {solver}" + (", planned lower" if correction else ""))
            backend = Backend(options, tuned=replace(spread.limit, is_on_trial=True))
            forward = compiled(self._workload.model, backend, request.per_block)
            trial = self._measured({"solver": solver, "peak_memory": request.limit}, forward)
            trial.spread = spread
            trials.append(trial)
            if trial.row["status"] != "ok":
                return
            predicted, peak = spread.row["predicted_peak_bytes"], trial.row["peak_bytes"]
            trial.row |= totals(backend.records) | {"step_id": spread.limit.step_id}
            trial.row |= {"predicted_peak_bytes": predicted, "fits": peak <= request.limit}
            if peak <= request.limit or correction == _MAX_REPLANS:
                return
            margin = request.limit - predicted + ((peak - request.limit) << correction)
            lower = spread_over(self._profile, request.limit, solver, margin)
            if lower.row["predicted_peak_bytes"] >= predicted:
                return
            spread = lower
            append(options.log_dir, {"steps": [spread.row]})

    def _measured(self, asked: Row, forward: Forward) -> Trial:
        try:
            result = self._checker.check.run(forward)
            verdict = self._checker.judge(asked["solver"], forward, result)
            peak = step_peak(self._workload, forward)
            return Trial(asked | verdict | {"status": "ok", "peak_bytes": peak}, forward=forward)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            failure = failure_row(error)
        self._workload.clear_gradients()
        gc.collect()
        return Trial(asked | failure)

    def _time(self, trials: Sequence[Trial]) -> None:
        rounds = self._request.rounds
        self._request.announce(f"timing {len(trials)} set-ups in {rounds} rounds")
        forwards = {
            str(index): t.forward for index, t in enumerate(trials) if t.forward is not None
        }
        timing = timed(self._workload, forwards, rounds)
        for index in forwards:
            row = timing.columns(index, "0") | {"timed_against": trials[0].row["solver"]}
            trials[int(index)].row |= row
