"""Forecast memory and speed for any GPU, batch and length from an entry of the log's `outlines`.

`outline.py` writes those entries. This module does not import torch.
"""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compile_budget.config.options import PEAK
from compile_budget.log import Row
from compile_budget.log.schema import CHECKPOINT, EAGER
from compile_budget.planning.costs import Rates
from compile_budget.planning.margins import FORECAST_HEADROOM, HEADROOM, gpu_fragmentation_bytes
from compile_budget.step.choose import NO_COST, Item, Outside, RowCost, Selection, choose
from compile_budget.units import MIB

KEEPS, RECOMPUTES, TILES, OFFLOADS = "keeps", "recomputes", "tiles", "offloads"
# Two lengths, or two peaks, within this ratio count as equal. A forecast can be off by a few per
# cent, so a finer search would only take longer.
_TOLERANCE_RATIO = 1.02
# Where the search for the longest length ends if the model sets no bound. It only has to be more
# than any GPU can train on.
_LONGEST_LENGTH = 1 << 24


class Gpu(NamedTuple):
    """The GPU to forecast for: its memory limit, its speeds, and the host memory it may use."""

    limit: int
    rates: Rates
    host_memory: int = 0


class Layer(NamedTuple):
    """What a forecast chose for one call, and why."""

    module: str
    does: str
    kept_bytes: int  # on the device, with its input
    host_bytes: int
    recomputed_share: float
    reason: str


class Forecast(NamedTuple):
    """The predicted peak and speed of one batch size and length on one GPU."""

    fits: bool
    peak_bytes: int  # of the whole device
    usable_bytes: int  # the limit less the margins, which the peak must not exceed
    tokens_per_second: float
    recomputed_share: float
    layers: list[Layer]


class _OfferedRow(NamedTuple):
    """One row that a kind of block can take, with its cost at the forecast's size."""

    cost: RowCost
    does: str
    flops: float
    repeated_flops: float
    is_eager: bool


@dataclass(frozen=True, eq=False)
class Outline:
    """A logged job's calls and rows, from which forecasts are computed without the model."""

    row: Row
    data: Any  # the parsed JSON of the column `outline`

    @classmethod
    def of(cls, row: Row) -> Outline:
        return cls(row, json.loads(row["outline"]))

    @property
    def solvers(self) -> list[str]:
        named = (row["solver"] for kind in self.data["kinds"] for row in kind["rows"])
        return [*dict.fromkeys(filter(None, named))] or [self.row["solver"]]

    def longest(self, gpu: Gpu, solver: str, batch_size: int) -> int:
        """Return the longest length that fits, or 0."""
        most = self.row["most_positions"] or _LONGEST_LENGTH
        return self.longest_between(gpu, solver, batch_size, 0, most)

    def longest_between(self, gpu: Gpu, solver: str, batch_size: int, low: int, high: int) -> int:
        """Return the longest length up to `high` that fits, given that `low` does."""
        if self.forecast(gpu, solver, batch_size, high).fits:
            return high
        while high > max(_TOLERANCE_RATIO * low, low + 1):
            middle = min(max(round((max(low, 1) * high) ** 0.5), low + 1), high - 1)
            fits = self.forecast(gpu, solver, batch_size, middle).fits
            low, high = (middle, high) if fits else (low, middle)
        return low

    def forecast(self, gpu: Gpu, solver: str, batch_size: int, length: int) -> Forecast:
        """Choose rows for a batch on this GPU, and return the predicted peak and speed.

        `solver` may also be `CHECKPOINT` or `EAGER`, to forecast the job without this backend.
        """
        tokens, row, is_ours = batch_size * length, self.row, solver not in (CHECKPOINT, EAGER)
        gpu = gpu if solver == PEAK else gpu._replace(host_memory=0)
        whole = gpu.limit - row["resident_bytes"] - row["earlier_gradient_bytes"]
        usable = int(FORECAST_HEADROOM * (whole - gpu_fragmentation_bytes(max(whole, 0))))
        room, kinds = int(usable * HEADROOM), range(len(self.data["kinds"]))
        offered = [[*self._offered_rows(kind, gpu, solver, tokens, length)] for kind in kinds]
        found = self._choose(offered, tokens, room, gpu, is_ours)
        if is_ours and found.peak > room:  # Among fewer rows, the search finds lower peaks.
            fewer = [_with_the_lowest_peak(each) for each in offered]
            if (other := self._choose(fewer, tokens, room, gpu, is_ours)).peak < found.peak:
                found, offered = other, fewer
        calls = self.data["calls"]
        taken = [offered[x["kind"]][place] for x, place in zip(calls, found.rows[1:], strict=True)]
        layers = [
            self._layer(place, taken[place], offered[call["kind"]], tokens, found)
            for place, call in enumerate(calls)
        ]
        again = sum(x.recomputed_share * y.flops for x, y in zip(layers, taken, strict=True))
        optimizer_temporaries = row["update_bytes"] - row["earlier_gradient_bytes"]
        return Forecast(
            found.peak <= room and optimizer_temporaries <= usable,
            gpu.limit - whole + max(found.peak, optimizer_temporaries),
            gpu.limit - whole + (room if found.peak >= optimizer_temporaries else usable),
            tokens / (found.seconds + row["moved_bytes"] / gpu.rates.bytes or math.inf),
            again / (sum(x.flops for x in taken) or 1),
            layers,
        )

    def _interpolated(self, samples: Sequence[Any], tokens: int) -> list[int]:
        """Return the figures at this many tokens, on the line between the nearest two samples."""
        known = self.data["tokens"]
        place = min(max(bisect_left(known, tokens), 1), len(known) - 1)
        way = max((tokens - known[place - 1]) / (known[place] - known[place - 1]), 0)
        pairs = zip(samples[place - 1], samples[place], strict=True)
        return [int(low + way * (high - low)) for low, high in pairs]

    def _input_bytes(self, kind: int, tokens: int) -> int:
        return self._interpolated([[x] for x in self.data["kinds"][kind]["input_bytes"]], tokens)[0]

    def _choose(
        self,
        offered: Sequence[Sequence[_OfferedRow]],
        tokens: int,
        room: int,
        gpu: Gpu,
        is_ours: bool,
    ) -> Selection:
        calls, costs = self.data["calls"], [[x.cost for x in own] for own in offered]
        inputs = [self._input_bytes(kind, tokens) for kind in range(len(offered))]
        *outside, gradients = self._interpolated(self.data["start"], tokens)
        items = [Item(NO_COST, Outside(*outside), gradients)]
        for place, call in enumerate(calls):
            *outside, gradients = self._interpolated(call["outside"], tokens)
            given = inputs[call["kind"]] * (call["is_chained"] and 0 < place < len(calls) - 1)
            items.append(Item(costs[call["kind"]], Outside(*outside), gradients, input_bytes=given))
        return choose(items, room, None, gpu.host_memory, may_drop_inputs=is_ours)

    def _offered_rows(
        self, number: int, gpu: Gpu, solver: str, tokens: int, length: int
    ) -> Iterator[_OfferedRow]:
        """Yield the rows of the kind with this number, also checkpointed and offloaded."""
        kind, is_ours = self.data["kinds"][number], solver not in (CHECKPOINT, EAGER)
        rows = [x for x in kind["rows"] if x["solver"] in (None, solver)]
        rows = rows if is_ours else [x for x in rows if x["is_eager"]]
        repeats = sum(call["kind"] == number for call in self.data["calls"]) > 1
        given = self._input_bytes(number, tokens)
        growth = tokens * (1 + kind["attention"] * (length / kind["length"] - 1))
        for row in rows or kind["rows"]:
            kept, forward, backward = self._interpolated(row["bytes"], tokens)
            flops, again, replay = (
                growth * row[x] for x in ("flops", "repeated_flops", "replay_flops")
            )
            seconds = self._seconds(gpu, growth * row["seconds"], flops + again)
            replaying = self._seconds(gpu, growth * row["replay_seconds"], replay)
            does = TILES if row["has_tiles"] else RECOMPUTES if again > 0 else KEEPS
            own = [
                _OfferedRow(
                    RowCost(kept, forward, backward, seconds), does, flops, again, row["is_eager"]
                )
            ]
            if row["can_replay"] and backward and solver != EAGER and (is_ours or repeats):
                cost = own[0].cost.checkpointed(replaying)
                does = TILES if row["has_tiles"] else RECOMPUTES
                own = [
                    *own * is_ours,
                    _OfferedRow(cost, does, flops, again + replay, row["is_eager"]),
                ]
            yield from own
            for each in own if is_ours and gpu.host_memory and row["can_replay"] else ():
                away = each.cost.offloaded(given, gpu.rates, replaying)
                yield each._replace(cost=away, does=OFFLOADS)

    def _seconds(self, gpu: Gpu, seconds: float, flops: float) -> float:
        """Convert a logged time to `gpu`, scaling its compute and its memory traffic apart."""
        row = self.row
        computing = min(flops / row["flops_per_second"], seconds)
        theirs = gpu.rates.flops * gpu.rates.speedup_in(f"torch.{row['dtype']}")
        moving = (seconds - computing) * row["bytes_per_second"] / gpu.rates.bytes
        return float(computing * row["flops_per_second"] / theirs + moving)

    def _layer(
        self,
        place: int,
        taken: _OfferedRow,
        offered: Sequence[_OfferedRow],
        tokens: int,
        found: Selection,
    ) -> Layer:
        call, cost = self.data["calls"][place], taken.cost
        fastest = min(offered, key=lambda x: (x.cost.host > 0, x.cost.seconds)).cost
        more = 1e3 * max(cost.seconds - fastest.seconds, 0)
        reason = "nothing is faster, and it fits" if len(offered) > 1 else "it has no other way"
        if (freed := fastest.kept - cost.kept) > 0:
            reason = (
                f"to fit, it keeps {freed / MIB:,.0f} MiB less than its fastest way, at "
                f"{more * MIB / freed:.2g} ms per MiB"
            )
        elif more > 0:
            reason = f"its own peak would not fit otherwise, which costs {more:.3g} ms"
        is_dropped = place + 1 in found.dropped
        reason += "; its input is made again, as the inputs alone would not fit" * is_dropped
        forward_flops = max((x.repeated_flops for x in offered if x.is_eager), default=0)
        again = taken.repeated_flops + forward_flops * (place + 2 in found.dropped)
        kept = cost.kept + self._input_bytes(call["kind"], tokens) * (not is_dropped)
        return Layer(
            call["module"], taken.does, kept, cost.host, again / (taken.flops or 1), reason
        )


def _with_the_lowest_peak(offered: Sequence[_OfferedRow]) -> list[_OfferedRow]:
    """Return the rows whose peak is near the lowest, leaving out the bytes that a row offloads."""
    peaks = [max(x.cost.forward, x.cost.backward) - x.cost.host for x in offered]
    return [
        x for x, peak in zip(offered, peaks, strict=True) if peak <= _TOLERANCE_RATIO * min(peaks)
    ]
