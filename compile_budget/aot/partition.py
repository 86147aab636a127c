"""The partitioner that AOTAutograd calls: guard, plan, emit, check."""

from __future__ import annotations

import copy
import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import fx

from compile_budget.aot import guards
from compile_budget.aot.choice import Choice, Goal
from compile_budget.aot.choose import Chooser, Form
from compile_budget.aot.emit import emit
from compile_budget.aot.hazards import is_tagged_random
from compile_budget.aot.joint import Joint, Modules, prepare
from compile_budget.aot.modes import real_tensors
from compile_budget.aot.provenance import ModuleNames
from compile_budget.aot.rewrites import scatter_into_sums
from compile_budget.aot.safety import check_partition
from compile_budget.errors import UnsafePartitionError
from compile_budget.options import Options
from compile_budget.planning.graph import Policy

_NESTED_REGION = (
    "The budget does not reach inside a nested_compile_region: it saves what plain compile "
    "saves, and its temporaries are not counted. Remove the decorator to have it planned."
)


@dataclass
class Partitioner:
    """Serves one compile of one Dynamo graph, and keeps what it chose."""

    options: Options
    names: ModuleNames
    goal: Goal = field(default_factory=Goal)
    # Other solvers and budgets to plan the same graph for, without compiling them.
    alternatives: Sequence[Options] = ()
    exposed_buffers: Sequence[int] = ()
    failure: str | None = None  # why an earlier attempt failed; this one then plans nothing
    has_run: bool = field(default=False, init=False)
    warnings: list[str] = field(default_factory=list, init=False)
    periods: list[tuple[float, float]] = field(default_factory=list, init=False)  # of solving
    choices: list[Choice] = field(default_factory=list, init=False)
    alternative_choices: list[list[Choice | Exception]] = field(default_factory=list, init=False)

    def __call__(self, module: fx.GraphModule, inputs: Any, **kwargs: Any) -> Modules:
        if "desc" not in module.graph.output_node().meta:
            self.warnings.append(_NESTED_REGION)
            return _without_a_plan(module, inputs, (), **kwargs)
        with _without_garbage_collection():
            return self._partition(module, inputs, **kwargs)

    def _partition(self, module: fx.GraphModule, inputs: Any, **kwargs: Any) -> Modules:
        options, self.has_run = self.options, True
        changing = guards.overwritten_inputs(module.graph, self.exposed_buffers)
        overwritten = [node.name for node in changing]
        guards.snapshot_inputs(module.graph, changing)
        if self.failure:
            return _without_a_plan(module, inputs, overwritten, **kwargs)
        as_given = None
        if options.activation_memory_budget != 1 and not self.goal.plain:
            given = copy.deepcopy(module.graph)
            if guards.replay_dropout_from_masks(module.graph) | scatter_into_sums(module.graph):
                as_given = partial(self._prepared, fx.GraphModule(module, given), inputs, kwargs)
        joint = self._prepared(module, inputs, kwargs)
        if not isinstance(joint, Joint):
            return joint

        if joint.region_budget is not None and options.peak_memory is not None:
            self.warnings.append(
                "peak_memory overrides the model's region_activation_memory_budget of "
                f"{joint.region_budget}."
            )
        start = time.perf_counter()
        with real_tensors():
            chooser = Chooser(joint, options.compiler == "inductor", options.peak_memory, as_given)
            choice = chooser.choose(_with_region_budget(options, joint), self.goal)
            self.alternative_choices.append([_attempt(chooser, o) for o in self.alternatives])
        self.periods.append((start, time.perf_counter()))
        self.choices.append(choice)
        self.warnings += chooser.warnings

        if choice.is_plain:
            if modules := _as_plain_compile(chooser.plain_form, overwritten, self.warnings):
                return modules
            choice.is_plain = False
        forward, backward = emit(choice.translation, choice.plan)
        check_partition(forward.graph, backward.graph, overwritten)
        return forward, backward

    def _prepared(self, module: fx.GraphModule, inputs: Any, kwargs: Any) -> Joint | Modules:
        guards.apply_patterns(module.graph, self.names, self.options.save, self.options.recompute)
        guards.keep_hazards(module.graph)
        return prepare(module, inputs, **kwargs)


def _without_a_plan(
    module: fx.GraphModule, inputs: Any, overwritten: Sequence[str], **kwargs: Any
) -> Modules:
    """What plain compile saves, made safe."""
    guards.keep_hazards(module.graph)
    joint = prepare(module, inputs, **kwargs)
    if not isinstance(joint, Joint):
        return joint
    forward, backward = _as_pytorch_would(joint, joint.cut(bans=2)[0])
    check_partition(forward.graph, backward.graph, overwritten)
    return forward, backward


def _as_pytorch_would(joint: Joint, saved: Sequence[fx.Node]) -> Modules:
    forward, backward = joint.extract(saved)
    # PyTorch leaves an unread random op in the backward, where it would advance the generator.
    drawn = {node.name for node in forward.graph.nodes if is_tagged_random(node)}
    for node in reversed(backward.graph.nodes):
        if node.name in drawn and node.op == "call_function" and not node.users:
            backward.graph.erase_node(node)
    return joint.finish(forward, backward, reorder=True)


def _with_region_budget(options: Options, joint: Joint) -> Options:
    """A budget that the model's own code sets overrides a share, as it does in PyTorch."""
    if joint.region_budget is None or options.peak_memory is not None:
        return options
    return replace(options, activation_memory_budget=joint.region_budget)


def _attempt(chooser: Chooser, options: Options) -> Choice | Exception:
    joint = chooser.traced.translation.joint
    try:
        return chooser.choose(_with_region_budget(options, joint), Goal())
    except Exception as error:  # It belongs to that setting, not to the one being compiled.
        return error


def _as_plain_compile(
    form: Form, overwritten: Sequence[str], warnings: list[str]
) -> Modules | None:
    """PyTorch's own forward and backward, if they are safe and keep to the rules."""
    translation = form.translation
    graph = translation.graph
    constants = {value for value, policy in enumerate(graph.policies) if policy is Policy.INLINE}
    saved = [node for node in form.plain_nodes if not translation.storages([node]) & constants]
    differing = form.plain.saved ^ translation.storages(saved)
    if any(graph.sizes[v] and graph.policies[v] is not Policy.FREE for v in differing):
        return None
    forward, backward = _as_pytorch_would(translation.joint, saved)
    try:
        check_partition(forward.graph, backward.graph, overwritten)
    except UnsafePartitionError as error:
        warnings.append(f"Not using PyTorch's own backward: {error}")
        return None
    return forward, backward


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Planning makes many small objects, and each full collection walks the whole trace."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
