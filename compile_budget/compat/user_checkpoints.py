"""Change how Dynamo traces a model that was not written for it, under a limit on the device.

This covers the user's own checkpointing and chunking, and calls of loggers.
"""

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

# These are the forwards of the autograd functions that were left uncompiled for their loops.
_chunked: WeakSet[CodeType] = WeakSet()


class CheckpointListener(Protocol):
    """The callbacks that `tracing_user_checkpoints` calls while Dynamo traces."""

    def governs(self, backend: Any) -> bool:
        """Return whether to change how the frames of this backend wrapper are traced."""

    def found_checkpoint(self, backend: Any, chunked: str | None) -> None:
        """Take note of the user's own checkpointing or chunking.

        `chunked` names the autograd function that works in chunks, or is None for a checkpoint.
        """


def has_own_chunks(code: CodeType) -> bool:
    """Return whether `code` is an autograd function's forward whose loop stopped a trace."""
    return code in _chunked


@contextmanager
def tracing_user_checkpoints(listener: CheckpointListener) -> Iterator[None]:
    """Change how Dynamo traces the frames that `listener` governs, inside this context.

    A checkpoint becomes a plain call, an autograd function that loops over chunks is left
    uncompiled, and `warning_once` does not break the graph. Other frames are traced as before.
    """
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
        """Break the graph at a loop over chunks, which would compile anew for each chunk count.

        Dynamo would unroll it. Under `fullgraph=True` no break is allowed, so it is traced.
        """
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
        """Run Hugging Face's `warning_once` now, as a graph break would expose the logits."""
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
    """Return whether the code has a `for` loop and uses `range`, which we take for chunking."""
    names = (instruction.opname for instruction in dis.get_instructions(code))
    return "range" in code.co_names and "FOR_ITER" in names
