"""Holds one device to its limit, lap by lap."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from compile_budget.capture.signature import sizes_given
from compile_budget.compat.autograd import (
    are_saved_tensors_hooked,
    backward_node,
    is_in_a_backward,
    told_of_optimizers,
)
from compile_budget.compat.dynamo import is_compiling
from compile_budget.compat.guards import Guards, Variables
from compile_budget.config.options import Options
from compile_budget.device.meter import is_profiled
from compile_budget.device.protocol import Device
from compile_budget.governor import forms
from compile_budget.governor.choosing import Decision, Room, decide
from compile_budget.governor.forms import Form, Part, Sizes
from compile_budget.governor.holdings import Holdings
from compile_budget.governor.journal import Journal
from compile_budget.governor.lap import Lap, Use, with_use
from compile_budget.governor.lessons import Lessons
from compile_budget.governor.limits import Limits
from compile_budget.governor.optimizers import trained_by
from compile_budget.governor.prospect import Prospect
from compile_budget.governor.recording import Recording
from compile_budget.governor.shortfall import Shortfall, of_a_lap
from compile_budget.governor.updates import Updates
from compile_budget.planning.intervals import Event
from compile_budget.runtime.lazy import outlast
from compile_budget.runtime.sightings import Sightings, followed_call
from compile_budget.state import state

_MOST_REMEMBERED = 1 << 14
_MOST_MARKS = 1 << 16
_STEPS_OF_ROOM = 1024  # in the limit, so that small changes of the level change no decision
_KINDS_OF_LAP = 256  # by their gradients, up to the size of the parameters


def governor_of(device: Device) -> Governor:
    if device.place not in state.governors:
        state.governors[device.place] = Governor(device)
    return state.governors[device.place]


def is_anothers_to_save() -> bool:
    """A checkpoint that runs uncompiled calls a graph twice, and must get the same code."""
    return is_in_a_backward() or are_saved_tensors_hooked()


class Governor:
    def __init__(self, device: Device) -> None:
        self.device, self.holdings, self.lessons = device, Holdings(device), Lessons()
        self.limits = Limits(device, self.holdings)
        self.journal = Journal(device, self.holdings, self.limits)
        self.wish: Decision | None = None  # the last, until a call follows it
        self._forms: list[Form] = []
        self._lap: Lap | None = None
        self._last: Lap | None = None
        self._remembered: dict[Hashable, Any] = {}
        self._has_cycled = False  # Gradients have been used, or have stopped growing.
        self._gradients_before = -1  # at the start of the last lap that trained
        self._measures_next = False
        self._updates = Updates(device, self.holdings, self._updated)
        self._unfinished: list[Lap] = []  # with calls that still wait for a backward
        self._copies = ExitStack()  # of weights, for lazy outputs that are read after an update
        self._hooks = ExitStack()
        self._hooks.enter_context(told_of_optimizers(self._around_an_optimizer))

    def close(self) -> None:
        self._updates.drop()
        if self._lap:
            self._lap.has_failed = True
            self._finish()
        self._copies.close()
        self._hooks.close()
        self.limits.close()
        self.journal.flush()
        forms.forget()

    def lap(self) -> Lap:
        """The one that the next call belongs to."""
        if self._lap and self._lap.is_over and not is_in_a_backward():
            self._finish()
        if self._lap is None:
            self._updates.drop()
            self._copies.close()
            resident, gradients = self.holdings.resident(), self.holdings.gradients()
            kind = -(-gradients // (self.holdings.parameters // _KINDS_OF_LAP + 1))
            self._lap = Lap(resident, gradients, kind)
            self._has_cycled |= gradients <= self._gradients_before
        return self._lap

    def recount(self) -> None:
        """Before a compile or a complaint, which are worth an exact figure."""
        if not (lap := self.lap()).uses:
            gc.collect()
            self.holdings.count(may_fall=True)
            lap.resident = self.holdings.resident()

    def room(self, options: Options) -> Room:
        lap, limit = self.lap(), self.limits.of(options)
        whole = limit - lap.resident - self.holdings.coming_state - self._unseen_bytes()
        rounded = max(whole - whole % (limit // _STEPS_OF_ROOM + 1), 0)
        is_settled = self.holdings.is_foreseen and (self._has_cycled or self._updates.has_seen_one)
        return Room(whole, rounded - self.device.unusable_bytes(rounded), is_settled)

    def _unseen_bytes(self) -> int:
        """A CPU's census misses what autograd keeps for the calls of earlier laps."""
        self._unfinished = [each for each in self._unfinished if each.waiting]
        return sum(each.kept for each in self._unfinished)

    def forms_like(self, form: Form) -> list[Form]:
        """The live compiles of the same graphs in the same frame."""
        self._forms = [each for each in self._forms if each.is_alive]
        graphs = [part.graph for part in form.parts]
        return [
            each
            for each in self._forms
            if [part.graph for part in each.parts] == graphs
            and each.guards.code is form.guards.code  # type: ignore[union-attr]
        ]

    def guard(self, form: Form, guards: Guards) -> None:
        # Dynamo compiled in spite of the choice, so it does not count that form as this call's.
        if self.wish and self.wish.form in self._forms:
            self._forms.remove(self.wish.form)
        form.guards, self.wish = guards, None
        if form.parts:
            self._forms.append(form)
            lap, sizes = self.lap(), tuple(part.values for part in form.parts)
            lap.decided[form, sizes, lap.is_strange] = True
        self._remembered.clear()
        guards.add(functools.partial(self._accepts, form))

    def _accepts(self, form: Form, variables: Variables) -> bool:
        if form.is_for_hooks != is_anothers_to_save():
            return False
        if not form.parts:
            return True
        lap, sizes = self.lap(), form.sizes_in(variables)
        for part, values in zip(form.parts, sizes, strict=True):
            part.values = values
            if part.graph in lap.most_live and not lap.is_strange:
                lap.is_strange = lap.live[part.graph] >= lap.most_live[part.graph]
        key = form, sizes, lap.is_strange
        if key not in lap.decided:
            if not lap.uses:
                lap.resident = self.holdings.resident(form.parts[0].outlook.elements_at(sizes[0]))
            room = self.room(form.parts[0].options)
            context = key, lap.history, lap.kind, room[1:]
            self.wish = self._recalled(context, lambda: self._decide(form, sizes, variables))
            lap.decided[key] = self.wish.form is form
        return lap.decided[key]

    def _decide(self, form: Form, sizes: Sizes, variables: Variables) -> Decision:
        lap, alike = self.lap(), self.forms_like(form)
        others = (x for x in alike if x is not form and x.guards and x.guards.hold_for(variables))
        rivals = {form: sizes} | {each: each.sizes_in(variables) for each in others}
        in_order = sorted(rivals.items(), key=lambda pair: (pair[0] not in alike, id(pair[0])))
        return decide(self.lessons, lap, self.room(form.parts[0].options), in_order, alike)

    def _recalled(self, key: Hashable, find: Callable[[], Any]) -> Any:
        if key not in self._remembered:
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = find()
        return self._remembered[key]

    def around(self, part: Part, compiled: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if is_compiling():
                return compiled(*args)
            lap = self._enter(part, args)
            try:
                outputs = self._call(lap, part, compiled, args)
            except BaseException:
                lap.has_failed = True
                self._finish()
                raise
            finally:
                lap.is_in_a_call = False
            if (node := backward_node(outputs, args)) is not None:
                lap.waiting[node] = part.graph, lap.checked[part, part.values].kept
                lap.first_node = lap.first_node or weakref.ref(node)
                node.register_prehook(functools.partial(_turn, lap, weakref.ref(node)))
                if lap.recording:
                    weakref.finalize(node, self._released, lap).atexit = False
            elif lap.is_over:
                self._finish()
            return outputs

        return run

    def _call(self, lap: Lap, part: Part, compiled: Any, args: Sequence[Any]) -> Any:
        if not (recording := lap.recording) or len(recording.marks) > _MOST_MARKS:
            lap.has_failed |= recording is not None
            return compiled(*args)
        seen = lap.sightings.setdefault(part.graph, Sightings((), part.parameters))
        seen.returned, index = part.outlook.returned, [*lap.uses].index(part.graph)
        mark = functools.partial(recording.mark, graph=index, call=len(recording.marks))
        return followed_call(compiled, args, seen, mark)

    def _enter(self, part: Part, args: Sequence[Any]) -> Lap:
        lap, known, self.wish = self.lap(), self.lessons.graphs[part.graph], None
        key, lap.is_turning = (part, part.values), False
        if key in lap.checked and not lap.is_strange:
            lap.is_in_a_call = True
            return lap
        elements = part.outlook.elements_at(part.values)
        use = Use(part, part.values, elements, known.footprint(*key))
        prospect = Prospect(self.lessons, lap, lap.uses, part.graph, elements)
        if is_first := not lap.uses:
            batch = [args[position] for position in part.batch]
            lap.shapes, lap.has_a_length = tuple(map(sizes_given, batch)), any(map(_is_text, batch))
        self._check(
            lap, use, prospect, any(args[x]._post_accumulate_grad_hooks for x in part.parameters)
        )
        lap.checked[key] = use.footprint
        lap.is_in_a_call = True
        lap.is_strange |= not prospect.is_familiar
        lap.most_live[part.graph] = prospect.most_live
        lap.uses, lap.history = with_use(lap.uses, use), hash((lap.history, key))
        known.sizes[elements] += 1
        is_new = not part.has_run
        lap.runs_new_code |= is_new and not self.device.is_host
        part.has_run, is_due = True, is_new or lap.is_strange
        if is_first:
            self._start(lap, use, is_due)
        elif is_due and not lap.recording:
            self._measures_next = True
        self.holdings.is_fresh = False
        return lap

    def _check(self, lap: Lap, use: Use, prospect: Prospect, has_hooks: bool) -> None:
        options = use.part.options
        if prospect.is_familiar:
            key = use.part, use.values, lap.history, lap.kind
            need = self._recalled(key, lambda: prospect.least_with(use.footprint, has_hooks))
        else:
            freeing = self.lessons.graphs[use.part.graph].at_least(use.part, use.values)
            need = prospect.least_with(freeing, has_hooks)
        lap.need = max(lap.need, need, key=sum)
        least = sum(need) + self.device.least_unusable_bytes(sum(need))
        if least > self.room(options).whole and not self.journal.was_told(options, need):
            self.recount()
            if least > (room := self.room(options)).whole:
                shortfall = of_a_lap(self.lessons, lap, use, need, has_hooks, room)
                self.fall_short(use.part.name, options, shortfall)

    def fall_short(self, name: str, options: Options, shortfall: Shortfall) -> None:
        lap = self.lap()
        if options.on_miss == "error":
            lap.has_failed = True
            self._finish()
        else:
            self.limits.release()
        self.journal.fall_short(name, options, lap, shortfall)

    def _start(self, lap: Lap, use: Use, is_due: bool) -> None:
        if not use.part.is_replayed:
            room, is_as_before = self.room(use.part.options), self._last and lap.follows(self._last)
            share = sum(lap.need) / (room.whole or 1)
            self.limits.ready_for(share, room.is_settled, bool(is_as_before))
        alike = self.lessons.patterns(use.part.graph, lap.kind)
        is_unmeasured = not any(each.was_measured_near(use.elements) for each in alike)
        if is_due or self._measures_next or (is_unmeasured and not is_profiled()):
            self._measures_next = False
            lap.recording = Recording(self.device, self.holdings, self._backward_ended)

    def _backward_ended(self, has_succeeded: bool) -> None:
        if (lap := self._lap) and lap.has_turned and not is_in_a_backward():
            lap.has_failed |= not has_succeeded
            if lap.has_failed or lap.is_over:
                self._finish()

    def _released(self, lap: Lap) -> None:
        """A forward that gets no backward must not leave the profiler on."""
        if lap is self._lap and not (lap.has_turned or [*lap.waiting] or is_compiling()):
            self._finish()

    def _finish(self) -> None:
        if (lap := self._lap) is None or (lap.recording and not lap.recording.can_close):
            return
        self._lap, peak = None, None
        if not lap.uses:
            return
        self._last, options = lap, lap.first.options
        if lap.has_turned:
            self._gradients_before = lap.gradients
        if lap.waiting and self.device.is_host:
            self._unfinished.append(lap)
        if recording := lap.recording:
            readings = recording.close()
            if lap.is_whole:
                room = self.limits.of(options) - lap.resident - self.holdings.coming_state
                self.lessons.learn(lap, recording, readings, guess=max(room // 2, 0))
                self._remembered.clear()
                if not recording.why_blind:
                    peak = recording.first_level + max(each.peak for each in readings)
        self.journal.lap_ended(lap, peak)
        lap.recording = None
        if lap.is_replanned:
            gc.collect()  # A trace holds the tensors that it was made from.

    def _around_an_optimizer(self, has_ended: bool, optimizer: Optimizer) -> None:
        is_in_a_lap = is_in_a_backward() or (self._lap and not self._lap.is_over)
        if is_in_a_lap and self._lap and self._lap.recording:
            end = Event.UPDATED if is_in_a_backward() else Event.OPTIMIZED
            self._lap.recording.mark(end if has_ended else Event.OPTIMIZER)
        if has_ended:
            self._updates.end(optimizer)
            return
        if not is_in_a_lap:
            self._finish()
            weights = functools.partial(trained_by, optimizer, self.device)
            self._copies.enter_context(outlast(weights, self._room_in_an_update))
        self._updates.begin(optimizer, is_between_laps=not is_in_a_lap)

    def _room_in_an_update(self) -> int:
        if self._last is None:
            return 0
        holdings, limit = self.holdings, self.limits.of(self._last.first.options)
        taken = holdings.resident() + holdings.gradients()
        room = limit - taken - holdings.coming_state - holdings.temporaries
        return room - self.device.unusable_bytes(max(room, 0))

    def _updated(self, peak: int, temporaries: int) -> None:
        if self._last:
            self.journal.updated(self._last, peak, temporaries)


def _is_text(value: Any) -> bool:
    """Tokens, or a vector for each."""
    return isinstance(value, torch.Tensor) and value.ndim == 2 + value.is_floating_point()


@torch.compiler.disable
def _turn(lap: Lap, reference: Any, _: Any) -> None:
    lap.turns, lap.is_turning = lap.turns + (not lap.is_turning), True
    lap.waiting.pop(reference(), None)
