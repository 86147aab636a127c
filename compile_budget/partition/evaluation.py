"""Plan a graph without gradients. It saves nothing, so only tiles can lower its peak."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from compile_budget.capture.joint import without_a_backward
from compile_budget.partition.choice import Request
from compile_budget.passes.interface import Context, Declined, LeftWhole
from compile_budget.passes.tiling.regions import widening_products
from compile_budget.passes.tiling.rewrite import tile_forward
from compile_budget.planning.relaxing import relaxed
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Plan, Simulator
from compile_budget.scratch.workspace import MAX_PLANNING_TRIAL_BYTES
from compile_budget.translate.translation import Translation

# A region under this share of the peak is left whole. Tiles would slow it and free little.
_LEAST_REGION_SHARE_OF_PEAK = 1 / 32


class Evaluation(NamedTuple):
    """The plan of a graph without gradients, which may have regions in tiles."""

    translation: Translation
    plan: Plan
    plain_peak: int  # the peak without tiles
    left_whole: Sequence[LeftWhole]
    is_lowest: bool  # whether no plan has a lower peak

    @property
    def module(self) -> fx.GraphModule:
        return self.translation.joint.module


def evaluation_of(module: fx.GraphModule, request: Request) -> Evaluation | None:
    """Return the plan for this graph, with regions in tiles if the request calls for them.

    Return None if there is no limit to meet and nothing to gain.
    """
    options = request.options
    names = {node.name for node in module.graph.nodes}
    has_regions = not options.is_unbudgeted and widening_products(module.graph, names, 0)
    if not (has_regions or options.peak_memory):
        return None
    whole = _simulated(module, request)
    # A step that calls it was measured with its lowest plan.
    is_in_a_step = request.step_id is not None and not request.is_for_a_table
    is_lowest_memory = request.is_lowest_memory or is_in_a_step or request.retry.peak is not None
    limit = 0 if is_lowest_memory else request.forward_limit
    if not has_regions or whole.plan.peak <= (limit or -1):
        return whole._replace(is_lowest=not has_regions)

    least_bytes = int(whole.plan.peak * _LEAST_REGION_SHARE_OF_PEAK)
    context = Context(whole.translation.fuses, whole.translation.joint, least_bytes, options.code)
    try:
        graph = tile_forward(module.graph, context)
    except Declined:
        return whole._replace(left_whole=[*context.left_whole.values()])
    tiled = _simulated(fx.GraphModule(module, graph), request)
    whole = whole._replace(left_whole=[*context.left_whole.values()])
    if tiled.plan.peak >= whole.plan.peak:
        return whole
    if limit is None:
        gain = whole.plan.peak - tiled.plan.peak
        limit = tiled.plan.peak + int((options.activation_memory_budget or 0) * gain)
    plan = relaxed(tiled.plan, max(limit, tiled.plan.peak) - tiled.plan.memory)
    _set_tiles(tiled.translation, plan)
    is_lowest = limit <= tiled.plan.peak
    return Evaluation(tiled.translation, plan, whole.plan.peak, whole.left_whole, is_lowest)


def _simulated(module: fx.GraphModule, request: Request) -> Evaluation:
    options = request.options
    allowance = min(options.peak_memory or MAX_PLANNING_TRIAL_BYTES, MAX_PLANNING_TRIAL_BYTES)
    translation = Translation(
        without_a_backward(module), options.compiler == "inductor", (), allowance
    )
    plan = plan_saving(Simulator(translation.graph), ())
    return Evaluation(translation, plan, plan.peak, (), True)


def _set_tiles(translation: Translation, plan: Plan) -> None:
    """Write the tile sizes that the plan chose into the FX graph's loops."""
    for slot, tiling in plan.tilings.items():
        translation.node_in(plan, slot).update_arg(1, tiling.most_rows)
    translation.joint.module.recompile()
