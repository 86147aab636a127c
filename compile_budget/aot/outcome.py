"""What the rest of the backend needs from a compile. It holds no trace, so it can be cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from compile_budget.aot.choice import Choice, Goal
from compile_budget.aot.provenance import ModuleNames
from compile_budget.aot.records import Record, tables_of
from compile_budget.aot.sizes import has_guessed_sizes


@dataclass(frozen=True)
class Outcome:
    tables: Record
    device: torch.device
    excess: int
    is_plain: bool
    rank: tuple[int, ...]
    next_goal: Goal | None  # to try next, if the generated code did not fit
    is_worth_trying_plain: bool
    overwritten: Sequence[int] | None  # the saved tensors that the backward writes over
    saved_outputs: list[int]
    bytes_beside_the_loss: int
    missing_room_for_a_loss: int
    has_guessed_sizes: bool
    untried_kernels: list[str]
    kernels_without_room: list[str]
    why_uncounted: str | None

    @property
    def fits(self) -> bool:
        return bool(self.tables["graphs"][0]["fits"])

    @property
    def peak(self) -> int:
        return int(self.tables["graphs"][0]["predicted_peak_bytes"])

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.kernels_without_room or self.why_uncounted)

    def beside(self, plain: Outcome) -> Outcome:
        """With plain compile's counted peak in place of the estimate."""
        row = self.tables["graphs"][0] | {"plain_peak_bytes": plain.peak}
        return replace(self, tables=self.tables | {"graphs": [row]})


def outcome_of(choice: Choice, names: ModuleNames, next_goal: Goal | None) -> Outcome:
    translation, count = choice.translation, choice.count
    return Outcome(
        tables=tables_of(choice, names),
        device=translation.device.place,
        excess=choice.excess,
        is_plain=choice.is_plain,
        rank=choice.rank,
        next_goal=next_goal,
        is_worth_trying_plain=choice.is_worth_trying_plain,
        overwritten=choice.overwritten,
        saved_outputs=choice.saved_outputs,
        bytes_beside_the_loss=choice.bytes_beside_the_loss,
        missing_room_for_a_loss=0 if choice.leaves_room_for_a_loss else choice.loss_bytes,
        has_guessed_sizes=has_guessed_sizes(translation.joint.module.graph),
        untried_kernels=sorted(translation.describer.nested.union(count.unknown if count else ())),
        kernels_without_room=sorted(count.without_room if count else ()),
        why_uncounted=choice.why_uncounted,
    )
