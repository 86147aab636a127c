"""The docs' tables of the frontier."""

from collections.abc import Iterator
from statistics import geometric_mean, mean

import numpy as np
from scipy.stats import spearmanr

from benchmarks.results import Rows
from benchmarks.setups import (
    BUDGET_ONE,
    CHECKPOINT,
    EAGER_CHECKPOINT,
    HALF,
    LOWEST,
    PLAIN,
    PLAIN_AGAIN,
    THREE_TENTHS,
    Model,
    Setup,
    in_order,
    is_timed,
    ours,
    pytorchs,
    quartiles,
    ratio,
    seconds,
)
from compile_budget.units import MIB

# A gradient this far from plain compile's is not a matter of rounding.
WRONG = 0.1


def is_wrong(setup: Setup) -> bool:
    return (setup["gradient_error"] or 0) > WRONG


def _by_dropout(models: dict[str, Model]) -> tuple[dict[str, Model], dict[str, Model]]:
    """Those without it, and those with it."""
    dropping = {name: model for name, model in models.items() if model[PLAIN]["has_dropout"]}
    return {name: model for name, model in models.items() if name not in dropping}, dropping


def tables(stored: dict[str, Model]) -> dict[str, Rows]:
    models = in_order(stored)
    timed = {name: model for name, model in models.items() if is_timed(model)}
    steady, dropping = _by_dropout(models)
    without, with_dropout = (dict(_times(group)) for group in _by_dropout(timed))
    return {
        "headline": [_headline(name, model) for name, model in steady.items()],
        "headline-dropout": [_headline(name, model) for name, model in dropping.items()],
        "overall": [{"question": q, "result": r} for q, r in _overall(models)],
        "overall-times": [
            {"our time": q, "without dropout": r, "with dropout": with_dropout[q]}
            for q, r in without.items()
        ],
        "noise": [_noise(name, model) for name, model in models.items() if PLAIN_AGAIN in model],
        "losing": [row for name, model in models.items() for row in _losses(name, model)],
        "costs": list(_costs(timed)),
        "frontier": [row for name, model in models.items() for row in _rows(name, model)],
    }


def _spread(setup: Setup, against: Setup) -> str:
    low, median, high = quartiles(setup, against)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def _noise(name: str, model: Model) -> dict[str, str]:
    return {
        "model": name,
        "plain peak, MiB": _mib(model[PLAIN]["peak"]),
        "plain step, s": f"{np.median(seconds(model[PLAIN])):.2f}",
        "rounds": str(len(seconds(model[PLAIN]))),
        "plain against itself": _spread(model[PLAIN_AGAIN], model[PLAIN]),
    }


def _mib(size: int | None) -> str:
    return f"{size / MIB:.1f}" if size else ""


def _headline(name: str, model: Model) -> dict[str, str]:
    def cell(setup: Setup | None) -> str:
        if setup is None:
            return "out of reach"
        time = f" / {ratio(setup, model[PLAIN]):.2f}" if is_timed(model) else ""
        return f"{setup['peak'] / model[PLAIN]['peak']:.2f}{time}{' ✗' * is_wrong(setup)}"

    return {
        "model": name + ", held out" * model[PLAIN]["is_held_out"],
        "PyTorch's budget, lowest": cell(min(pytorchs(model).values(), key=lambda s: s["peak"])),
        "checkpointed, eager": cell(model[EAGER_CHECKPOINT]) if EAGER_CHECKPOINT in model else "",
        "checkpointed, compiled": cell(model[CHECKPOINT]),
        "ours, at that peak": cell(model.get(model[CHECKPOINT]["rival"])),
        "ours, at half": cell(model.get(HALF)),
        "ours, at 0.3": cell(model.get(THREE_TENTHS)),
        "ours, lowest": cell(model[LOWEST]),
    }


def _rows(name: str, model: Model) -> Iterator[dict[str, str]]:
    plain = model[PLAIN]

    def timed(setup: Setup | None, against: Setup) -> str:
        return _spread(setup, against) if setup and is_timed(model) else ""

    for label, setup in model.items():
        if label == PLAIN_AGAIN:
            continue
        error = setup["gradient_error"]
        remarks = ["", " (does not fit)"][not setup.get("fits", True)]
        remarks += ["", " (chunked)"][setup.get("loss_chunks", 1) > 1]
        yield {
            "model": name,
            "set-up": label + remarks,
            "limit, MiB": _mib(setup.get("limit")),
            "predicted, MiB": _mib(setup.get("predicted_peak_bytes")),
            "measured, MiB": _mib(setup["peak"]),
            "time / plain": "" if setup is plain else timed(setup, plain),
            "estimated": f"{_estimated(setup, model):.2f}" if label in ours(model) else "",
            "FLOPs recomputed": f"{setup['flops'] / plain['flops'] - 1:.1%}",
            "gradient error": "" if error is None else f"{error:.0e}" if error else "0",
            "our time / its time": timed(model.get(setup.get("rival")), setup),
        }


def _estimated(setup: Setup, model: Model) -> float:
    return setup["estimated_seconds"] / model[BUDGET_ONE]["estimated_seconds"]


def _summary(ratios: list[tuple[float, str]]) -> str:
    if not ratios:
        return ""
    worst, name = max(ratios)
    overall, count = geometric_mean(each for each, _ in ratios), len({n for _, n in ratios})
    return f"{overall:.2f} over {count} models, {worst:.2f} at worst ({name})"


def _overall(models: dict[str, Model]) -> Iterator[tuple[str, str]]:
    plans = [(name, s) for name, m in models.items() for s in ours(m).values()]
    limited = [s for _, s in plans if s["limit"] and s["fits"]]
    held = sum(s["peak"] <= s["limit"] for s in limited)
    yield "measured peak within a limit said to fit", f"{held} of {len(limited)}"
    wrong = sum(is_wrong(s) for m in models.values() for s in pytorchs(m).values())
    count = sum(len(pytorchs(m)) for m in models.values())
    yield (
        "gradient error",
        f"{max(s['gradient_error'] for _, s in plans):.0e} at worst; "
        f"PyTorch's budget is wrong in {wrong} of {count} set-ups",
    )
    errors = [
        (abs(setup["predicted_peak_bytes"] / setup["peak"] - 1), name)
        for name, model in models.items()
        for label, setup in ours(model).items()
        if label != BUDGET_ONE
    ]
    yield (
        "predicted against measured peak, below budget 1",
        f"{mean(e for e, _ in errors):.1%} on average, {max(errors)[0]:.1%} at worst "
        f"({max(errors)[1]})",
    )
    lowest = [(m[LOWEST]["peak"] / m[CHECKPOINT]["peak"], name) for name, m in models.items()]
    yield "lowest peak / checkpointing's", _summary(lowest)


def _times(models: dict[str, Model]) -> Iterator[tuple[str, str]]:
    for baseline, is_one in (
        ("eager checkpointing", lambda label: label == EAGER_CHECKPOINT),
        ("compiled checkpointing", lambda label: label == CHECKPOINT),
        ("PyTorch's budget", lambda label: label.startswith("torch")),
    ):
        versus = [
            (ratio(model[setup["rival"]], setup), name)
            for name, model in models.items()
            for label, setup in model.items()
            if is_one(label) and setup["rival"]
        ]
        yield f"/ {baseline}'s, at its peak", _summary(versus)
    for where, label in (
        ("half its peak", HALF),
        ("0.3 of its peak", THREE_TENTHS),
        ("budget 1", BUDGET_ONE),
    ):
        versus = [(ratio(m[label], m[PLAIN]), name) for name, m in models.items() if label in m]
        yield f"/ plain compile's, at {where}", _summary(versus)


def _losses(name: str, model: Model) -> Iterator[dict[str, str]]:
    for label, setup in model.items():
        rival = model.get(setup.get("rival"))
        if "rival" in setup and (
            rival is None or (is_timed(model) and ratio(rival, setup) >= 1.005)
        ):
            yield {
                "model": name,
                "baseline": label,
                "its peak, MiB": _mib(setup["peak"]),
                "our peak, MiB": _mib((rival or model[LOWEST])["peak"]),
                "our time / its time": _spread(rival, setup) if rival else "out of reach",
                "its gradients": "wrong" if is_wrong(setup) else "right",
            }


def _costs(models: dict[str, Model]) -> Iterator[dict[str, str]]:
    plans = [(s, m) for m in models.values() for s in ours(m).values() if s is not m[BUDGET_ONE]]
    estimated = np.array([_estimated(setup, model) - 1 for setup, model in plans])
    ratios = [seconds(setup) / seconds(model[PLAIN]) - 1 for setup, model in plans]
    estimated_step = np.array([model[BUDGET_ONE]["estimated_seconds"] for _, model in plans])
    measured_step = np.array([np.median(seconds(model[PLAIN])) for _, model in plans])

    def medians(rounds: slice) -> np.ndarray:
        return np.array([np.median(samples[rounds]) for samples in ratios])

    whole, even, odd = map(medians, (slice(None), slice(0, None, 2), slice(1, None, 2)))
    for unit, guess, step in (
        ("as a share of the step", 1, 1),
        ("in seconds", estimated_step, measured_step),
    ):
        yield {
            "extra time": unit,
            "plans": str(len(plans)),
            "estimated against measured": f"{spearmanr(estimated * guess, whole * step)[0]:.2f}",
            "even against odd rounds": f"{spearmanr(even * step, odd * step)[0]:.2f}",
        }
