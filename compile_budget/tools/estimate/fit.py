"""Decide whether a step of a given size fits, from the rows that training would choose for it."""

from __future__ import annotations

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.errors import UsageError
from compile_budget.log import Row
from compile_budget.planning.margins import FORECAST_HEADROOM
from compile_budget.step.micro_batch import GraphCall, History, MicroBatch, Room
from compile_budget.step.outline import outline_row
from compile_budget.step.plan_table import TableRow
from compile_budget.step.problem import Problem, Solution
from compile_budget.tools.estimate.job import META, Job
from compile_budget.tools.estimate.question import LARGEST_BATCH, LONGEST, Question
from compile_budget.tools.estimate.resident import EstimatedResident, resident_of
from compile_budget.tools.estimate.survey import Survey, Surveyor
from compile_budget.tools.estimate.tables import EstimatedTable, Tracer

logger = logging.getLogger(__name__)
OURS, CHECKPOINTING, PLAIN = "the one line", "checkpointing", "plain training"
# The shortest length that is tried, and the step between image sides. If this length does not
# fit, no useful one does.
SHORTEST = 32
# Each kind of block is planned only once. Text is planned at this length or more, so the planner
# also weighs the tiles that long sequences need.
_MIN_PLANNED_LENGTH = 8192
# A search ends once its bounds are within this factor, which is less than the estimates' error.
_MAX_BOUNDS_RATIO = 1.015
# A 4-bit weight is written and read again for the forward, and for the backward.
_PASSES_OVER_DEQUANTIZED = 4


class FitResult(NamedTuple):
    """The estimate for one set-up at one batch size and length."""

    fits: bool
    parts: dict[str, int]  # the bytes at the peak, by what they hold
    recomputed_share: float
    seconds: float  # of a forward and a backward
    rows: dict[str, int]  # how many calls take each row, by the row's name

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class Fitter:
    """An estimator of one job's memory and time at any size.

    Its methods take a `setup`, which is `OURS`, `CHECKPOINTING` or `PLAIN`.
    """

    def __init__(self, job: Job, question: Question) -> None:
        self._job, self._question, self._has_warned = job, question, False
        self._tracer = Tracer(job.workload.model, Options(device_memory=question.limit))
        # A workload's own function builds a model for each size, whose weights may depend on it.
        self._model_facts = functools.lru_cache(2)(self._inspect_model)
        self._survey = functools.cache(self._run_survey)
        if job.is_text and job.length:
            length = min(max(job.length, _MIN_PLANNED_LENGTH), job.most_positions or LONGEST)
            self._fits_at(OURS, length)

    def _fits_at(self, setup: str, length: int) -> bool:
        """Return whether `length` fits.

        A model may fail beyond a certain length, as with a table of positions. That counts as not
        fitting, unless the user asked for that length.
        """
        try:
            return self.at(setup, self._job.batch_size, length).fits
        except UsageError as error:
            if length <= (self._job.length or length):
                raise
            if not self._has_warned:
                reason = str(error).partition("\n")[0]
                logger.warning("The model itself fails at a length of %s. %s", length, reason)
            self._has_warned = True
            return False

    def _inspect_model(
        self, model: nn.Module, optimizer: Any
    ) -> tuple[Surveyor, EstimatedResident]:
        return Surveyor(model, self._tracer), resident_of(model, optimizer, self._question)

    def _run_survey(
        self, batch_size: int | None, length: int | None, has_tiles: bool, accumulates: bool
    ) -> tuple[Survey, EstimatedResident]:
        """Survey a step of this size. Another batch size reuses the traces of the job's own."""
        job, base = self._job, None
        if batch_size != job.batch_size:
            base, _ = self._survey(job.batch_size, length, has_tiles, accumulates)
        is_as_asked = (batch_size, length) == (job.batch_size, job.length)
        workload = job.workload if is_as_asked else job.resized(batch_size, length)
        surveyor, resident = self._model_facts(workload.model, workload.optimizer)
        return surveyor.survey(workload, has_tiles, accumulates, base), resident

    def at(
        self,
        setup: str,
        batch_size: int | None,
        length: int | None,
        resident: EstimatedResident | None = None,
        host_memory: int | None = None,
    ) -> FitResult:
        """Return the estimate for `setup` at this batch size and length.

        `resident` and `host_memory` replace the job's own, to try a remedy. With another
        `resident`, all gradients are taken to exist from the start, which errs high.
        """
        question, device = self._question, device_at(META)
        accumulates = question.accumulate > 1 or resident is not None
        survey, own = self._survey(batch_size, length, setup == OURS, accumulates)
        resident = resident or own
        host = question.host_memory if host_memory is None else host_memory
        options = Options(device_memory=question.limit, host_memory=host * (setup == OURS))
        for call in survey.calls:
            call.table.options = options
            if setup == OURS and isinstance(call.table, EstimatedTable):
                call.table.plan(call.size)
        resident_bytes = resident.weights + resident.optimizer + resident.other + survey.input_bytes
        gradients = resident.gradients * accumulates
        free_bytes = question.limit - resident_bytes - gradients
        history = History()
        history.models[accumulates] = survey.model
        batch = MicroBatch("", options, None, history, (), (), 1, True, True, (), gradients)
        usable = free_bytes - device.unusable_bytes(max(free_bytes, 0))
        batch.room = Room(free_bytes, int(FORECAST_HEADROOM * usable))
        problem = Problem(
            batch, survey.calls, is_hypothetical=True, allows=_row_filter(setup, survey)
        )
        solution = problem.solve(may_drop_inputs=setup == OURS)
        # When it finds no fit, training falls back on the lowest-memory plans alone.
        if setup == OURS and solution.peak > problem.room:
            lowest = replace(problem, allows=lambda _, row: row.runner.is_lowest).solve()
            solution = min(solution, lowest, key=lambda each: each.peak)
        need = solution.need()
        parts = {
            "weights": resident.weights,
            "optimizer": resident.optimizer,
            "gradients": gradients + need.gradients,
            "activations": need.activations,
            "temporaries": need.temporaries + need.outside,
            "other": resident.other + survey.input_bytes,
        }
        update_bytes = resident.gradients + resident.optimizer_temporaries
        if update_bytes > gradients + solution.peak:
            parts |= {
                "gradients": resident.gradients,
                "temporaries": resident.optimizer_temporaries,
            }
            parts["activations"] = 0
        fits = solution.peak <= problem.room and update_bytes <= gradients + batch.room.usable
        seconds = solution.seconds + survey.seconds
        seconds += _PASSES_OVER_DEQUANTIZED * resident.dequantized / device.rates.bytes
        return FitResult(
            fits, parts, _recomputed_share(solution, survey), seconds, _rows_taken(solution)
        )

    def outline(self, longest: int | None) -> Row | None:
        """Return the job's figures for the table `outlines`, or None unless it is of sequences."""
        job, accumulates = self._job, self._question.accumulate > 1
        if not (job.is_text and job.length):
            return None
        # Survey both ends of the range, so that the memory outside the calls is interpolated.
        lengths = {min(x, job.most_positions or x) for x in (SHORTEST, longest or SHORTEST)}
        survey, resident = self._survey(job.batch_size, job.length, True, accumulates)
        others = (self._survey(job.batch_size, x, True, accumulates)[0] for x in lengths)
        history = History()
        history.models[accumulates] = survey.model.joined(x.model for x in others)
        gradients, options = resident.gradients * accumulates, self._tracer.options
        batch = MicroBatch("", options, None, history, (), (), 1, True, True, (), gradients)
        batch_size = job.batch_size or len(job.workload.tensors[0])
        dtype = max(job.workload.model.parameters(), key=torch.numel).dtype
        moved = _PASSES_OVER_DEQUANTIZED * resident.dequantized
        return outline_row(Problem(batch, survey.calls), batch_size, job.length, dtype, moved) | {
            "most_positions": job.most_positions,
            "resident_bytes": resident.weights + resident.optimizer + resident.other,
            "earlier_gradient_bytes": gradients,
            "update_bytes": resident.gradients + resident.optimizer_temporaries,
        }

    def longest(self, setup: str) -> int | None:
        """Return the longest length that fits, 0 if none does, or None if the length is fixed."""
        job = self._job
        if job.length is None or (job.most_positions and not job.is_text):
            return None
        # Text lengths are multiples of 8, as in `tune --max-length`.
        most, step = job.most_positions or LONGEST, 8 if job.is_text else SHORTEST

        def fits(steps: int) -> bool:
            return self._fits_at(setup, steps * step)

        least = math.ceil(min(SHORTEST, most) / step)
        return step * _largest(fits, max(job.length // step, least), least, most // step)

    def largest_batch(self, setup: str) -> int | None:
        """Return the largest batch that fits, 0 if none does, or None if the batch is fixed."""
        job = self._job
        if job.batch_size is None:
            return None
        return _largest(
            lambda x: self.at(setup, x, job.length).fits, job.batch_size, 1, LARGEST_BATCH
        )


def _largest(fits: Callable[[int], bool], first: int, least: int, most: int) -> int:
    """Return about the largest number from `least` to `most` that fits, or 0 if none does."""
    low, high = least, min(first, most)
    if fits(high):
        while True:
            low, high = high, min(4 * high, most)
            if low == most or not fits(high):
                break
    elif not fits(least):
        return 0
    while high > max(low * _MAX_BOUNDS_RATIO, low + 1):
        middle = min(max(round(math.sqrt(low * high)), low + 1), high - 1)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _row_filter(setup: str, survey: Survey) -> Callable[[GraphCall, TableRow], bool] | None:
    """Return a filter for the rows that `setup` may use, or None if it may use all.

    Checkpointing leaves out a block that is called only once, such as a final norm.
    """
    counts = Counter(call.table.label for call in survey.calls)

    def allows(call: GraphCall, row: TableRow) -> bool:
        is_checkpointed = setup == CHECKPOINTING and counts[call.table.label] > 1
        return row.runner.is_eager and row.is_checkpointed == (
            is_checkpointed and call.table.trains
        )

    return None if setup == OURS else allows


def _recomputed_share(solution: Solution, survey: Survey) -> float:
    """Return the FLOPs that are recomputed, as a share of those that the step needs."""
    pairs = zip(solution.calls, solution.rows, strict=True)
    needed = survey.flops + sum(call.flops_in(row)[0] for call, row in pairs if row)
    return solution.repeated_flops / needed if needed else 0.0


def _rows_taken(solution: Solution) -> dict[str, int]:
    names = (row.name + ", on the host" * row.is_offloaded for row in solution.rows if row)
    return dict(Counter(names).most_common())
