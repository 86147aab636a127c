"""Run calls that the limit covers but no plan can lower.

These are generation, and the calls of a frozen model that has no blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from compile_budget.config.options import Options
from compile_budget.integrations import transformers
from compile_budget.integrations.model import shapes_among
from compile_budget.ir.sizes import device_of
from compile_budget.step import profile
from compile_budget.step.controller import controller_of
from compile_budget.step.starting import Start


def run_unplanned(
    model: nn.Module, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run the model in eager, with its memory held against the limit, and return its output."""
    first = next(model.parameters(), None)
    if first is None or first.is_meta or profile.current.get():
        return model._call_impl(*args, **kwargs)
    name = options.name or type(model).__name__

    def start() -> Start:
        inputs, cached = shapes_among(args, kwargs), transformers.cached_length(args, kwargs)
        inputs += [torch.empty(*inputs[0].shape[:1], cached, device="meta")] if cached else []
        return Start(model, ("unplanned", cached > 0), name, options, None, inputs, False)

    with controller_of(device_of([first])).beside(name, options, start):
        return model._call_impl(*args, **kwargs)
