"""Predict a plan's memory and time for a call of any size.

The predictions hold no trace, so they can be cached.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.capture.frame import Capture
from compile_budget.ir.formulas import Formulas, Size, elements_in, formulas_of
from compile_budget.ir.hazards import Hazard, hazard_of
from compile_budget.ir.nodes import input_position
from compile_budget.ir.sizes import sizes_of
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.evaluation import Evaluation
from compile_budget.passes.rules import OVERWRITTEN_KEY
from compile_budget.planning.candidates import Candidates, JoinedCandidates
from compile_budget.planning.footprint import Footprint, footprint_of, holding, incoming_bytes
from compile_budget.planning.forecast import FIXED, FootprintModel
from compile_budget.planning.graph import Freed
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation
from compile_budget.verify.evaluated import EvaluationVerdict
from compile_budget.verify.verdict import Verdict


class Caller(NamedTuple):
    """What the code around a graph does with its outputs and gradients.

    The fields are those of `Quota`, but `freed` names the parameters by input position.
    """

    held: tuple[int, ...] = ()
    given: float = 1.0  # the share of incoming gradient bytes that it computes, at any size
    freed: Freed = ()


class Work(NamedTuple):
    """The time and FLOPs of one call on `elements` elements, taken to grow in proportion."""

    elements: int
    seconds: float
    replay_seconds: float  # to run its forward a second time
    flops: float  # without any recomputation
    repeated_flops: float
    replay_flops: float
    attention_flops: float = 0  # among `flops`, if that is known
    dtype: torch.dtype | None = None  # of the largest matmul, if that is known


class _Growth(NamedTuple):
    """How the sizes of one graph variant's values depend on the batch's size."""

    classes: Sequence[int]  # for each value, an index into `formulas`, or `FIXED`
    formulas: Formulas  # to which each class's sizes are proportional
    planned: Size


@dataclass(frozen=True, eq=False)
class Prediction:
    """A plan, with what is needed to scale its memory to other sizes and callers."""

    plan: Plan
    growth: _Growth
    given: int | None  # the bytes of incoming gradients, or None if it suits any caller
    needed_flops: float
    # The counted footprint minus the simulated one.
    correction: Footprint = Footprint(0, 0, 0, 0)  # noqa: RUF009
    trains: bool = True
    _forecasts: dict[Caller, FootprintModel] = field(default_factory=dict)

    @property
    def planned(self) -> Size:
        return self.growth.planned

    @cached_property
    def work(self) -> Work:
        plan, graph = self.plan, self.plan.graph
        repeated = plan.recomputed_flops + graph.flops - self.needed_flops
        forward_flops = sum(graph.ops[op].flops for op in graph.forward_ops)
        forward = sum(plan.slot_seconds[: plan.boundary_slot])
        return Work(
            self.planned.elements, plan.seconds, forward, self.needed_flops, repeated, forward_flops
        )

    def footprint(self, size: Size, caller: Caller, is_replanned: bool = False) -> Footprint:
        """Return the plan's footprint for a call of this size.

        With `is_replanned`, return that of a similar plan that is made anew for this size.
        """
        _, formulas, planned = self.growth
        pairs = zip(formulas(size.values), formulas(planned.values), strict=True)
        factors = [size.scale * now / (then or 1) for now, then in pairs]
        found = self._forecast(caller).at(factors, is_replanned)
        ratio = size.elements / planned.elements
        # The simulator's error may or may not scale with the batch, so assume the worse case.
        more, less = ratio if is_replanned else max(ratio, 1), min(ratio, 1)
        errors = (int(x * (more if x > 0 else less)) for x in self.correction)
        found = Footprint(*(max(x + error, 0) for x, error in zip(found, errors, strict=True)))
        return found if self.trains else Footprint(0, found.forward, 0, 0)

    def _forecast(self, caller: Caller) -> FootprintModel:
        caller = caller if self.given is None else Caller()
        if caller not in self._forecasts:
            plan, given = self.plan, self.given
            if given is None:
                (plan,) = holding([plan], caller.held, caller.freed)
                given = int(caller.given * incoming_bytes(plan))
            self._forecasts[caller] = FootprintModel(plan, self.growth.classes, given)
        return self._forecasts[caller]


@dataclass(frozen=True, eq=False)
class Alternatives:
    """One solver's plans for a graph, of which none need have been compiled."""

    variants: Sequence[tuple[Candidates, _Growth]]  # The graph as traced comes first.
    _found: dict[Caller, list[tuple[Candidates, list[Prediction]]]] = field(default_factory=dict)

    @property
    def planned(self) -> Size:
        return self.variants[0][1].planned

    def given_bytes(self, caller: Caller) -> int:
        """Return the bytes of incoming gradients that `caller` computes, at the planned size."""
        return int(caller.given * incoming_bytes(self.variants[0][0].plain))

    def for_caller(self, caller: Caller) -> list[tuple[Candidates, list[Prediction]]]:
        """Return each variant's search and its plans. The first plan of all is plain compile's."""
        if caller not in self._found:
            given, flops = self.given_bytes(caller), self.variants[0][0].plain.graph.flops
            groups = [(x.holding(caller.held, caller.freed), y) for x, y in self.variants]
            self._found[caller] = [
                (group, [Prediction(x, growth, given, flops) for x in (group.plain, *group.plans)])
                for group, growth in groups
            ]
        return self._found[caller]

    def predictions(self, caller: Caller) -> list[Prediction]:
        return [each for _, own in self.for_caller(caller) for each in own]

    def within(self, bounds: Footprint, caller: Caller) -> Prediction:
        """Return the fastest plan found within the bounds at the planned size, or the nearest."""
        groups, given = self.for_caller(caller), self.given_bytes(caller)
        plan = JoinedCandidates([group for group, _ in groups]).within(bounds, given)
        like = next(own[0] for _, own in groups if own[0].plan.graph.values is plan.graph.values)
        return Prediction(plan, like.growth, given, like.needed_flops)


class CompileSummary(NamedTuple):
    """What a table of ways to run a block or graph needs to know about one compile."""

    own: Prediction  # for the plan that was compiled
    plain: Prediction | None = None
    alternatives: dict[str, Alternatives] = {}  # noqa: RUF012  # by solver
    returned: Sequence[int] = ()  # the positions of the tensors among the outputs
    is_lowest_memory: bool = False
    hazards: frozenset[Hazard] = frozenset()
    changes_inputs: bool = False
    stock: Plan | None = None  # plain compile's, if the user's patterns are part of `plain`


def alternatives_of(
    variants: Sequence[tuple[Candidates, Translation]], request: Request
) -> Alternatives:
    return Alternatives([(x, _growth_of(translation, request)) for x, translation in variants])


def training_outcome(choice: Choice, verdict: Verdict) -> CompileSummary:
    """Summarize the compile of a graph with gradients, correcting the simulator by the count."""
    request, translation, flops = choice.request, choice.translation, choice.plain.graph.flops
    given = request.quota.given if request.quota else 0
    plan = choice.plan.in_stages(verdict.stages.planned if verdict.stages else ())
    simulated = footprint_of(plan, given)
    pairs = zip(verdict.footprint or simulated, simulated, strict=True)
    correction = Footprint(*(counted - predicted for counted, predicted in pairs))
    # Only a plan that pauses wherever it can serves any caller as well as one made for it.
    is_general = request.is_lowest_memory or not (request.quota or plan.leaves)
    growth = _growth_of(translation, request)
    own = Prediction(plan, growth, None if is_general else given, flops, correction)
    plain = Prediction(choice.plain, _growth_of(choice.untiled, request), None, flops)
    nodes = choice.traced.module.graph.nodes
    return CompileSummary(
        own,
        plain,
        dict(choice.alternatives),
        sorted(translation.returned),
        request.is_lowest_memory,
        hazards=frozenset(filter(None, map(hazard_of, nodes))),
        changes_inputs=any(OVERWRITTEN_KEY in node.meta for node in nodes),
        stock=choice.stock,
    )


def evaluation_outcome(
    evaluation: Evaluation, counted: EvaluationVerdict, request: Request
) -> CompileSummary:
    """Summarize the compile of a graph without gradients, correcting the simulator by the count."""
    plan, growth = evaluation.plan, _growth_of(evaluation.translation, request)
    correction = Footprint(0, counted.peak - footprint_of(plan, 0).forward, 0, 0)
    return CompileSummary(Prediction(plan, growth, 0, plan.graph.flops, correction, trains=False))


def _sorted_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(sorted(str(size) for size in sizes_of(tensor) if str(size) != "1"))


def _growth_of(translation: Translation, request: Request) -> _Growth:
    classes, expressions = _size_classes(translation.value_nodes, request.capture)
    assert request.size is not None
    return _Growth(classes, formulas_of(expressions), request.size)


def _size_classes(nodes: Sequence[fx.Node], capture: Capture) -> tuple[list[int], list[Any]]:
    """Group values whose sizes grow alike. Return each node's class, and each class's formula.

    A value that has a weight's shape and is not an activation is taken to be that weight's gradient
    or copy, and so of fixed size.
    """
    weights: set[Any] = set()
    of_batch: set[fx.Node] = set()
    of_backward: set[fx.Node] = set()
    for place, node in enumerate(nodes[0].graph.nodes if nodes else ()):
        if node.op != "placeholder":
            for closure in (of_batch, of_backward):
                closure.update([] if closure.isdisjoint(node.all_input_nodes) else [node])
        elif node.name.startswith("tangents"):
            of_backward.add(node)
        elif (place if (found := input_position(node)) is None else found) in capture.sizes:
            of_batch.add(node)
        elif isinstance(weight := node.meta.get("val"), torch.Tensor):
            weights.add(_sorted_shape(weight))
    numbers: dict[Any, int] = {}
    sizes: dict[Any, Any] = {}

    def class_of(node: fx.Node) -> int:
        if not isinstance(tensor := node.meta.get("val"), torch.Tensor):
            return FIXED
        if (shape := _sorted_shape(tensor)) not in sizes:
            sizes[shape] = elements_in(tensor).as_coeff_Mul()[1]
        is_activation = node in of_batch and node not in of_backward
        if not shape or (shape in weights and sizes[shape].is_number and not is_activation):
            return FIXED
        return numbers.setdefault(sizes[shape], len(numbers))

    return [*map(class_of, nodes)], [*numbers]
