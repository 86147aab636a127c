"""The Fit page: whether a job fits a GPU and how fast it runs, from the log with no compile."""

from __future__ import annotations

import functools
import math
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.config.options import PEAK
from compile_budget.log import Row
from compile_budget.log.plans import newest_first
from compile_budget.log.queries import ceiling, short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import CHECKPOINT, EAGER
from compile_budget.log.snippets import code_for_a_gpu
from compile_budget.step.forecasts import Forecast, Gpu, Outline
from compile_budget.tools.estimate.gpus import GPUS, GpuSpec
from compile_budget.units import format_bytes

from . import address, fit_charts, pickers, widgets
from .tables import Column, unit_for

# This is far above any real batch size or length, so it only refuses a slip of the keyboard.
_LARGEST_TYPED = 1 << 24
# The axis is logarithmic, so shorter sequences would take room from those that strain memory.
_SHORTEST_LENGTH_DRAWN = 256


def show(log: Log) -> None:
    """Draw the Fit page for the job, GPU, batch size and length that the reader picks."""
    # A run that has been logged again since has only its newest row.
    rows = newest_first(
        {x["step_id"]: x for x in newest_first(log.rows("outlines"))[::-1]}.values()
    )
    if not rows:
        st.info(
            "This page needs an estimate, or a run of a sequence model under device_memory. "
            "This command adds one, and it appears here by itself:"
        )
        widgets.show_command(log, "estimate hf:Qwen/Qwen3-8B --lora 16 --card RTX-4090")
        return
    st.subheader("Will it fit, and how fast?", anchor=False)
    outline = _pick_job(rows)
    gpu, solver, batch_size, length = _ask(outline)
    try:
        found = outline.forecast(gpu, solver, batch_size, length)
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError):
        st.error("This job's row in the table outlines is damaged. Estimate it again.")
        return
    # The curves reach as far as the first solver, which is `peak` if the job has it.
    shown = (solver, CHECKPOINT, outline.solvers[0])
    longest = {x: _longest(outline, gpu, x, batch_size) for x in shown}
    _show_verdict(outline, gpu, found, longest[solver], longest[CHECKPOINT])
    left, right = st.columns(2, gap="medium")
    with left:
        st.subheader("Speed against length", anchor=False)
        curves = _curves(outline, gpu, batch_size, max(longest.values()))
        if len(curves):
            widgets.chart(fit_charts.speed_against_length(curves, length))
        st.caption("A line ends where its solver no longer fits. The dashed line is your length.")
    with right:
        st.subheader("What each layer does", anchor=False)
        layers = pd.DataFrame(found.layers)
        unit = unit_for([*layers["kept_bytes"], *layers["host_bytes"]])
        layers = layers.assign(
            size=layers["kept_bytes"].clip(lower=0) / unit.bytes,
            host=layers["host_bytes"] / unit.bytes,
            recomputed=100 * layers["recomputed_share"],
        )
        widgets.chart(fit_charts.layers(layers.reset_index(), unit))
    columns = {"module": Column("Module"), "does": Column("It")}
    columns |= {"size": Column(f"Kept, {unit.name}", "%.2f")}
    columns |= {"host": Column(f"On the host, {unit.name}", "%.2f")}
    columns |= {
        "recomputed": Column("FLOPs recomputed", "%.0f%%"),
        "reason": Column("Why", None, 640),
    }
    widgets.table(layers, columns, 300)
    if found.fits:
        is_whole_gpu = any(gpu.limit == x.limit for x in GPUS)
        limit = None if is_whole_gpu else gpu.limit
        st.code(code_for_a_gpu(solver, gpu.host_memory, limit), wrap_lines=True)


@functools.lru_cache(16)
def _outline(**row: Any) -> Outline:
    """Return the same object for the same row, so that what is computed from it can be cached."""
    return Outline.of(row)


def _pick_job(rows: list[Row]) -> Outline:
    def label(row: Row) -> str:
        source = "estimated" if row["is_estimate"] else f"run on {row['device']}"
        return f"{row['model']} · {source} · {row['created']:%Y-%m-%d %H:%M:%S} UTC"

    options = [(label(row), row["step_id"]) for row in rows]
    own = (place for place, row in enumerate(rows) if row["model"] == address.value("model"))
    clears = ["gpu", "batch", "length", "host", "solver"]
    return _outline(**rows[pickers.pick(st, "Job", "job", options, next(own, 0), clears, None)])


def _pick_gpu(place: Any, row: Row) -> tuple[GpuSpec, int]:
    """Return the GPU whose rates count, and the limit. At first, that is the job's own."""
    own = row["device_memory"]
    usual = min(GPUS, key=lambda x: (x.name != row["card"], abs(x.limit - own)))
    choices = [(x, x.limit) for x in GPUS]
    options = [(f"{x.name}, {x.mib / 1024:.0f} GiB", x.name) for x in GPUS]
    if own != usual.limit:
        choices.insert(0, (usual, own))
        options.insert(0, (f"Its limit, {format_bytes(own)}, at {usual.name} speed", "own"))
    return choices[pickers.pick(place, "GPU", "gpu", options, choices.index((usual, own)))]


def _ask(outline: Outline) -> tuple[Gpu, str, int, int]:
    """Draw the page's inputs, and return the GPU, the solver, the batch size and the length."""
    places, row = st.columns([3, 2, 2, 2, 2]), outline.row
    picked, limit = _pick_gpu(places[0], row)
    batch_size = pickers.ask_number(
        places[1], "Batch size", "batch", row["batch_size"], _LARGEST_TYPED
    )
    most = row["most_positions"] or _LARGEST_TYPED
    length = pickers.ask_number(places[2], "Length", "length", row["length"], most)
    given = row["host_memory"] or 0
    host = pickers.ask_size(
        places[3], "Host memory", "host", 0, "GiB", placeholder=format_bytes(given)
    )
    solvers = sorted(outline.solvers, key=lambda x: x != PEAK)
    solver = solvers[
        pickers.pick(places[4], "Solver", "solver", [(short_name(x), x) for x in solvers])
    ]
    if row["dtype"] == "bfloat16" and not picked.has_bfloat16:
        st.warning("This GPU has no bfloat16. The figures are for float16 in its place.")
    host = given if host is None else host
    if host and solver != PEAK:
        st.warning("Only the peak solver uses host memory, so it is left out.")
    return Gpu(limit, picked.rates, host), solver, batch_size, length


def _show_verdict(
    outline: Outline, gpu: Gpu, found: Forecast, longest: int, checkpointed: int
) -> None:
    """Show whether the job fits, its speed, and the longest sequences that would fit."""
    verdict, speed, share, most = st.columns(4)
    plain: Any = {"delta_color": "off", "delta_arrow": "off"}
    peak = f"{ceiling(found.peak_bytes)} of {format_bytes(found.usable_bytes)} usable"
    verdict.metric("The whole device", "Fits" if found.fits else "Does not fit", peak, **plain)
    if found.fits:
        speed.metric("Estimated tokens/s", f"{float(f'{found.tokens_per_second:.2g}'):,.0f}")
        share.metric("FLOPs recomputed", f"{found.recomputed_share:.0%}")
    most.metric("Longest sequence", f"{longest:,}", f"{checkpointed:,} with checkpointing", **plain)
    row = outline.row
    notes = [
        f"That counts {format_bytes(row['resident_bytes'])} of weights, optimizer state and other "
        f"tensors, the gradients and all activations. The limit is {format_bytes(gpu.limit)}, "
        "without the CUDA context, and a part of it is left for the allocator's gaps.",
        "Nothing here is measured, and speeds come from the GPU's published rates.",
        "Lengths err on the short side, more so far from those that the job was logged with.",
    ]
    if not row["most_positions"]:
        notes.append("They are what memory allows, and the model itself may accept less.")
    if not found.fits:
        notes.insert(0, "Try a shorter length, a smaller batch, host memory or a larger GPU.")
    st.caption(" ".join(notes))


@functools.lru_cache(256)
def _longest(outline: Outline, gpu: Gpu, solver: str, batch_size: int) -> int:
    return outline.longest(gpu, solver, batch_size)


@functools.lru_cache(16)
def _curves(outline: Outline, gpu: Gpu, batch_size: int, longest: int) -> pd.DataFrame:
    """Return each solver's speed at the powers of two, and at the longest length that it fits."""
    powers = range(int(math.log2(min(_SHORTEST_LENGTH_DRAWN, longest or 1))), longest.bit_length())
    points = []
    for solver in (*outline.solvers, CHECKPOINT, EAGER):
        fitting = 0
        for wanted in sorted({*(1 << power for power in powers), longest} - {0}):
            length, found = wanted, outline.forecast(gpu, solver, batch_size, wanted)
            if not found.fits:
                length = outline.longest_between(gpu, solver, batch_size, fitting, wanted)
                if length == fitting:
                    break
                found = outline.forecast(gpu, solver, batch_size, length)
            figures = found.tokens_per_second, found.recomputed_share
            points.append((short_name(solver), length, *figures, True))
            if (fitting := length) < wanted:
                break
    return pd.DataFrame(points, columns=["solver", "length", "speed", "recomputed", "fits"])
