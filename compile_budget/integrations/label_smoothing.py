"""Compute the smoothed loss of Hugging Face's Trainer as one cross-entropy.

Trainer reads the log-probabilities twice, and masks the results afterwards. Each read would run
the head on every row.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import functional

from compile_budget.compat.patches import SMOOTHED_LOSS
from compile_budget.runtime.lazy import LazyOutput
from compile_budget.state import state

_KEY = "label smoothing"


def prepare() -> None:
    """Patch Trainer's smoothed loss if it is imported. Call it when logits first become lazy."""
    if "transformers.trainer_pt_utils" in sys.modules and _KEY not in state.running:
        state.running[_KEY] = _SmoothingPatch()


class _SmoothingPatch(ExitStack):
    """The installed replacement of Trainer's smoothed loss."""

    def __init__(self) -> None:
        super().__init__()
        self.enter_context(SMOOTHED_LOSS.replaced_by(_as_one_loss(SMOOTHED_LOSS.current())))

    def flush(self) -> None:
        pass


def _as_one_loss(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap the smoothed loss so that lazy logits go into a single `cross_entropy`."""

    def call(self: Any, model_output: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        is_lazy = isinstance(logits, LazyOutput) and logits._pending
        is_known = not args and kwargs.keys() <= {"shift_labels", "num_items_in_batch"}
        if not (is_lazy and is_known and labels.shape == logits.shape[:-1]):
            return original(self, model_output, labels, *args, **kwargs)
        if kwargs.get("shift_labels"):
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        is_counted = labels != self.ignore_index
        total = functional.cross_entropy(
            logits.float().flatten(0, -2),
            torch.where(is_counted, labels.clamp(min=0), -1).flatten(),
            ignore_index=-1,
            reduction="sum",
            label_smoothing=self.epsilon,
        )
        items = kwargs.get("num_items_in_batch")
        items = is_counted.sum() if items is None else items
        return total / (items.to(total.device) if torch.is_tensor(items) else items)

    return call
