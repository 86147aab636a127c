"""What the user is told, and what is logged, under `device_memory`."""

from __future__ import annotations

import logging
from collections import defaultdict
from pathlib import Path

from compile_budget.config.options import Options
from compile_budget.device.protocol import Device
from compile_budget.diagnostics.records import Record, step_row
from compile_budget.diagnostics.reporting import complain
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.lap import Lap, Need
from compile_budget.governor.limits import Limits
from compile_budget.governor.shortfall import (
    Shortfall,
    main_shape,
    message_of,
    parts_of,
    remedies_for,
)
from compile_budget.log import Batches, Row, append, new_id
from compile_budget.units import format_bytes

logger = logging.getLogger(__name__)
TRAINING, EVALUATION, UPDATE = "training", "evaluation", "optimizer"
_NEWS = 1.1  # A need that is this much higher than the one that was told of is told again.


class Journal:
    def __init__(self, device: Device, holdings: Holdings, limits: Limits) -> None:
        self._device, self._holdings, self._limits = device, holdings, limits
        self.step_id = new_id()
        self._records: dict[Path | None, Record] = defaultdict(lambda: defaultdict(list))
        self._rows = Batches("device_steps", rows_at_once=1)
        self._batches = self._told_need = self._told_peak = 0
        self._told: set[str] = set()
        self._unlogged: list[str] = []

    def add(self, options: Options, record: Record) -> None:
        """A lap's compiles share their files. Other ranks' plans are much like the first's."""
        for table, rows in record.items():
            is_first_rank = not any(row.get("rank") for each in record.values() for row in each[:1])
            self._records[options.log_dir][table] += rows if is_first_rank else []

    def flush(self) -> None:
        self._flush_records()
        self._rows.flush()

    def _flush_records(self) -> None:
        while self._records:
            log_dir, tables = self._records.popitem()
            # A graph that is listed has all its details.
            in_order = sorted(tables, key=("graphs", "evaluations").__contains__)
            append(log_dir, {table: tables[table] for table in in_order})

    def say_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._unlogged.append(message)
            logger.warning("%s", message)

    def was_told(self, options: Options, need: Need) -> bool:
        return options.on_miss != "error" and sum(need) <= _NEWS * self._told_need

    def fall_short(self, name: str, options: Options, lap: Lap, shortfall: Shortfall) -> None:
        self._told_need, limit = sum(shortfall.need), self._limits.of(options)
        phase = (
            UPDATE
            if not shortfall.use
            else TRAINING
            if shortfall.use.part.outlook.trains
            else EVALUATION
        )
        parts = parts_of(self._holdings, shortfall.resident, shortfall.need)
        total = sum(parts.values())
        enough = total - sum(shortfall.need) + shortfall.enough + lap.resident - shortfall.resident
        enough += 2 * self._device.unusable_bytes(shortfall.enough) + enough // 100
        gaps = self._device.least_unusable_bytes(sum(shortfall.need)) if shortfall.use else 0
        excess = total + gaps + lap.resident - shortfall.resident - limit
        can_use_the_host = self._device.link is not None and not options.host_memory
        remedies = [*remedies_for(shortfall, excess, self._holdings, can_use_the_host)]
        message = message_of(
            shortfall, parts | ({"gaps": gaps} if gaps else {}), limit, enough, remedies
        )
        row = self._row(name, options, lap, phase, parts) | {"fits": False, "note": message}
        self._told_peak = max(self._told_peak, int(_NEWS * total))
        self._rows.add(options.log_dir, row, is_urgent=True)
        self.flush()
        complain(options, name, message)

    def lap_ended(self, lap: Lap, peak: int | None) -> None:
        first = lap.first
        self._batches += 1
        self._flush_records()
        why_blind = lap.recording and lap.recording.why_blind
        if why_blind:
            self.say_once(
                f"{first.name}: What the step allocates outside its compiled graphs could not be "
                f"measured, as {why_blind}. Until it can, half of the room is left for that."
            )
        if peak is None and not lap.is_replanned:
            return
        phase = TRAINING if lap.first_node else EVALUATION
        parts = parts_of(self._holdings, lap.resident, lap.need)
        row = self._row(first.name, first.options, lap, phase, parts)
        row |= {"note": f"Not measured: {why_blind}." if why_blind else None}
        self._add_measured(first.options, row, peak)
        is_notable = lap.first_node or any(
            x.part.outlook.own.plan.tilings for x in lap.uses.values()
        )
        if lap.is_replanned and is_notable and not row["rank"]:
            logger.info("%s", _summary(row, lap))

    def updated(self, lap: Lap, peak: int, temporaries: int) -> None:
        holdings, first = self._holdings, lap.first
        need = Need(holdings.gradients(), 0, temporaries)
        resident = peak - sum(need)
        row = self._row(first.name, first.options, lap, UPDATE, parts_of(holdings, resident, need))
        self._add_measured(first.options, row | {"replanned": False, "graph_ids": []}, peak)

    def _add_measured(self, options: Options, row: Row, peak: int | None) -> None:
        limit = row["device_memory"]
        row |= {"peak_bytes": peak, "fits": None if peak is None else peak <= limit}
        if peak is not None and peak > max(limit, self._told_peak):
            self._told_peak = int(_NEWS * peak)
            row["warnings"].append(_measured_over(row))
            logger.warning("%s", row["warnings"][-1])
        self._rows.add(options.log_dir, row, is_urgent=row["fits"] is False)

    def _row(self, name: str, options: Options, lap: Lap, phase: str, parts: dict[str, int]) -> Row:
        row = step_row(name, options, self._device.place, self.step_id)
        parts = _with_temporaries(parts, lap, phase)
        row |= {f"{part}_bytes": size for part, size in parts.items()}
        warnings, self._unlogged = self._unlogged, []
        return row | {
            "warnings": warnings,
            "batch": self._batches,
            "phase": phase,
            "shapes": ", ".join("x".join(map(str, shape)) for shape in lap.shapes),
            "graph_ids": [use.part.graph_id for use in lap.uses.values()],
            "replanned": lap.is_replanned,
            "device_memory": self._limits.of(options),
            "device_bytes": self._device.total_bytes(),
            "predicted_peak_bytes": sum(parts.values()),
        }


def _with_temporaries(parts: dict[str, int], lap: Lap, phase: str) -> dict[str, int]:
    """Those of the graph with the highest peak, or else the optimizer's."""
    if phase == UPDATE or not lap.uses:
        return parts | {"temporaries": parts["outside"], "outside": 0}
    use = max(lap.uses.values(), key=lambda each: each.footprint.peak)
    size = min(int(use.part.temporaries_share * use.footprint.peak), parts["activations"])
    return parts | {"temporaries": size, "activations": parts["activations"] - size}


def _summary(row: Row, lap: Lap) -> str:
    parts = [use.part for use in lap.uses.values()]
    extra = sum(part.outlook.extra_seconds for part in parts)
    share = extra / (sum(part.seconds for part in parts) - extra or 1)
    kind = "a lean plan" if max(parts, key=lambda part: part.seconds).is_lean else "a new plan"
    shape = "x".join(map(str, main_shape(lap.shapes)))
    figure = "predicted" if row["peak_bytes"] is None else "measured"
    return (
        f"{row['model']}: {kind} for {row['phase']}{shape and ' on '}{shape}: "
        f"{figure} peak {format_bytes(row['peak_bytes'] or row['predicted_peak_bytes'])} of "
        f"device_memory {format_bytes(row['device_memory'])}, estimated extra time {share:.0%}"
    )


def _measured_over(row: Row) -> str:
    remedy = "Later batches are planned with that in view."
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
