"""Detect a run whose times say more about the machine than about the set-ups."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from compile_budget.log import Row

# These four limits are judgements. Stricter ones would warn of ordinary jitter, and looser ones
# would let the machine's load decide which solver wins.
# CPU time over wall time. A step that never waits for a core gets about 1 or more.
_MIN_CPU_SHARE = 0.8
# The difference between two timings of one set-up. The benchmarks accept the same.
_MAX_SELF_TIMING_ERROR = 0.03
# The reference's slowest time in a run over its fastest. Paired ratios cancel most drift.
_MAX_REFERENCE_DRIFT = 1.5
# The distance between the quartiles of a time ratio, as a share of that ratio.
_MAX_QUARTILE_SPREAD = 0.2
_REMEDY = "so its times are noise. Its peaks hold. Measure again on an idle machine"


def noise_in(run: Sequence[Row]) -> str | None:
    """Return a warning if the times in one run's `measurements` rows are noisy, or else None."""
    timed = [row for row in run if (row.get("time_ratio") or 0) > 0]
    shares = [row["cpu_share"] for row in timed if row.get("cpu_share") is not None]
    if min(shares, default=1) < _MIN_CPU_SHARE:
        return f"The machine was busy: a run got {min(shares):.0%} of a core, {_REMEDY}."
    ratios = (row["self_ratio"] for row in timed if row.get("self_ratio"))
    if (
        self_error := max((abs(ratio - 1) for ratio in ratios), default=0)
    ) > _MAX_SELF_TIMING_ERROR:
        return f"Plain compile differed from itself by {self_error:.0%}, {_REMEDY}."
    # Every set-up is timed against the same reference, whose time should not change.
    reference_seconds = [
        row["step_seconds"] / row["time_ratio"] for row in timed if row.get("step_seconds")
    ]
    if reference_seconds and max(reference_seconds) > _MAX_REFERENCE_DRIFT * min(reference_seconds):
        range_ = f"{min(reference_seconds) * 1e3:,.1f} to {max(reference_seconds) * 1e3:,.1f} ms"
        return f"The same step took from {range_} in one run, {_REMEDY}."
    spreads = [(x["time_ratio_q3"] - x["time_ratio_q1"]) / x["time_ratio"] for x in timed]
    if (spread := statistics.median([*filter(None, spreads)] or [0])) > _MAX_QUARTILE_SPREAD:
        return f"A run's quartiles are {spread:.0%} apart, {_REMEDY}, or with more --rounds."
    return None
