"""What the rest of the backend needs from a compile. It holds no trace, so it can be cached."""

from __future__ import annotations

from dataclasses import dataclass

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
    tighter_goal: Goal | None  # to try next, if the generated code did not fit
    saved_outputs: list[int]
    bytes_beside_the_loss: int
    missing_room_for_a_loss: int
    has_guessed_sizes: bool
    untried_kernels: list[str]

    @property
    def fits(self) -> bool:
        return bool(self.tables["graphs"][0]["fits"])


def outcome_of(choice: Choice, names: ModuleNames, tighter_goal: Goal | None) -> Outcome:
    translation = choice.translation
    return Outcome(
        tables=tables_of(choice, names),
        device=translation.device.place,
        excess=choice.excess,
        tighter_goal=tighter_goal,
        saved_outputs=choice.saved_outputs,
        bytes_beside_the_loss=choice.bytes_beside_the_loss,
        missing_room_for_a_loss=0 if choice.leaves_room_for_a_loss else choice.loss_bytes,
        has_guessed_sizes=has_guessed_sizes(translation.joint.module.graph),
        untried_kernels=sorted(translation.describer.untried),
    )
