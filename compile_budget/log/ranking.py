"""Which setting wins, which are worth considering, and which backfire."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compile_budget.log.comparisons import Comparison
from compile_budget.log.schema import PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import format_bytes

# A peak must rise by more than this share to count as a backfire.
_BACKFIRE_MARGIN = 0.02
# Plain compile timed against itself differs by this much.
TIMING_NOISE = 0.02


@dataclass(frozen=True)
class Choice:
    winner: Setting | None
    target_bytes: int | None  # the user's limit, or else half of plain compile's peak
    reason: str
    best_of_solver: list[Setting]


def _peak(setting: Setting) -> int:
    assert setting.peak_bytes is not None
    return setting.peak_bytes


def _time(setting: Setting) -> float:
    assert setting.time_ratio is not None
    return setting.time_ratio


def contenders(comparison: Comparison) -> list[Setting]:
    """A prediction never competes with a measurement."""
    measured = comparison.measured
    sound = [s for s in comparison.settings if s.is_sound and s.measured == measured]
    # Plain compile is predicted from the plans' trace, so it is wrong if all of them proved wrong.
    return sound if measured or any(s.solver != PLAIN for s in sound) else []


def _lowest(settings: Iterable[Setting]) -> Setting:
    return min(settings, key=lambda each: (_peak(each), _time(each), each.fits is False))


def _ties(faster: Setting, slower: Setting) -> bool:
    """Within noise: the medians are very close, or one lies between the other's quartiles."""
    if faster.measured and _time(slower) <= (1 + TIMING_NOISE) * _time(faster):
        return True
    noise_ends = faster.time_ratio_q3 or _time(faster)
    noise_starts = slower.time_ratio_q1 or _time(slower)
    return _time(slower) <= noise_ends or noise_starts <= _time(faster)


def fastest_within(settings: Sequence[Setting], limit: int | None) -> Setting | None:
    """Among those that tie with the fastest, the lowest peak wins."""
    fitting = [setting for setting in settings if limit is None or _peak(setting) <= limit]
    if not fitting:
        return None
    fastest = min(fitting, key=_time)
    return _lowest(setting for setting in fitting if _ties(fastest, setting))


def choose(comparison: Comparison, limit: int | None) -> Choice:
    sound, plain = contenders(comparison), comparison.plain
    settings = [setting for setting in sound if setting.fits is not False]
    target = _peak(plain) // 2 if limit is None and plain else limit
    by_solver = defaultdict(list)
    for setting in settings:
        by_solver[setting.solver].append(setting)
    best = [fastest_within(own, target) or _lowest(own) for own in by_solver.values()]
    if not settings:
        reason = "No setting gave a result that can be used."
        return Choice(None, target, reason + _passed_over(sound, target), best)

    winner, lowest = fastest_within(settings, target), _lowest(settings)
    if target is None:
        reason = "The fastest setting that ran. Plain compile did not."
    elif limit is None:
        half = f"half of plain compile's peak ({format_bytes(target)})"
        reason = (
            f"The fastest within {half}."
            if winner
            else f"The lowest peak, as none is within {half}."
        )
        winner = winner or lowest
    elif winner:
        reason = f"The fastest that fits {format_bytes(limit)}."
    else:
        reason = (
            f"No setting here fits {format_bytes(limit)}. The lowest peak is "
            f"{format_bytes(_peak(lowest), round_up=True)}, with {lowest.label}. "
            "To search for a lower one, run compile-budget tune."
        )
    reason += _passed_over(sound, target)
    if winner and comparison.covers == "graph":
        reason += " This is for one compiled graph: a step with several needs more."
    return Choice(winner, target, reason, best)


def _passed_over(sound: Sequence[Setting], target: int | None) -> str:
    """Names the setting that would be the best, had it met its own budget."""
    best = sound and (fastest_within(sound, target) or _lowest(sound))
    if not best or best.fits is not False:
        return ""
    size = format_bytes(_peak(best), round_up=True)
    return f" {best.label} needs {size}, but is left out because it missed its own budget."


def frontier(comparison: Comparison) -> list[Setting]:
    """The settings that no other beats in both peak and time, by rising peak."""
    found, fastest = [], math.inf
    for setting in sorted(contenders(comparison), key=lambda s: (_peak(s), _time(s))):
        if _time(setting) < fastest:
            found.append(setting)
            fastest = _time(setting)
    return found


def backfires(comparison: Comparison) -> dict[Setting, Setting]:
    """Settings that need more memory than their solver did with a higher budget, and that one."""
    ladders = defaultdict(list)
    for setting in comparison.settings:  # They are in order of falling budget.
        if setting.is_sound:
            kind = (setting.peak_memory is None, setting.whole_step, setting.measured)
            ladders[setting.solver, kind].append(setting)
    found = {}
    for ladder in ladders.values():
        lowest = ladder[0]
        for setting in ladder[1:]:
            if _peak(setting) > (1 + _BACKFIRE_MARGIN) * _peak(lowest):
                found[setting] = lowest
            lowest = min(lowest, setting, key=_peak)
    return found


def notes(comparison: Comparison) -> dict[Setting, str]:
    worse = backfires(comparison)
    return {
        setting: f"Backfires: needs more memory than {worse[setting].label}. {setting.note}".strip()
        if setting in worse
        else setting.note
        for setting in comparison.settings
    }
