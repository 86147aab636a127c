"""Fit the cost model's rates to the times of the kernels and fused runs in real steps."""

import argparse
import difflib
import itertools
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from scipy.optimize import nnls

from benchmarks import results
from benchmarks.frontier import load
from benchmarks.kernels import build_on_first_call
from compile_budget.backend import Backend
from compile_budget.config.options import resolve
from compile_budget.ir.nodes import op_name
from compile_budget.partition.choice import Choice
from compile_budget.pipeline.plain import choose
from compile_budget.planning.costs import CPU
from compile_budget.planning.simulator import Simulator
from compile_budget.scratch.workspace import MAX_PLANNING_TRIAL_BYTES
from compile_budget.state import state
from compile_budget.tools.bench.compiling import compiled
from compile_budget.tools.bench.measure import interleaved_seconds
from compile_budget.translate.translation import Translation

FITTED, HELD_OUT = ("llama", "vit", "resnet", "unet"), ("whisper",)
BUDGET, STEPS = 0.4, 7
RATES = ("flops", "bytes", "elements", "transcendentals")


class Slots(NamedTuple):
    parts: np.ndarray  # for each slot, the seconds that the model puts down to each of `RATES`
    measured: np.ndarray


def parts_of(choice: Choice) -> np.ndarray:
    """The model is linear, so a part is what a slot gains when that alone takes twice as long."""
    joint, device = choice.translation.joint, choice.translation.device
    saved, _ = joint.cut(bans=2)

    def gain(**changed: float) -> np.ndarray:
        with mock.patch.dict(state.rates, {device.label: replace(CPU, **changed)}):
            graph = Translation(joint, True, saved, MAX_PLANNING_TRIAL_BYTES).graph
        plan = Simulator(graph).run(choice.plan.drops())
        return np.subtract(plan.slot_seconds, choice.plan.slot_seconds)

    flops, moved, elements = (gain(**{x: getattr(CPU, x) / 2}) for x in RATES[:3])
    hard = gain(transcendental_weight=2 * CPU.transcendental_weight)
    return np.transpose([flops, moved, elements - hard, hard])


def _family(name: str) -> str:
    """Inductor turns some of one into the other."""
    return name.rpartition("::")[2].replace("addmm", "mm")


def _kernel_calls(step: Any, families: set[str]) -> list[Any]:
    def is_kernel(event: Any) -> bool:
        return _family(event.name) in families

    def is_inside_one(event: Any) -> bool:
        return bool(parent := event.cpu_parent) and (is_kernel(parent) or is_inside_one(parent))

    with torch.profiler.profile() as profile:
        step()
    return [event for event in profile.events() if is_kernel(event) and not is_inside_one(event)]


def timed_slots(choice: Choice, parts: np.ndarray, step: Any) -> Slots:
    """A fused run takes the time between the kernels around it. Loops over tiles are left out."""
    plan, schedule = choice.plan, choice.plan.schedule
    kernels = {
        slot: _family(op_name(node))
        for slot, first in enumerate(schedule.slot_first_step[:-1])
        if plan.graph.is_kernel[schedule.steps[first]]
        and (node := choice.translation.node_in(plan, slot))
    }
    runs = [_kernel_calls(step, {*kernels.values()}) for _ in range(STEPS)]
    edges = [[(x.time_range.start, x.time_range.end) for x in run] for run in runs]
    lengths = np.median(np.diff(np.reshape(edges, (STEPS, -1))), 0) / 1e6
    slots, called = [*kernels], [_family(event.name) for event in runs[0]]
    matcher = difflib.SequenceMatcher(None, [*kernels.values()], called, autojunk=False)
    seconds = {}
    for planned, seen, count in matcher.get_matching_blocks():
        places = {slots[planned + offset]: seen + offset for offset in range(count)}
        seconds |= {slot: lengths[2 * place] for slot, place in places.items()}
        between = (a for a, b in itertools.pairwise(places) if b == a + 2)
        seconds |= {slot + 1: lengths[2 * places[slot] + 1] for slot in between}
    kept = [slot for slot in seconds if slot not in plan.tilings and slot != plan.boundary_slot]
    return Slots(parts[kept], np.array([seconds[x] for x in kept]))


def slots_of(name: str) -> Slots:
    choices = []

    def noted(*arguments: Any) -> Choice:
        choice = choose(*arguments)
        choices.append((choice, parts_of(choice)))
        return choice

    workload = load(name, None)
    options = resolve({"activation_memory_budget": BUDGET, "log_dir": None})
    forwards = {name: compiled(workload.model, Backend(options, choose=noted))}
    interleaved_seconds(workload, forwards, 2)
    ((choice, parts),) = choices
    return timed_slots(choice, parts, lambda: interleaved_seconds(workload, forwards, 1))


def fitted(models: list[Slots]) -> np.ndarray:
    """How many times longer each part takes than the model says. Each step has the same weight."""
    weights = np.concatenate([(x.measured * x.measured.sum()) ** -0.5 for x in models])
    parts, measured = (np.concatenate(each) for each in zip(*models, strict=True))
    return nnls(parts * weights[:, None], measured * weights)[0]


def error_of(slots: Slots, factors: np.ndarray) -> str:
    """Only ratios shape a plan, so the estimates are first scaled to the step's time."""
    estimated = slots.parts @ factors
    shares = estimated / estimated.sum() - slots.measured / slots.measured.sum()
    return f"{abs(shares).sum():.0%}"


def measure(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    state.rates["cpu"] = CPU
    torch._inductor.config.compile_threads = 1
    torch._functorch.config.enable_autograd_cache = False
    build_on_first_call(by_graph=True)
    models = {name: slots_of(name) for name in (*FITTED, *HELD_OUT)}
    factors = fitted([models[name] for name in FITTED])

    def row(name: str, factors: np.ndarray, errors: dict[str, str]) -> dict[str, str]:
        in_use = (CPU.flops, CPU.bytes, CPU.elements, CPU.elements / CPU.transcendental_weight)
        rates = zip(RATES, in_use / factors / 1e9, strict=True)
        return {"rates": name} | {x: f"{rate:.3g}" for x, rate in rates} | errors

    rows = [
        row(name, each, {model: error_of(slots, each) for model, slots in models.items()})
        for name, each in {"in use": np.ones(len(RATES)), "fitted to this run": factors}.items()
    ]
    results.store("tables", "rates", rows)
