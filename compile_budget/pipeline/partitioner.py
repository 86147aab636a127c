"""The partitioner that AOTAutograd calls. It runs the stages from `passes` to `emit`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from compile_budget.capture.joint import Joint, Modules, prepare
from compile_budget.compat.autograd import real_tensors
from compile_budget.diagnostics import messages
from compile_budget.emit.gradient_map import gradient_map_of, separate_gradients, why_one_stage
from compile_budget.emit.writer import Partition, as_pytorch_would, emit, saved_outputs
from compile_budget.ir.nodes import copy_of, module_of
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.planner import Planner
from compile_budget.passes import Notes, rewritten, rules
from compile_budget.passes.interface import Context, Phase
from compile_budget.pipeline.garbage import collecting
from compile_budget.pipeline.plain import is_plain_from_the_start
from compile_budget.verify.prediction import alternatives_of

Choose = Callable[[Planner, Request], Choice]


def partition(
    request: Request, choose: Choose, module: fx.GraphModule, inputs: Any, **kwargs: Any
) -> Partition:
    """Split the joint graph `module` into a forward and a backward, by the plan `choose` picks.

    `inputs` and `kwargs` are AOTAutograd's arguments to a partitioner. A nested compile region, and
    a graph whose planning has failed, save what plain compile saves.
    """
    options, capture, graph = request.options, request.capture, module.graph

    def prepared(module: fx.GraphModule, has_patterns: bool = True) -> Any:
        if has_patterns:
            rules.apply_patterns(module.graph, capture.names, options.save, options.recompute)
        if has_patterns and not options.is_unbudgeted:
            rules.recompute_dequantized_weights(module.graph, capture.sizes)
            rules.save_readers_of_ema_parameters(
                module.graph, capture.ema_parameters, capture.parameters
            )
        rules.keep_hazards(module.graph)
        return prepare(module, inputs, **kwargs)

    if "desc" not in graph.output_node().meta:
        return _unplanned(prepared(module, False), ())._replace(warnings=[messages.NESTED_REGION])
    with collecting(generations=0):
        changing = rules.overwritten_inputs(graph, capture.exposed_buffers)
        rules.snapshot_inputs(graph, changing)
        if request.retry.failure:
            return _unplanned(prepared(module, False), capture.leaves)
        warnings = [*rules.save_offload_requests(graph)]
        stock = None
        if options.save or options.recompute:
            stock = prepared(module_of(copy_of(graph), module), False)
        if request.keeps_the_least and not is_plain_from_the_start(request):
            rules.redraw_dropout(graph)
        notes: Notes = {}
        as_given = None
        if not is_plain_from_the_start(request):
            given = copy_of(graph)
            _, notes = rewritten(Phase.TRACED, graph, Context(options.compiler == "inductor"))
            if any(isinstance(note, int) for note in notes.values()):
                as_given = partial(prepared, module_of(given, module))
        joint = prepared(module)
        if not isinstance(joint, Joint):
            return Partition(joint)

        if joint.region_budget is not None and options.peak_memory is not None:
            warnings.append(messages.region_budget_overridden(joint.region_budget))
        request = replace(request, why_one_stage=request.why_one_stage or why_one_stage(joint))
        with real_tensors():
            choice = choose(planner := Planner(joint, options, notes, as_given, stock), request)
            wanted = (x for x in request.solvers if x not in choice.alternatives)
            found = {x: alternatives_of(planner.candidates(x), request) for x in wanted}
            choice = replace(choice, alternatives={**choice.alternatives, **found})
        modules = choice.plain_modules or emit(choice.translation, choice.plan, options.host_memory)
        warnings += choice.warnings
        joint, gradient_map = choice.translation.joint, None
        separate_gradients(joint, modules[1], capture.leaves)
        if not choice.request.why_one_stage:
            gradient_map = gradient_map_of(joint, modules, capture.parameters)
        return Partition(modules, choice, warnings, saved_outputs(joint, modules[0]), gradient_map)


def _unplanned(joint: Joint | Modules, leaves: Collection[int]) -> Partition:
    """Partition the graph as plain compile would, but with our rules for correct gradients."""
    if not isinstance(joint, Joint):
        return Partition(joint)
    modules = as_pytorch_would(joint, joint.cut(bans=2)[0])
    separate_gradients(joint, modules[1], leaves)
    return Partition(modules, saved_outputs=saved_outputs(joint, modules[0]))
