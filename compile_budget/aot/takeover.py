"""Stand in for the "inductor" backend, in every thread."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from compile_budget.aot.dynamo import forget_compiled_code

# It gets the graph, its inputs and the Inductor settings given to `torch.compile`.
StandIn = Callable[[fx.GraphModule, Sequence[Any], Mapping[str, Any]], Any]
_Wrapper: Any = torch._TorchCompileInductorWrapper
_inductor = _Wrapper.__call__


def replace_inductor(stand_in: StandIn | None) -> None:
    """None puts Inductor back. Code that was compiled before is dropped either way."""

    # Named like the method that it replaces, which is how `compile_call` finds it on the stack.
    def __call__(self: Any, module: fx.GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        # A subclass compiles ahead of time, for inference.
        if stand_in is None or type(self) is not _Wrapper:
            return _inductor(self, module, inputs, **extra)
        return stand_in(module, inputs, self.config | (extra.get("config_patches") or {}))

    _Wrapper.__call__ = _inductor if stand_in is None else __call__
    forget_compiled_code()
