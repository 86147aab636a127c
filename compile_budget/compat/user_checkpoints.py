"""How Dynamo traces a model that was not written for it, under a limit on the device."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Protocol
from weakref import WeakSet

from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import ConstantVariable
from torch._higher_order_ops.wrap import TagActivationCheckpoint

from compile_budget.compat.frames import converting_backend
from compile_budget.compat.patches import TRACE_CHECKPOINT, TRACE_FUNCTION, TRACE_LOGGER

_chunked: WeakSet[CodeType] = WeakSet()  # the forwards that tracing has stopped at


class CheckpointListener(Protocol):
    def governs(self, backend: Any) -> bool: ...

    def found_checkpoint(self, backend: Any, chunked: str | None) -> None:
        """It gets the name of a function that works in chunks, or None for a checkpoint."""


def has_own_chunks(code: CodeType) -> bool:
    return code in _chunked


@contextmanager
def tracing_user_checkpoints(listener: CheckpointListener) -> Iterator[None]:
    """Other backends' frames are traced as before."""
    trace_checkpoint, trace_function = TRACE_CHECKPOINT.current(), TRACE_FUNCTION.current()
    trace_logger = TRACE_LOGGER.current()

    def checkpoint(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        # A `context_fn` may do more than choose what is saved.
        if "context_fn" in kwargs or not listener.governs(converting_backend()):
            return trace_checkpoint(self, tracer, args, kwargs)
        listener.found_checkpoint(converting_backend(), None)
        _, for_the_function = TagActivationCheckpoint.divide_kwargs(kwargs)
        return args[0].call_function(tracer, [*args[1:]], for_the_function)

    def function(self: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        """A loop over chunks would be unrolled, and compiled again for each number of them."""
        code = getattr(self.fn_cls.forward, "__code__", None)
        if (
            code
            and _loops(code)
            and not tracer.one_graph
            and listener.governs(converting_backend())
        ):
            _chunked.add(code)
            listener.found_checkpoint(converting_backend(), self.fn_cls.__name__)
            raise Unsupported(f"compile_budget leaves {self.fn_cls.__name__} uncompiled.")
        return trace_function(self, tracer, *args, **kwargs)

    def logger(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Hugging Face's `warning_once` can be said now. A graph break would expose the logits."""
        is_fixed = not kwargs and all(each.is_python_constant() for each in args)
        if not (name.endswith("_once") and is_fixed and listener.governs(converting_backend())):
            return trace_logger(self, tracer, name, args, kwargs)
        getattr(self.value, name)(*(each.as_python_constant() for each in args))
        return ConstantVariable.create(None)

    with (
        TRACE_LOGGER.replaced_by(logger),
        TRACE_CHECKPOINT.replaced_by(checkpoint),
        TRACE_FUNCTION.replaced_by(function),
    ):
        yield


def _loops(code: CodeType) -> bool:
    names = (instruction.opname for instruction in dis.get_instructions(code))
    return "range" in code.co_names and "FOR_ITER" in names
