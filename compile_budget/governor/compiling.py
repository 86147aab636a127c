"""Compile a graph for the room that the device has, and for batches that may follow this one."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.capture.frame import Capture
from compile_budget.capture.signature import symbols_in
from compile_budget.codegen.compilers import Compiled, replays
from compile_budget.compat.dynamo import traced_sizes
from compile_budget.compat.frames import when_guarded
from compile_budget.compat.guards import Guards
from compile_budget.config.options import Options
from compile_budget.device.meter import cards
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.records import failure_record, record_of
from compile_budget.diagnostics.reporting import warn_of_idle_settings
from compile_budget.errors import BudgetError
from compile_budget.governor.adoption import cover_evaluations
from compile_budget.governor.choosing import LONGEST, Room, is_roomy_for
from compile_budget.governor.forms import Form, Known, Part
from compile_budget.governor.governor import Governor, governor_of, is_anothers_to_save
from compile_budget.governor.lap import Need, Use, with_use
from compile_budget.governor.prospect import Prospect
from compile_budget.governor.shortfall import Shortfall, highest
from compile_budget.governor.sizing import enlarged, sources_of, traced_values
from compile_budget.ir.sizes import device_of, planned_sizes
from compile_budget.partition.choice import Request
from compile_budget.pipeline.attempts import Attempt, compile_until_it_fits
from compile_budget.pipeline.partitioner import Choose
from compile_budget.planning.footprint import Footprint, incoming_bytes
from compile_budget.planning.intervals import Event
from compile_budget.planning.quotas import Quota

logger = logging.getLogger(__name__)
# A plan for speed also serves batches this much larger, and a lean one up to this much.
_FOR_SPEED, _FOR_LENGTH = 1.5, 8
_ALL = 1 << 60
_forms: weakref.WeakKeyDictionary[Any, Form] = weakref.WeakKeyDictionary()  # by trace


class _Aim(NamedTuple):
    growth: float = 1.0  # of the batch that is planned for, over this one
    bounds: Footprint | None = None  # None for a lean plan
    share: float = -1.0
    is_farthest: bool = False


def compile_governed(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    capture: Capture,
    options: Options,
    choose: Choose,
) -> Compiled:
    device, plain = (
        device_of(inputs),
        replace(options, device_memory=None, activation_memory_budget=1.0),
    )
    is_on_a_card = torch.cuda.is_initialized() and any(map(torch.cuda.memory_allocated, cards()))
    if device.is_host and is_on_a_card and not capture.parameters:  # such as a counter's update
        return compile_until_it_fits(module, inputs, Request(plain, capture), choose).compiled
    governor = governor_of(device)
    form = _forms.setdefault(traced_sizes(), Form(is_for_hooks=is_anothers_to_save()))
    when_guarded(functools.partial(governor.guard, form))
    if form.is_for_hooks:
        if _trains(module):
            governor.journal.say_once(f"{capture.name}: {messages.SAVED_BY_ANOTHER}")
        return compile_until_it_fits(module, inputs, Request(plain, capture), choose).compiled

    with _left_out(governor):
        governor.recount()
        try:
            _check_the_optimizer(governor, capture, options)
        except BudgetError as error:
            return _raising(error)
        aim = _aim(governor, form, capture, options, _trains(module))
        request = _request(governor, capture, options, aim)
        with planned_sizes(request.sizes):
            best = compile_until_it_fits(module, inputs, request, choose)
            graph_id = _logged(governor, request, best)
    if best.outlook is None:
        return best.compiled
    if not form.parts:
        form.share, form.is_farthest = aim.share, aim.is_farthest
    part = Part(
        graph=capture.signature.structure,
        name=options.name or capture.step_name,
        options=options,
        outlook=best.outlook,
        graph_id=graph_id,
        parameters=[*capture.parameters],
        batch=[*capture.sizes],
        is_lean=request.is_lean,
        is_replayed=replays(options),
        is_lowest=_is_lowest(request, best),
        is_dynamic=bool(symbols_in(capture.sizes.values())),
        values=traced_values(best.outlook.planned),
    )
    form.parts.append(part)
    form.sources |= sources_of(best.outlook.planned)
    governor.lessons.graphs.setdefault(part.graph, Known(part, part)).add(part)
    governor.lap().is_replanned = True
    if best.verdict:
        cover_evaluations()
    return governor.around(part, best.compiled)


def _trains(module: fx.GraphModule) -> bool:
    results = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in results)


def _is_lowest(request: Request, best: Attempt) -> bool:
    if best.evaluated:
        return best.evaluated.is_lowest
    return request.is_lean or not (best.verdict and best.verdict.fits)


@contextmanager
def _left_out(governor: Governor) -> Iterator[None]:
    if recording := governor.lap().recording:
        recording.mark(Event.COMPILE)
    try:
        yield
    finally:
        if recording:
            recording.mark(Event.COMPILED)


def _check_the_optimizer(governor: Governor, capture: Capture, options: Options) -> None:
    """No plan can change what its step needs, so there is no need to wait for one."""
    holdings = governor.holdings
    need, lasting = (
        Need(holdings.updating, 0, holdings.temporaries),
        holdings.parameters + holdings.state,
    )
    is_over = lasting + holdings.coming_state + sum(need) > governor.limits.of(options)
    if is_over and not governor.journal.was_told(options, need):
        shortfall = Shortfall(lasting, need, sum(need))
        governor.fall_short(options.name or capture.step_name, options, shortfall)


def _raising(error: BudgetError) -> Compiled:
    """When it is called, so that Dynamo does not wrap the error. The next call compiles anew."""

    def never_again(guards: Guards) -> None:
        guards.add(lambda _: False)

    def run(*_: Any) -> Any:
        raise BudgetError(message)

    message = str(error)
    when_guarded(never_again)
    return run


def _aim(governor: Governor, form: Form, capture: Capture, options: Options, trains: bool) -> _Aim:
    lessons, lap, room = governor.lessons, governor.lap(), governor.room(options)
    graph, elements, uses = (
        capture.signature.structure,
        max(capture.signature.elements, 1),
        lap.uses,
    )
    for part in form.parts:
        footprint = lessons.graphs[part.graph].footprint(part, part.values)
        size = part.outlook.elements_at(part.values)
        uses = with_use(uses, Use(part, part.values, size, footprint))
    prospect = functools.partial(Prospect, lessons, lap, uses, graph, elements)
    now, known = prospect(), lessons.graphs.get(graph)
    is_fixed = not symbols_in(capture.sizes.values()) or known is None or known.is_usual(elements)
    is_ready = room.is_settled and now.is_familiar

    reach = 1.0
    if now.has_a_pattern and not is_fixed:
        aim = room.aim - (0 if room.is_settled else governor.holdings.updating)
        reach = highest(lambda x: prospect(x).share(aim) >= 0, 1, _FOR_LENGTH * LONGEST)
    farthest = _Aim(min(reach, _FOR_LENGTH), is_farthest=1 < reach < _FOR_LENGTH * LONGEST)
    if not trains:
        return farthest._replace(bounds=_for_an_evaluation(room, lap.gradients + lap.kept))
    if not is_ready or (share := now.share(room.aim)) < 0:
        return farthest
    if form.parts:  # The buckets of one model go alike.
        is_for_speed = form.share >= 0
    else:
        is_for_speed = is_fixed or bool(governor.wish and governor.wish.is_for_speed)
        is_for_speed = is_for_speed or is_roomy_for(lessons, lap, uses, graph, elements, room)
    if not is_for_speed:
        return farthest
    growth = 1.0 if is_fixed or share >= 1 else min(_FOR_SPEED, (1 + reach) / 2)
    return _Aim(growth, prospect(growth).bounds(room.aim), share)


def _for_an_evaluation(room: Room, taken: int) -> Footprint:
    """Tiles cost it little, so it leaves half of the room to the code around it."""
    return Footprint(0, max((room.aim - taken) // 2, 1), 0, 0)


def _request(governor: Governor, capture: Capture, options: Options, aim: _Aim) -> Request:
    lap, quota = governor.lap(), None
    known = governor.lessons.graphs.get(capture.signature.structure)
    if aim.bounds:
        quota = Quota(capture.signature, aim.bounds, 0, 1, ())
    if quota and known and known.held is not None:
        lowest = known.lowest.outlook
        ratio = aim.growth * capture.signature.elements / lowest.elements_at(lowest.planned)
        given = int(known.given * ratio * incoming_bytes(lowest.own.plan))
        given = _ALL if known.given == 1 else given
        quota = replace(quota, given=given, held=known.held, freed=known.freed)
    sizes = enlarged(capture, aim.growth)
    planned_for = "longer batches" if sizes else "this batch"
    room = max(governor.room(options).usable - lap.gradients - lap.kept, 1)
    return Request(
        options.limited_to(room),
        capture,
        quota,
        is_lean=quota is None,
        sizes=sizes,
        planned_for=planned_for if symbols_in(capture.sizes.values()) else "static shapes",
        step_id=governor.journal.step_id,
        is_governed=True,
        has_outlook=True,
    )


def _logged(governor: Governor, request: Request, best: Attempt) -> str:
    """The graph's id. What cannot be planned or counted is measured, like code outside."""
    if best.failure:
        note = messages.fell_back(best.failure)
        logger.warning("%s: %s", request.name, note)
        record = failure_record(request, governor.device.place, note)
    elif best.tables:
        record = record_of(best.tables, request, None, best.warnings)
    else:
        return ""
    if best.verdict:
        record = warn_of_idle_settings(request, best.verdict, record)
    governor.journal.add(request.options, record)
    return str(record.get("graphs", record.get("evaluations", []))[0]["graph_id"])
