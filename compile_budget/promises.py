"""Say so, and log it, whenever a `peak_memory` may not hold for the whole step."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget import messages
from compile_budget.aot.records import step_row
from compile_budget.aot.watch import Watch
from compile_budget.errors import BudgetError
from compile_budget.log.writer import append, new_id
from compile_budget.options import Options

logger = logging.getLogger(__name__)
_told: WeakIdKeyDictionary = WeakIdKeyDictionary()


def complain(options: Options, name: str, message: str) -> None:
    if options.on_miss == "error":
        raise BudgetError(f"{name}: {message}")
    logger.warning("%s: %s", name, message)


def is_news(owners: Sequence[object], topic: object) -> bool:
    """True once for a model, however many graphs it has."""
    told = [_told.setdefault(owner, []) for owner in owners]
    was_told = any(topic in each for each in told)
    for each in told:
        each += [] if topic in each else [topic]
    return not was_told


@dataclass(frozen=True)
class Promise:
    """One graph's limit, as it is kept or broken at run time."""

    name: str
    options: Options
    device: torch.device

    def outgrown(self, watch: Watch, planned: int, size: int) -> None:
        self._broken("size", [watch], messages.outgrown(planned, size, watch.step_id is not None))

    def crowded(self, watches: Sequence[Watch]) -> None:
        is_planned = any(watch.step_id is not None for watch in watches)
        self._broken("graphs", watches, messages.OTHER_STEP if is_planned else messages.SEVERAL)

    def _broken(self, kind: str, watches: Sequence[Watch], message: str) -> None:
        fresh = [watch for watch in watches if kind not in watch.told]
        for watch in fresh:
            watch.told.add(kind)
        if fresh:
            row = step_row(self.name, self.options, self.device, new_id())
            row |= {"fits": False, "graph_ids": [w.graph_id for w in fresh], "note": message}
            append(self.options.log_dir, {"steps": [row]})
        if len(fresh) == len(watches) or self.options.on_miss == "error":
            complain(self.options, self.name, message)
