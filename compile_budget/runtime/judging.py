"""Hold a measured step against its limit, log it, and tell the user of a miss."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import step_row
from compile_budget.diagnostics.reporting import complain, log_doubt
from compile_budget.runtime.window import (
    Measurement,
    Window,
)
from compile_budget.state import state

if TYPE_CHECKING:
    from compile_budget.runtime.monitor import Monitor

# A higher peak than the one that the user was told of is news again.
_NEWS = 1.1
_MOST_TRIES = 3


class Call(NamedTuple):
    monitor: Monitor
    sizes: tuple[int, ...]  # the dynamic ones
    shapes: Sequence[tuple[int, ...]]
    accumulates: bool
    has_hooks: bool  # which may free gradients

    @property
    def kind(self) -> Hashable:
        return self.sizes, self.accumulates, self.has_hooks


def judge(window: Window, found: Measurement) -> None:
    calls: Sequence[Call] = window.calls
    monitors = [*dict.fromkeys(call.monitor for call in calls)]
    limited = [each for each in monitors if each.options.peak_memory]
    first = min(limited, key=lambda each: each.options.peak_memory or 0, default=monitors[0])
    peak, limit = found.peak, first.options.peak_memory
    is_over = peak is not None and peak > (limit or peak)
    is_first_step = first.device.label not in state.warm_devices
    if peak is None or not (is_over or window.is_whole):
        for call in calls:
            call.monitor.tries[call.kind] += 1
            if call.monitor.tries[call.kind] == _MOST_TRIES:
                call.monitor.measured.setdefault(call.kind, 0)
        return log_step(calls, found) if peak is None else None
    state.warm_devices.add(first.device.label)
    is_high = is_over or (found.inside or 0) > sum(call.monitor.predicted or 0 for call in calls)
    if is_high and not first.device.is_host and (is_first_step or _may_be_tuning(calls, found)):
        return log_step(calls, found._replace(why_not=messages.FIRST_STEP))
    if peak > first.measured.get(calls[0].kind, 0) or any(map(_is_unmeasured, calls)):
        log_step(calls, found, first)
    for call in calls:
        if is_over and first.options.on_miss == "error":  # The next such step must raise too.
            call.monitor.measured.pop(call.kind, None)
        elif window.is_exact or not _is_unmeasured(call):
            call.monitor.measured[call.kind] = max(peak, call.monitor.measured.get(call.kind, 0))
    if limit and is_over and (peak > first.told_peak or first.options.on_miss == "error"):
        is_smaller = len(calls) == 1 and first.is_smaller_than_planned(calls[0].sizes)
        is_planned = first.step_id is not None
        is_larger = len(calls) == 1 and first.is_larger_than_planned(calls[0].sizes)
        message = messages.measured_over(
            peak, found.inside, limit, is_planned, is_smaller, is_larger
        )
        _overrule([each for each in limited if peak > each.told_peak], message)
        for each in limited:
            each.told_peak = _NEWS * peak
        complain(first.options, first.name, message)


def _is_unmeasured(call: Call) -> bool:
    return call.kind not in call.monitor.measured


def _may_be_tuning(calls: Sequence[Call], found: Measurement) -> bool:
    """Whether a new graph's trials of its kernels can explain a high peak."""
    monitors = [call.monitor for call in calls]
    if not any(each.backwards <= 1 and each.options.compiler == "inductor" for each in monitors):
        return False
    outside = 0 if found.inside is None else (found.peak or 0) - found.inside
    return all(outside <= (each.options.peak_memory or outside) for each in monitors)


def log_step(calls: Sequence[Call], found: Measurement, first: Monitor | None = None) -> None:
    first, note = first or calls[0].monitor, found.why_not
    if note in first.told:
        return
    first.told.update([note] if note else [])
    peak, inside, limit = found.peak, found.inside, first.options.peak_memory
    row = step_row(first.name, first.options, first.device.place, first.step_id) | {
        "graph_ids": [*dict.fromkeys(call.monitor.graph_id for call in calls)],
        "shapes": ", ".join("x".join(map(str, shape)) for shape in calls[0].shapes),
        "predicted_peak_bytes": first.predicted if len(calls) == 1 else None,
        "peak_bytes": peak,
        "earlier_gradient_bytes": found.beside,
        "calls": len(calls),
        "starts_late": calls[0].monitor.starts_late,
        "inside_bytes": inside,
        "outside_bytes": None if peak is None or inside is None else peak - inside,
        "fits": None if note or peak is None or limit is None else peak <= limit,
        "note": f"Not measured: {note}." if peak is None else note,
    }
    state.measured_rows.add(first.options.log_dir, row, is_urgent=row["fits"] is False)


def _overrule(monitors: Sequence[Monitor], message: str) -> None:
    """The log then no longer says that these graphs fit."""
    for first in monitors[:1]:
        graph_ids = [each.graph_id for each in monitors]
        log_doubt(first.name, first.options, first.device.place, graph_ids, message)


def departs(topic: str, monitors: Sequence[Monitor], message: str) -> None:
    first, fresh = monitors[0], [each for each in monitors if topic not in each.told]
    for each in fresh:
        each.told.add(topic)
    _overrule(fresh, message)
    state.thread.steps_to_measure += bool(fresh)
    if len(fresh) == len(monitors) or first.options.on_miss == "error":
        complain(first.options, first.name, message)
