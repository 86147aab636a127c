"""Rank a comparison's settings: pick the winner, and find the frontier and the backfires."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compile_budget.log.comparisons import IN_TRAINING, PREDICTED, Comparison
from compile_budget.log.queries import ceiling
from compile_budget.log.schema import PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import format_bytes

# Two peaks that differ by no more than this share count as equal. A smaller margin would report
# trivial backfires and pay much time for little memory. A larger one would hide real savings.
_PEAK_MARGIN = 0.02
# Two measured times within this share tie, as plain compile differs from itself by this much.
_TIME_TIE_MARGIN = 0.02


@dataclass(frozen=True)
class Recommendation:
    """The winner of a comparison, the reason for it, and each solver's best setting."""

    winner: Setting | None
    limit: int | None  # the user's limit, or else the one that `tune` was given
    target_bytes: int | None  # `limit`, or else half of plain compile's peak
    reason: str
    best_of_solver: list[Setting]


def _peak(setting: Setting) -> int:
    assert setting.peak_bytes is not None
    return setting.peak_bytes


def _time(setting: Setting) -> float:
    """Return the time ratio, or infinity for a baseline that was not timed and so has none."""
    return setting.time_ratio or math.inf


def contenders(comparison: Comparison) -> list[Setting]:
    """Return the settings that may win.

    A prediction never competes with a measurement, except plain compile's in a training log.
    """
    measured = comparison.basis != PREDICTED
    predicted_solver = PLAIN if comparison.basis == IN_TRAINING else None
    sound = [s for s in comparison.settings if s.is_sound]
    sound = [s for s in sound if s.peak_measured == measured or s.solver == predicted_solver]
    # Plain compile is predicted from the plans' trace, so it is wrong if all of them proved wrong.
    return sound if any(s.solver != PLAIN or s.peak_measured for s in sound) else []


def tunable(settings: Iterable[Setting]) -> list[Setting]:
    """Return the settings that `tune` may write to its file: sound ones for a whole step."""
    return [s for s in settings if s.is_sound and s.whole_step]


def _lowest_peak(settings: Iterable[Setting]) -> Setting:
    return min(settings, key=lambda each: (_peak(each), _time(each), each.fits is False))


def _ties(faster: Setting, slower: Setting) -> bool:
    """Return whether the medians are within noise, or one lies between the other's quartiles."""
    if faster.measured and _time(slower) <= (1 + _TIME_TIE_MARGIN) * _time(faster):
        return True
    noise_ends = faster.time_ratio_q3 or _time(faster)
    noise_starts = slower.time_ratio_q1 or _time(slower)
    return _time(slower) <= noise_ends or noise_starts <= _time(faster)


def _within(settings: Iterable[Setting], limit: int | None) -> list[Setting]:
    return [setting for setting in settings if limit is None or _peak(setting) <= limit]


def fastest_within(settings: Sequence[Setting], limit: int | None) -> Setting | None:
    """Return the winner among the settings whose peak is within `limit`, or None if none is.

    Of those that tie with the fastest, the lowest peak wins. `tune`, `report` and the dashboard all
    use this rule.
    """
    if not (fitting := _within(settings, limit)):
        return None
    fastest = min(fitting, key=_time)
    return _lowest_peak(setting for setting in fitting if _ties(fastest, setting))


def _fastest_near_lowest_peak(settings: Sequence[Setting]) -> Setting:
    """Return the fastest setting whose peak is within `_PEAK_MARGIN` of the lowest.

    The last per cent of a peak can cost a third of the step's time.
    """
    near = _within(settings, int((1 + _PEAK_MARGIN) * _peak(_lowest_peak(settings))))
    return fastest_within([s for s in near if s.fits is not False] or near, None) or near[0]


def choose(comparison: Comparison, limit: int | None) -> Recommendation:
    """Recommend the fastest setting whose peak is within `limit` bytes.

    Without a limit, the target is the one that `tune` was given, or else half of plain compile's
    peak. If nothing is within that half, the lowest-memory setting wins.
    """
    sound, plain, tuned = contenders(comparison), comparison.plain, comparison.tuned
    is_tuned = bool(tuned) and limit in (None, tuned[0].peak_memory)
    limit, rivals = (tuned[0].peak_memory, tunable(tuned)) if is_tuned else (limit, sound)
    target = _peak(plain) // 2 if limit is None and plain else limit
    by_solver = defaultdict(list)
    for setting in sound:
        by_solver[setting.solver].append(setting)
    best = [
        min(_within(own, target) or [_fastest_near_lowest_peak(own)], key=_time)
        for own in by_solver.values()
    ]
    if not rivals:
        return Recommendation(
            None, limit, target, "No setting gave a result that can be used.", best
        )

    # With no limit to go by, a setting that missed its own limit is a last resort.
    if limit is None and _within(met := [s for s in rivals if s.fits is not False], target):
        rivals = met
    winner, lowest = fastest_within(rivals, target), _lowest_peak(rivals)
    half = f"half of plain compile's peak ({format_bytes(target or 0)})"
    if winner:
        fit = "fits" if winner.peak_measured else "is predicted to fit"
        among = f"within {half}" if target else "that ran"
        among = f"that {fit} {format_bytes(limit)}" if limit else among
        others = rivals if is_tuned else comparison.settings
        with_peaks = (s for s in others if s.peak_bytes is not None)
        reason = _why_it_wins(
            winner, _within(rivals, target), among, len(_within(with_peaks, target))
        )
        reason += " Weights and optimizer state come on top of that." * bool(limit and not is_tuned)
    elif limit is None:
        winner = _fastest_near_lowest_peak(rivals)
        near = f"The fastest within {_PEAK_MARGIN:.0%} of the lowest peak"
        reason = f"{'The lowest peak' if winner is lowest else near}, as none is within {half}."
    else:
        reason = (
            f"No setting here fits {format_bytes(limit)}. The lowest peak is "
            f"{ceiling(_peak(lowest))}, with {lowest.label}. "
            "To search for a lower one, run compile-budget tune."
        )
    if winner and is_tuned:
        reason += " This is the limit that tune was given, and its choice."
    if winner and winner.fits is False:
        remedy = (
            "the code has its peak" if comparison.is_out_of_reach(winner) else "expect a warning"
        )
        reason += f" It missed its own budget, so {remedy}."
    if winner and comparison.covers == "graph":
        reason += " This is for one compiled graph: a step with several needs more."
    return Recommendation(winner, limit, target, reason, best)


def _why_it_wins(winner: Setting, fitting: Sequence[Setting], among: str, within: int) -> str:
    """Return the sentence that explains the winner.

    `within` counts the settings with a low enough peak, including those that may not win.
    """
    fastest = min(fitting, key=_time)
    if len(fitting) == 1 < within:
        return f"The only setting {among} that can win. The table says why the others cannot."
    if len(fitting) == 1:
        return f"The only setting {among}."
    if _time(fastest) < _time(winner):
        return f"It ties with {fastest.label}, the fastest {among}, and has a lower peak."
    return f"The fastest {among}{'' if winner.measured else ', by the estimated times'}."


def frontier(comparison: Comparison) -> list[Setting]:
    """Return the settings that no other beats in both peak and time, by rising peak."""
    found, fastest = [], math.inf
    for setting in sorted(contenders(comparison), key=lambda s: (_peak(s), _time(s))):
        if _time(setting) < fastest:
            found.append(setting)
            fastest = _time(setting)
    return found


def backfires(comparison: Comparison) -> dict[Setting, Setting]:
    """Find the settings that need more memory than their solver did with a higher budget.

    The result maps each of them to the setting with that higher budget.
    """
    groups = defaultdict(list)
    for setting in comparison.settings:  # They are in order of falling budget.
        if setting.is_sound:
            kind = (setting.peak_memory is None, setting.whole_step, setting.peak_measured)
            groups[setting.solver, kind, repr(setting.options)].append(setting)
    found = {}
    for group in groups.values():
        lowest = group[0]
        for setting in group[1:]:
            if _peak(setting) > (1 + _PEAK_MARGIN) * _peak(lowest):
                found[setting] = lowest
            lowest = min(lowest, setting, key=_peak)
    return found


def notes(comparison: Comparison) -> dict[Setting, str]:
    """Return the text to show with each setting: whether it backfires, and its remarks."""
    worse = {
        setting: f"Backfires: needs more memory than {better.label}. "
        for setting, better in backfires(comparison).items()
    }
    return {each: (worse.get(each, "") + each.remarks).strip() for each in comparison.settings}
