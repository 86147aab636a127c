"""Build the plan table of a head with a cross-entropy loss, with a row for each tile height."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compile_budget.codegen.bodies import CompiledBody
from compile_budget.codegen.compilers import inductor_settings, require_cpp_compiler
from compile_budget.compat.private import inductor_config
from compile_budget.config.options import Options
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Device
from compile_budget.ir.formulas import Size
from compile_budget.ir.tiles import CPU_ACCUMULATION_CHUNKS, Operand, bounds_of
from compile_budget.planning.footprint import Footprint
from compile_budget.runtime.cross_entropy import (
    ROW_MULTIPLE,
    Keeps,
    Loss,
    LossTiling,
    TiledLoss,
    padded,
    total_dtype,
)
from compile_budget.step.plan_table import HEAD, TILES, PlanTable, Runner
from compile_budget.verify.prediction import Caller, Work

# The tokens in a tile, the most first. Above the tallest, a matmul runs no faster.
_TILE_HEIGHTS = tuple(ROW_MULTIPLE << power for power in reversed(range(10)))
# Inductor chooses how to split a reduction by the sizes that it first sees, so the tile is compiled
# for a typical height, whichever runs first.
_COMPILED_TILE_HEIGHT = 1024
_PASSES_OVER_LOGITS = 6  # one for each of the three matmuls, and three for the loss
# A rough overhead, which makes fewer and taller tiles win where memory allows.
_SECONDS_PER_TILE = 2e-4
_BOOKKEEPING_BYTES_PER_ROW = 48  # for a token's position and place, label, scale and loss


class Operands(NamedTuple):
    """The shapes and dtypes of a head's tensors, and which of them need gradients."""

    width: int
    classes: int
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    learns_the_input: bool
    learns_the_weight: bool
    learns_the_bias: bool

    @property
    def trains(self) -> bool:
        return self.learns_the_input or self.learns_the_weight or self.learns_the_bias


def loss_table(
    name: str, loss: Loss, operands: Operands, size: Size, options: Options, device: Device
) -> PlanTable:
    """Compile the loss of one tile, and return a table that needs no further compile."""
    tile: Any = loss.of_a_tile
    if options.compiler == "inductor":
        tile = _compiled(loss, operands.classes, options, device)
        is_ever_late = loss.has_float16 or operands.learns_the_weight or operands.learns_the_bias
        for has_a_scale in {operands.trains, operands.trains and not is_ever_late}:
            tile.prepare(has_a_scale)
    tiled = TiledLoss(loss, tile)
    row_bytes = operands.classes * loss.dtype.itemsize
    if options.compiler != "inductor" or device.is_host:  # Triton keeps a row in registers.
        row_bytes += _scratch_of_a_row(tiled, operands, device)
    return table_of_tiles(name, tiled, operands, row_bytes, size, options, device)


def table_of_tiles(
    name: str,
    tiled: TiledLoss,
    operands: Operands,
    row_bytes: int,
    size: Size,
    options: Options,
    device: Device,
) -> PlanTable:
    """Return a table with a row for each way to tile the loss, without compiling anything.

    `row_bytes` is the memory that one token's logits and loss take.
    """
    loss = tiled.loss
    table = PlanTable(name, HEAD, (loss, operands), options, device, is_block=True)
    table.trains, table.is_pure = operands.trains, True
    weight_bytes = operands.width * operands.classes * operands.weight_dtype.itemsize
    table.gradient_bytes = weight_bytes * operands.learns_the_weight
    # Only the weight's gradient is too large to keep. The first row keeps what eager does.
    others = (Keeps.LOGITS, Keeps.NOTHING) if operands.learns_the_weight else ()
    tilings = [LossTiling(height, keeps) for keeps in others for height in _TILE_HEIGHTS[::3]]
    for tiling in (*tilings, *(LossTiling(height, Keeps.GRADIENTS) for height in _TILE_HEIGHTS)):
        estimate = _LossEstimate(loss, operands, tiling, row_bytes, size.elements, device)
        table.add(Runner(estimate, functools.partial(tiled, tiling), name=TILES, has_run=True))
    return table


@dataclass(frozen=True)
class _LossTile:
    """`Loss.of_a_tile` in the form that `CompiledBody` compiles."""

    loss: Loss
    operands: tuple[Operand, ...]
    scalars: int = 0

    def __call__(self, values: list[Any]) -> list[torch.Tensor]:
        return self.loss.of_a_tile(*values[1:])


class _CompiledTile:
    """The compiled loss of one tile, which is called like `Loss.of_a_tile`."""

    def __init__(self, bodies: Sequence[CompiledBody]) -> None:
        self._bodies = bodies  # without and with a scale

    def prepare(self, has_a_scale: bool) -> None:
        self._bodies[has_a_scale].code_for([_COMPILED_TILE_HEIGHT])

    def __call__(self, logits: Any, labels: Any, *scale: Any) -> Sequence[torch.Tensor]:
        return self._bodies[len(scale)]([len(logits), logits, labels, *scale])


def _compiled(loss: Loss, classes: int, options: Options, device: Device) -> _CompiledTile:
    settings, place = inductor_settings(options), device.place
    if device.is_host:
        with inductor_config.patch(settings):
            require_cpp_compiler()
    operands = (
        Operand(Layout((classes,), (1,), loss.dtype, place), has_rows=True),
        Operand(Layout((), (), torch.long, place), has_rows=True),
        Operand(Layout((), (), loss.wide_dtype, place), has_rows=True),
    )
    return _CompiledTile(
        [CompiledBody(_LossTile(loss, x), settings) for x in (operands[:2], operands)]
    )


def _scratch_of_a_row(tiled: TiledLoss, operands: Operands, device: Device) -> int:
    """Measure the scratch memory that the loss takes for one token."""
    loss, zeros = tiled.loss, functools.partial(torch.zeros, device=device.place)
    logits = zeros(ROW_MULTIPLE, operands.classes, dtype=loss.dtype)
    given = (
        logits,
        zeros(ROW_MULTIPLE, dtype=torch.long),
        zeros(ROW_MULTIPLE, dtype=loss.wide_dtype),
    )
    taken = device.bytes_allocated_by(lambda: tiled.tile(*given[: 2 + operands.trains]))
    return math.ceil(taken.bytes / ROW_MULTIPLE)


@dataclass(frozen=True)
class _LossEstimate:
    """The memory and work of the loss in one tiling.

    It assumes that no label is ignored, since the next batch may ignore none.
    """

    loss: Loss
    operands: Operands
    tiling: LossTiling
    row_bytes: int  # of the logits and their loss
    elements: int  # of the first call's input
    device: Device

    def _tiles(self, elements: int) -> tuple[int, int]:
        """Return the number of tiles and the height of the tallest."""
        bounds = bounds_of(padded(elements // self.operands.width), self.tiling.most_rows)
        return len(bounds), bounds[0][1]

    @property
    def _may_run_again(self) -> bool:
        """Return whether the backward must recompute the gradients if tokens' weights differ."""
        operands = self.operands
        has_sums = operands.learns_the_weight or operands.learns_the_bias
        return operands.trains and self.loss.is_by_row and (has_sums or self.loss.has_float16)

    @property
    def work(self) -> Work:
        operands, rates, itemsize = self.operands, self.device.rates, self.loss.dtype.itemsize
        matmuls = 1 + operands.learns_the_input + operands.learns_the_weight
        flops, rows = 2 * self.elements * operands.classes, self.elements / operands.width
        total = total_dtype(operands.weight_dtype, self._tiles(self.elements)[0])
        for_a_tile = matmuls * itemsize + 2 * total.itemsize * operands.learns_the_weight
        tiles = rows / self.tiling.most_rows  # Not rounded, as the time is scaled to other sizes.
        moved = _PASSES_OVER_LOGITS * rows * itemsize + tiles * operands.width * for_a_tile
        keeps, weight_bytes = self.tiling.keeps, operands.width * operands.weight_dtype.itemsize
        again = flops * (keeps is Keeps.NOTHING)
        # It is counted in full, but priced at half, so that equal weights still gain from this row.
        maybe = flops * (keeps is Keeps.GRADIENTS and self._may_run_again)
        # Either the gradient is scaled, or the loss is computed a second time.
        moved += 2 * (
            weight_bytes * operands.learns_the_weight
            if keeps is Keeps.GRADIENTS
            else rows * itemsize
        )
        speedup = self.device.speedup("mm", self.loss.dtype)
        seconds = rates.kernel_seconds(
            matmuls * flops + again + maybe / 2, moved * operands.classes, speedup
        )
        seconds += rows * operands.classes * 2 * rates.transcendental_weight / rates.elements
        # The C library maps a large block anew for each tile.
        each = _SECONDS_PER_TILE + rates.allocation_seconds(self.tiling.most_rows * self.row_bytes)
        return Work(self.elements, seconds + tiles * each, 0, matmuls * flops, again + maybe, 0)

    def footprint(self, size: Size, caller: Caller, is_replanned: bool = False) -> Footprint:
        operands, dtype = self.operands, self.loss.dtype
        (tiles, height), weight = self._tiles(size.elements), operands.width * operands.classes
        total, own = total_dtype(operands.weight_dtype, tiles), operands.weight_dtype
        of_weight = weight * operands.learns_the_weight
        of_input = size.elements * operands.input_dtype.itemsize * operands.learns_the_input
        lists = size.elements // operands.width * _BOOKKEEPING_BYTES_PER_ROW + 16 * operands.classes
        adding = self._allocated(of_input, lists, of_weight * total.itemsize)
        in_a_tile = self._allocated(
            height * self.row_bytes,
            *[height * operands.width * max(dtype.itemsize, operands.input_dtype.itemsize)] * 3,
            weight * dtype.itemsize * (own != dtype),
            of_weight
            * (dtype.itemsize + total.itemsize)
            // CPU_ACCUMULATION_CHUNKS
            * (total != dtype),
        )
        peak = adding + max(in_a_tile, self._allocated(of_weight * own.itemsize * (total != own)))
        if self.tiling.keeps is not Keeps.GRADIENTS:
            of_a_tile = height * operands.classes * dtype.itemsize
            logits = tiles * self._allocated(of_a_tile) * (self.tiling.keeps is Keeps.LOGITS)
            kept, others = logits + self._allocated(lists), max(logits - of_a_tile, 0)
            return Footprint(kept, kept + in_a_tile, peak + others, peak + others)
        kept = self._allocated(of_input, lists, of_weight * own.itemsize) * operands.trains
        is_late = self._may_run_again or (self.loss.has_float16 and operands.trains)
        backward = peak if is_late else kept
        return Footprint(kept, peak, backward, backward)

    def _allocated(self, *sizes: int) -> int:
        return sum(self.device.rounded(x) + self.device.slack(x) for x in sizes if x)
