"""Log each micro-batch, and warn the user or raise when one misses its limit."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from compile_budget.config.options import Options
from compile_budget.device.protocol import Device
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import Record, rank, run_id, step_row
from compile_budget.diagnostics.reporting import complain, log_doubt
from compile_budget.log import Row, new_id
from compile_budget.log.appending import Batches, append
from compile_budget.step.call_log import (
    call_row,
    estimated_seconds,
    graph_ids,
    recomputed_share,
    rows_taken,
)
from compile_budget.step.limits import limit_of
from compile_budget.step.measuring import Measured
from compile_budget.step.micro_batch import GraphCall, MicroBatch
from compile_budget.step.outline import outline_row
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.problem import Need, Problem, Solution
from compile_budget.step.progress import say
from compile_budget.step.refusal import refusal
from compile_budget.step.shortfall import Shortfall, message_of, parts_of
from compile_budget.step.timing import Timings
from compile_budget.units import format_bytes

logger = logging.getLogger(__name__)
TRAINING, EVALUATION, UPDATE = "training", "evaluation", "optimizer"
# A miss is reported again once it is this many times the last reported one. Nearer to 1, changing
# lengths would bring a stream of warnings.
_REPORT_AGAIN_RATIO = 1.1


class StepLog:
    """Buffers one controller's log entries, and remembers what the user has been told."""

    def __init__(self, device: Device) -> None:
        self._device, self._step_id, self._batches = device, new_id(), 0
        self._records: dict[Path | None, Record] = defaultdict(lambda: defaultdict(list))
        self._device_steps = Batches("device_steps", rows_at_once=1)
        self._measured_steps, self._calls = Batches("measured_steps"), Batches("calls", 0)
        self._timings = Timings(device)
        self._reported_topics: set[object] = set()
        self._unlogged_warnings: list[str] = []
        self._reported_update_peak = 0
        self._logged_rows: object = None

    def step_id_under(self, options: Options) -> str | None:
        """Return the id that all steps under `device_memory` share, or None under other limits."""
        return self._step_id if options.device_memory else None

    def add(self, options: Options, record: Record) -> None:
        """Buffer the record of a compile, so that a micro-batch's compiles share their files.

        Under `device_memory` only rank 0 logs, as the other ranks' plans are like its own.
        """
        for table, rows in record.items() if not (rank() and options.device_memory) else ():
            self._records[options.log_dir][table] += rows

    def flush(self) -> None:
        self._flush_records()
        for rows in (self._calls, self._device_steps, self._measured_steps, self._timings):
            rows.flush()

    def _flush_records(self) -> None:
        while self._records:
            log_dir, tables = self._records.popitem()
            # These two are written last, so that a reader finds all details of a listed graph.
            in_order = sorted(tables, key=("graphs", "evaluations").__contains__)
            append(log_dir, {table: tables[table] for table in in_order})

    def _is_first_report(self, topic: object) -> bool:
        """Return True the first time that it is asked about this topic."""
        must_report = topic not in self._reported_topics
        self._reported_topics.add(topic)
        return must_report

    def warn_once(self, message: str) -> None:
        if self._is_first_report(message):
            self._unlogged_warnings.append(message)
            logger.warning("%s", message)

    def was_reported(self, batch: MicroBatch, shortfall: Shortfall) -> bool:
        """Return whether a shortfall like this was reported. Under on_miss="error" none counts."""
        reported = max(batch.history.reported_need, batch.history.reported_peak * (not batch.limit))
        is_known = (
            sum(shortfall.need) <= _REPORT_AGAIN_RATIO * reported
            or batch.elements <= batch.history.reported_elements
        )
        return batch.options.on_miss != "error" and is_known

    def report_shortfall(self, batch: MicroBatch, shortfall: Shortfall) -> None:
        """Log that the micro-batch or optimizer step cannot fit, and then warn or raise."""
        history, need, options = batch.history, shortfall.need, batch.options
        history.reported_need, history.reported_elements = sum(need), batch.elements
        if not options.device_memory:
            history.reported_peak = max(
                history.reported_peak, _REPORT_AGAIN_RATIO * shortfall.enough
            )
            enough = shortfall.enough + options.peak_memory - batch.room.whole  # type: ignore[operator]
            message = message_of(shortfall, batch, need._asdict(), enough, None)
            self._flush_records()
            log_doubt(batch.name, options, self._device.place, (), message)
            return self.refuse(batch, message)
        resident, is_update = limit_of(self._device).resident, shortfall.most is None
        parts = parts_of(resident, shortfall.resident, need)
        total = sum(parts.values()) + batch.resident - shortfall.resident
        enough = total - sum(need) + shortfall.enough
        # The suggested limit has a margin, since a higher limit also loses more to gaps.
        enough += 2 * self._device.unusable_bytes(shortfall.enough) + enough // 50
        gaps = 0 if is_update else self._device.least_unusable_bytes(sum(need))
        remedy = resident.remedy if is_update and need.temporaries >= total - batch.limit else None
        message = message_of(
            shortfall, batch, parts | ({"gaps": gaps} if gaps else {}), enough, remedy
        )
        row = self._device_row(batch, parts, is_update) | {"fits": False, "note": message}
        row |= {"enough_bytes": enough}
        history.reported_peak = max(history.reported_peak, _REPORT_AGAIN_RATIO * total, enough)
        self._reported_update_peak = max(
            self._reported_update_peak, int(_REPORT_AGAIN_RATIO * total)
        )
        self._device_steps.add(options.log_dir, row, is_urgent=True)
        self.flush()
        self.refuse(batch, message)

    def refuse(self, batch: MicroBatch, message: str) -> None:
        """Raise the message as an out-of-memory error under on_miss="error", or else warn."""
        if batch.options.on_miss == "error":
            raise refusal(batch.name, message, self._device)
        logger.warning("%s: %s", batch.name, message)

    def unplanned(self, batch: MicroBatch, peak: int) -> None:
        """Log and warn of a micro-batch of which only the peak is known, if that is a new miss."""
        if peak > max(batch.limit, batch.history.reported_peak):
            self._batches += not batch.calls
            row = self._device_row(batch, parts_of(limit_of(self._device).resident, peak, Need()))
            batch.history.reported_peak = self._add_measured(batch, row, peak, 0)

    def device_step(
        self,
        batch: MicroBatch,
        solution: Solution | None,
        measured: Measured | None,
        is_settled: bool,
    ) -> None:
        """Log a micro-batch under `device_memory`, if it was measured, replanned or the first.

        Warn of a miss, and say once that the job has settled.
        """
        self._batches += 1
        self._flush_records()
        peak, why_not = (measured.peak, measured.why_not) if measured else (None, None)
        if why_not and batch.history.measuring_failed:
            self.warn_once(
                f"{batch.name}: What the step allocates outside its planned calls could not be "
                f"measured, as {why_not}. Until it can, half of the room is left for that."
            )
        if peak is None and not (batch.is_replanned or batch.history.count == 1):
            return
        need = solution.need() if solution else Need()
        need = need._replace(gradients=need.gradients + batch.all_gradients)
        row = self._device_row(
            batch, parts_of(limit_of(self._device).resident, batch.resident, need)
        )
        row |= {"note": why_not and f"Not measured: {why_not}."}
        batch.history.reported_peak = self._add_measured(
            batch, row, peak, batch.history.reported_peak
        )
        if (
            peak
            and is_settled
            and batch.trains
            and not rank()
            and self._is_first_report(batch.name)
        ):
            side = "under" if peak <= batch.limit else "over"
            say(
                f"{batch.name}: settled at a peak of {format_bytes(peak)} {side} device_memory "
                f"{format_bytes(batch.limit)}, with {row['recomputed_share']:.0%} of the FLOPs "
                f"recomputed. {rows_taken(batch.calls)}"
            )

    def updated(self, batch: MicroBatch, peak: int, temporaries: int) -> None:
        """Log a measured optimizer step that followed `batch`, and warn of a miss."""
        resident = limit_of(self._device).resident
        need = Need(gradients=resident.gradients(), temporaries=temporaries)
        row = self._device_row(batch, parts_of(resident, peak - sum(need), need), is_update=True)
        row |= {"replanned": False, "graph_ids": [], "recomputed_share": None}
        self._reported_update_peak = int(
            self._add_measured(batch, row, peak, self._reported_update_peak)
        )

    def _add_measured(
        self, batch: MicroBatch, row: Row, peak: int | None, reported: float
    ) -> float:
        """Log the row and warn of a new miss. Return the peak up to which misses are reported."""
        row |= {"peak_bytes": peak, "fits": None if peak is None else peak <= batch.limit}
        if peak is not None and peak > max(batch.limit, reported):
            reported = _REPORT_AGAIN_RATIO * peak
            row["warnings"].append(_measured_over(row))
            logger.warning("%s", row["warnings"][-1])
        self._device_steps.add(batch.options.log_dir, row, is_urgent=row["fits"] is False)
        return reported

    def _device_row(self, batch: MicroBatch, parts: dict[str, int], is_update: bool = False) -> Row:
        row = step_row(batch.name, batch.options, self._device.place, self._step_id)
        warnings, self._unlogged_warnings = self._unlogged_warnings, []
        return (
            row
            | {f"{part}_bytes": size for part, size in parts.items()}
            | {
                "warnings": warnings,
                "batch": self._batches,
                "phase": UPDATE if is_update else TRAINING if batch.trains else EVALUATION,
                "shapes": _shapes(batch),
                "graph_ids": graph_ids(batch.calls),
                "replanned": batch.is_replanned,
                "device_memory": batch.limit,
                "on_miss": batch.options.on_miss,
                "device_bytes": self._device.total_bytes(),
                "predicted_peak_bytes": sum(parts.values()),
                "recomputed_share": recomputed_share(batch.calls),
            }
        )

    def measured_step(
        self, batch: MicroBatch, found: Measured, is_first_run: bool, may_raise: bool
    ) -> None:
        """Check a measured micro-batch against `peak_memory`, log it, and report a miss."""
        self._flush_records()
        history, options, peak = batch.history, batch.options, found.peak
        if peak is None:
            return self.not_measured(batch, batch.calls, found.why_not)
        is_over = peak > (options.peak_memory or peak)
        is_high = is_over or (found.inside or 0) > sum(x.table.predicted for x in batch.calls)
        is_outside = found.inside is not None and peak - found.inside > (
            options.peak_memory or peak
        )
        if is_high and is_first_run and (not is_outside or history.is_first_on_the_device):
            if self._is_first_report((history, messages.FIRST_STEP)):
                self._log(batch, batch.calls, found._replace(why_not=messages.FIRST_STEP))
            return
        if peak > history.measured.get(batch.kind, 0) or batch.is_replanned or found.is_new:
            self._log(batch, batch.calls, found)
        history.measured[batch.kind] = max(peak, history.measured.get(batch.kind, 0))
        if is_over and options.on_miss == "error":  # The next such step must raise too.
            del history.measured[batch.kind]
        is_over_in_all = found.with_gradients > (options.peak_memory or math.inf)
        if is_over_in_all and not is_over and self._is_first_report((history, "accumulating")):
            logger.warning("%s: %s", batch.name, messages.over_with_gradients(found.with_gradients))
        must_report = peak > history.reported_peak or options.on_miss == "error"
        if not is_over or not (must_report or history.has_missed):
            return
        message = messages.measured_over(peak, found.inside, options.peak_memory or 0)
        if fresh := [
            each for each in graph_ids(batch.calls) if self._is_first_report(("miss", each))
        ]:
            log_doubt(batch.name, options, self._device.place, fresh, message)
        if must_report:
            history.reported_peak, history.has_missed = _REPORT_AGAIN_RATIO * peak, True
            history.to_measure = max(history.to_measure, found.inside is None)
            complain(
                options if may_raise else replace(options, on_miss="warn"), batch.name, message
            )

    def not_measured(self, batch: MicroBatch, calls: Sequence[GraphCall], why: str | None) -> None:
        """Log why a micro-batch was not measured, once for each reason."""
        if self._is_first_report((batch.history, why)):
            self._log(batch, calls, Measured(None, why_not=f"Not measured: {why}."))

    def not_followed(self, table: PlanTable, why: str) -> None:
        """Log once why a graph's calls bypass the controller and so are not measured."""
        if self._is_first_report((table.runners[0].graph_id, why)):
            row = step_row(table.name, table.options, self._device.place, None)
            row |= {"graph_ids": [table.runners[0].graph_id], "note": f"Not measured: {why}."}
            self._measured_steps.add(table.options.log_dir, row, is_urgent=True)

    def _log(self, batch: MicroBatch, calls: Sequence[GraphCall], found: Measured) -> None:
        (peak, inside, note, *_), limit, first = found, batch.options.peak_memory, calls[0].table
        row = step_row(batch.name, batch.options, self._device.place, batch.step_id) | {
            "graph_ids": graph_ids(calls),
            "shapes": _shapes(batch),
            "predicted_peak_bytes": first.predicted or None if len(calls) == 1 else None,
            "peak_bytes": peak,
            "earlier_gradient_bytes": None
            if peak is None
            else batch.gradients * (not batch.step_id),
            "calls": len(calls),
            "starts_late": bool(first.trace and first.trace.capture.starts_late),
            "inside_bytes": inside,
            "outside_bytes": None if peak is None or inside is None else peak - inside,
            "fits": None if note or peak is None or limit is None else peak <= limit,
            "note": note,
        }
        self._measured_steps.add(batch.options.log_dir, row, is_urgent=row["fits"] is False)

    def calls(self, batch: MicroBatch) -> None:
        """Log which row each call took, unless all took the same as in the micro-batch before."""
        options = batch.options
        self._batches += not options.device_memory
        taken = batch.shapes, [(x.site, x.row, x.input_was_dropped) for x in batch.calls]
        has_a_choice = options.device_memory or any(len(x.table.runners) > 1 for x in batch.calls)
        if taken == self._logged_rows or not (options.log_dir and has_a_choice) or rank():
            return
        self._logged_rows, step_id = taken, batch.step_id or self._step_id
        shared = {"run_id": run_id(), "step_id": step_id, "model": batch.name}
        for position in range(len(batch.calls)):
            row = shared | {"batch": self._batches} | call_row(batch.calls, position)
            self._calls.add(options.log_dir, row, is_urgent=False)

    def outline(self, batch: MicroBatch) -> None:
        """Log a settled job's outline once, and again if it accumulates or has twice the tokens."""
        shape, options, history = batch.main_shape, batch.options, batch.history
        is_of_use = options.log_dir and batch.has_a_length and len(shape) == 2 and not rank()
        if not (is_of_use and all(x.table.is_block and x.table.trains for x in batch.calls)):
            return
        known = history.outlined.get(batch.accumulates, 0)
        if math.prod(shape) < 2 * known or (not batch.accumulates and True in history.outlined):
            return
        history.outlined[batch.accumulates] = math.prod(shape)
        resident, tables = limit_of(self._device).resident, (x.table for x in batch.calls)
        dtype = next((x.dtype for x in tables if x.dtype), torch.float32)
        row = step_row(batch.name, options, self._device.place, self._step_id)
        row |= outline_row(Problem(batch, batch.calls), shape[0], shape[1], dtype) | {
            "is_estimate": False,
            "device_memory": batch.limit,
            "resident_bytes": batch.resident + resident.coming_state,
            "earlier_gradient_bytes": batch.all_gradients,
            "update_bytes": resident.updating + resident.temporaries,
        }
        append(options.log_dir, {"outlines": [row]})

    def timed(self, batch: MicroBatch, is_steady: bool) -> None:
        """Log a micro-batch's time beside its estimate. Call `calls` first, which numbers it."""
        step_id = batch.step_id or self.step_id_under(batch.options)
        row = step_row(batch.name, batch.options, self._device.place, step_id) | {
            "batch": self._batches,
            "shapes": _shapes(batch),
            "graph_ids": graph_ids(batch.calls),
            "is_steady": is_steady,
            "estimated_seconds": estimated_seconds(batch.calls),
        }
        self._timings.add(batch.options.log_dir, row, batch.start, batch.end)


def _shapes(batch: MicroBatch) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in batch.shapes)


def _measured_over(row: Row) -> str:
    remedy = "Later batches are planned with that in view."
    if not row["graph_ids"] and row["phase"] == EVALUATION:
        remedy = "Give this call a smaller batch or a shorter length."
    if row["phase"] == UPDATE:
        remedy = (
            f"Its temporaries took {format_bytes(row['temporaries_bytes'])}. Use an optimizer that "
            "needs less, such as one with fused=True."
        )
    who = "The optimizer step" if row["phase"] == UPDATE else f"Batch {row['batch']}"
    return (
        f"{row['model']}: {who} was measured at {format_bytes(row['peak_bytes'])}, over "
        f"device_memory {format_bytes(row['device_memory'])}. {remedy}"
    )
