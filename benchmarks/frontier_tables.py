"""The docs' tables of the frontier."""

from collections.abc import Iterator
from statistics import geometric_mean, mean

import numpy as np
from scipy.stats import spearmanr

from benchmarks.results import Rows
from benchmarks.setups import (
    BUDGET_ONE,
    CHECKPOINT,
    HALF,
    LOWEST,
    PLAIN,
    Model,
    Setup,
    in_order,
    ours,
    pytorchs,
    quartiles,
    ratio,
    seconds,
)
from compile_budget.units import MIB

# A gradient this far from plain compile's is not a matter of rounding.
WRONG = 0.1


def tables(stored: dict[str, Model]) -> dict[str, Rows]:
    models = in_order(stored)
    return {
        "headline": [_headline(name, model) for name, model in models.items()],
        "overall": [{"question": q, "result": r} for q, r in _overall(models)],
        "losing": [row for name, model in models.items() for row in _losses(name, model)],
        "costs": list(_costs(models)),
        "frontier": [row for name, model in models.items() for row in _rows(name, model)],
    }


def _spread(setup: Setup, against: Setup) -> str:
    low, median, high = quartiles(setup, against)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def _mib(size: int | None) -> str:
    return f"{size / MIB:.1f}" if size else ""


def _headline(name: str, model: Model) -> dict[str, str]:
    def cell(setup: Setup | None) -> str:
        if setup is None:
            return "out of reach"
        mark = " ✗" if setup["gradient_error"] > WRONG else ""
        return (
            f"{setup['peak'] / model[PLAIN]['peak']:.2f} / {ratio(setup, model[PLAIN]):.2f}{mark}"
        )

    return {
        "model": name,
        "PyTorch's budget, lowest": cell(min(pytorchs(model).values(), key=lambda s: s["peak"])),
        "each block checkpointed": cell(model[CHECKPOINT]),
        "ours, at that peak": cell(model.get(model[CHECKPOINT]["rival"])),
        "ours, at half": cell(model.get(HALF)),
        "ours, lowest": cell(model[LOWEST]),
    }


def _rows(name: str, model: Model) -> Iterator[dict[str, str]]:
    plain = model[PLAIN]
    for label, setup in model.items():
        remarks = ["", " (does not fit)"][not setup.get("fits", True)]
        remarks += ["", " (chunked)"][setup.get("loss_chunks", 1) > 1]
        median = f"{np.median(seconds(plain)) * 1e3:.0f} ms, {len(seconds(plain))} rounds"
        yield {
            "model": name,
            "set-up": label + remarks,
            "limit, MiB": _mib(setup.get("limit")),
            "predicted, MiB": _mib(setup.get("predicted_peak_bytes")),
            "measured, MiB": _mib(setup["peak"]),
            "time / plain": median if setup is plain else _spread(setup, plain),
            "estimated": f"{_estimated(setup, model):.2f}" if label in ours(model) else "",
            "FLOPs recomputed": f"{setup['flops'] / plain['flops'] - 1:.1%}",
            "gradient error": f"{setup['gradient_error']:.0e}" if setup["gradient_error"] else "0",
            "our time / its time": _spread(model[r], setup) if (r := setup.get("rival")) else "",
        }


def _estimated(setup: Setup, model: Model) -> float:
    return setup["estimated_seconds"] / model[BUDGET_ONE]["estimated_seconds"]


def _summary(ratios: list[tuple[float, str]]) -> str:
    worst, name = max(ratios)
    overall = geometric_mean(each for each, _ in ratios)
    return f"{overall:.2f} in geometric mean, {worst:.2f} at worst ({name})"


def _overall(models: dict[str, Model]) -> Iterator[tuple[str, str]]:
    plans = [(name, s) for name, m in models.items() for s in ours(m).values()]
    limited = [s for _, s in plans if s["limit"] and s["fits"]]
    held = sum(s["peak"] <= s["limit"] for s in limited)
    yield "measured peak within a limit said to fit", f"{held} of {len(limited)}"
    wrong = sum(s["gradient_error"] > WRONG for m in models.values() for s in pytorchs(m).values())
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
    level = {n: (m[r], m) for n, m in models.items() if (r := m[CHECKPOINT]["rival"])}
    versus = [(ratio(setup, m[CHECKPOINT]), name) for name, (setup, m) in level.items()]
    yield "time / checkpointing's, at its peak", _summary(versus)
    extra = mean(ratio(setup, m[PLAIN]) - 1 for setup, m in level.values())
    its = mean(ratio(m[CHECKPOINT], m[PLAIN]) - 1 for _, m in level.values())
    yield "extra time there, on average", f"{extra:.1%} against its {its:.1%}"
    versus = [
        (ratio(m[s["rival"]], s), name)
        for name, m in models.items()
        for s in pytorchs(m).values()
        if s["rival"]
    ]
    yield "time / PyTorch's budget's, at its peak", _summary(versus)
    half = [(ratio(m[HALF], m[PLAIN]), name) for name, m in models.items() if HALF in m]
    reached = f"; in reach on {len(half)} of {len(models)} models"
    yield "time / plain compile's, at half its peak", _summary(half) + reached
    same = [(ratio(m[BUDGET_ONE], m[PLAIN]), name) for name, m in models.items()]
    yield "time / plain compile's, at budget 1", _summary(same)


def _losses(name: str, model: Model) -> Iterator[dict[str, str]]:
    for label, setup in model.items():
        rival = model.get(setup.get("rival"))
        if "rival" in setup and (rival is None or ratio(rival, setup) >= 1.005):
            yield {
                "model": name,
                "baseline": label,
                "its peak, MiB": _mib(setup["peak"]),
                "our peak, MiB": _mib((rival or model[LOWEST])["peak"]),
                "our time / its time": _spread(rival, setup) if rival else "out of reach",
                "its gradients": "wrong" if setup["gradient_error"] > WRONG else "right",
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
