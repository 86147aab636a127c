"""Whether one run's times say more about the machine than about its set-ups."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from compile_budget.log import Row

_LEAST_CPU_SHARE = 0.8
MOST_SELF_ERROR = 0.03  # of one set-up that is timed twice
_MOST_DRIFT = 1.5
_MOST_SPREAD = 0.2  # between a ratio's quartiles, as a share of it
_REMEDY = "so its times are noise. Its peaks hold. Measure again on an idle machine"


def noise_in(run: Sequence[Row]) -> str | None:
    timed = [row for row in run if (row.get("time_ratio") or 0) > 0]
    shares = [row["cpu_share"] for row in timed if row.get("cpu_share") is not None]
    if min(shares, default=1) < _LEAST_CPU_SHARE:
        return f"The machine was busy: a run got {min(shares):.0%} of a core, {_REMEDY}."
    ratios = (row["self_ratio"] for row in timed if row.get("self_ratio"))
    if (off := max((abs(ratio - 1) for ratio in ratios), default=0)) > MOST_SELF_ERROR:
        return f"Plain compile differed from itself by {off:.0%}, {_REMEDY}."
    # Every set-up is timed beside the same reference, which should take the same each time.
    same = [row["step_seconds"] / row["time_ratio"] for row in timed if row.get("step_seconds")]
    if same and max(same) > _MOST_DRIFT * min(same):
        range_ = f"{min(same) * 1e3:,.1f} to {max(same) * 1e3:,.1f} ms"
        return f"The same step took from {range_} in one run, {_REMEDY}."
    spreads = [(x["time_ratio_q3"] - x["time_ratio_q1"]) / x["time_ratio"] for x in timed]
    if (spread := statistics.median([*filter(None, spreads)] or [0])) > _MOST_SPREAD:
        return f"A run's quartiles are {spread:.0%} apart, {_REMEDY}, or with more --rounds."
    return None
