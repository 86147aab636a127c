"""What a compiled graph will need for any batch. It holds no trace, so it can be cached."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from compile_budget.capture.frame import Capture
from compile_budget.ir.nodes import input_position
from compile_budget.ir.sizes import concrete, planned_value, sizes_of
from compile_budget.partition.choice import Choice
from compile_budget.partition.evaluation import Evaluation
from compile_budget.planning.footprint import Footprint, footprint_of, holding, incoming_bytes
from compile_budget.planning.forecast import FIXED, Forecast
from compile_budget.planning.graph import Freed
from compile_budget.planning.simulator import Plan
from compile_budget.verify.evaluated import Evaluated
from compile_budget.verify.verdict import Verdict

Values = tuple[tuple[Any, int], ...]  # each symbol with its number
_REMEMBERED = 1 << 14


class Caller(NamedTuple):
    """What the code around a graph does, as in `Quota`. `freed` is by position."""

    held: tuple[int, ...] = ()
    given: float = 1.0  # as a share, which holds at any size
    freed: Freed = ()


@dataclass(frozen=True, eq=False)
class Scaled:
    """A plan, and how its values follow the batch."""

    plan: Plan
    classes: Sequence[int]
    expressions: Sequence[Any]  # to which each class's sizes are proportional
    given: int | None  # None if the plan was made for no caller in particular
    _forecasts: dict[Caller, Forecast] = field(default_factory=dict)

    def forecast(self, caller: Caller) -> Forecast:
        caller = caller if self.given is None else Caller()
        if caller not in self._forecasts:
            plan, given = self.plan, self.given
            if given is None:
                (plan,) = holding([plan], caller.held, caller.freed)
                given = int(caller.given * incoming_bytes(plan))
            self._forecasts[caller] = Forecast(plan, self.classes, given)
        return self._forecasts[caller]


@dataclass(frozen=True, eq=False)
class Outlook:
    own: Scaled
    plain: Scaled | None  # None for a graph without gradients
    planned: Values
    elements: Any  # of the batch's inputs, as an expression
    correction: Footprint  # what the counted code took beyond the simulator's figures
    returned: Sequence[int] = ()
    is_plain: bool = False

    @property
    def trains(self) -> bool:
        return self.plain is not None

    @property
    def extra_seconds(self) -> float:
        plain = self.own if self.is_plain else self.plain or self.own
        return max(self.own.plan.seconds - plain.plan.seconds, 0.0)

    def elements_at(self, values: Values) -> int:
        return max(evaluated(self.elements, values), 1)

    def footprint(
        self, values: Values, caller: Caller, scale: float = 1.0, **manner: bool
    ) -> Footprint:
        """`scale` is for sizes that are not dynamic. `manner` is for `Forecast.at`."""
        growth = self._growth(self.own, values, scale)
        found = self.own.forecast(caller).at(growth, **manner)
        ratio = scale * self.elements_at(values) / self.elements_at(self.planned)
        # Either way round, the error may or may not follow the batch.
        more, less = ratio if manner.get("is_replanned") else max(ratio, 1), min(ratio, 1)
        errors = (int(x * (more if x > 0 else less)) for x in self.correction)
        found = Footprint(*(max(x + error, 0) for x, error in zip(found, errors, strict=True)))
        return found if self.trains else Footprint(0, found.forward, 0, 0)

    def roughly(self, elements: float, caller: Caller, is_plain: bool = False) -> Footprint:
        """Of a new plan like this one, or of plain compile, for a batch of this many elements."""
        factor, values = elements / self.elements_at(self.planned), self.planned
        values = grown(values, self.elements, factor)
        scale = elements / self.elements_at(values)
        if is_plain and self.plain:
            growth = self._growth(self.plain, values, scale)
            return self.plain.forecast(caller).at(growth, is_replanned=True)
        return self.footprint(values, caller, scale, is_replanned=True)

    def _growth(self, scaled: Scaled, values: Values, scale: float) -> list[float]:
        return [
            scale * evaluated(each, values) / (evaluated(each, self.planned) or 1)
            for each in scaled.expressions
        ]


@functools.lru_cache(_REMEMBERED)
def evaluated(expression: Any, values: Values) -> int:
    return int(expression.xreplace({symbol: sympy.Integer(number) for symbol, number in values}))


def grown(values: Values, elements: Any, factor: float) -> Values:
    """For a batch with about `factor` times the elements. It is the longest size that changes."""
    batch = [number for symbol, number in values if symbol in elements.free_symbols]

    def stretched(by: float) -> Values:
        return tuple((x, max(int(y * by), 2) if y == max(batch) else y) for x, y in values)

    if not batch:
        return values
    power = math.log2(max(evaluated(elements, stretched(2)) / evaluated(elements, values), 2))
    return stretched(factor ** (1 / power))


def elements_of(capture: Capture) -> Any:
    shapes = ([*map(_expression, shape)] for shape in capture.sizes.values())
    return sympy.Add(*(sympy.Mul(*shape) for shape in shapes))


def training_outlook(choice: Choice, verdict: Verdict) -> Outlook:
    request, plan, translation = choice.request, choice.plan, choice.translation
    quota, capture = request.quota, request.capture
    plan = plan.in_stages(verdict.stages.planned if verdict.stages else ())
    simulated = footprint_of(plan, quota.given if quota else 0)
    pairs = zip(verdict.footprint or simulated, simulated, strict=True)
    own = Scaled(plan, *_classes(translation.value_nodes, capture), quota.given if quota else None)
    plain = Scaled(choice.plain, *_classes(choice.untiled.value_nodes, capture), None)
    return Outlook(
        own,
        plain,
        _planned(capture, [*own.expressions, *plain.expressions]),
        elements_of(capture),
        Footprint(*(counted - foreseen for counted, foreseen in pairs)),
        sorted(translation.returned),
        choice.is_plain,
    )


def evaluation_outlook(evaluation: Evaluation, counted: Evaluated, capture: Capture) -> Outlook:
    plan, translation = evaluation.plan, evaluation.translation
    own = Scaled(plan, *_classes(translation.value_nodes, capture), 0)
    planned = _planned(capture, own.expressions)
    correction = Footprint(0, counted.peak - footprint_of(plan, 0).forward, 0, 0)
    return Outlook(own, None, planned, elements_of(capture), correction)


def _planned(capture: Capture, expressions: Sequence[Any]) -> Values:
    symbols = set().union(*(each.free_symbols for each in (elements_of(capture), *expressions)))
    return tuple((symbol, planned_value(symbol)) for symbol in sorted(symbols, key=str))


def _expression(size: Any) -> Any:
    """A size that depends on data stays at what was planned for."""
    is_known = isinstance(size, torch.SymInt) and size.node.hint is not None
    is_known = is_known and not size.node.is_nested_int()
    return size.node.expr if is_known else sympy.Integer(concrete(size))


def _sorted_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(sorted(str(size) for size in sizes_of(tensor) if str(size) != "1"))


def _classes(nodes: Sequence[fx.Node], capture: Capture) -> tuple[list[int], list[Any]]:
    """What has a weight's shape, and is no activation, is taken for its gradient or its copy."""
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
            product = sympy.Mul(*map(_expression, sizes_of(tensor)))
            sizes[shape] = product.as_coeff_Mul()[1]
        is_activation = node in of_batch and node not in of_backward
        if not shape or (shape in weights and sizes[shape].is_number and not is_activation):
            return FIXED
        return numbers.setdefault(sizes[shape], len(numbers))

    return [*map(class_of, nodes)], [*numbers]
