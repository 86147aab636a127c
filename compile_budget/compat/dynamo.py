"""Access to Dynamo's state and caches, where its interface for backends falls short."""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.distributed import SubmodCompiler
from torch._dynamo.eval_frame import skip_code
from torch._guards import TracingContext

from compile_budget.compat.patches import INDUCTOR_BACKEND
from compile_budget.config.settings import SAVED_SETTINGS, Settings
from compile_budget.errors import UsageError

# It turns the keyword arguments of a `torch.compile` call into our settings.
Resolve = Callable[[Mapping[str, Any]], Settings]
# It compiles in Inductor's place, given the graph, its inputs and the Inductor settings that were
# passed to `torch.compile`.
StandIn = Callable[[fx.GraphModule, Sequence[Any], Mapping[str, Any]], Any]
_Wrapper: Any = torch._TorchCompileInductorWrapper
_inductor = INDUCTOR_BACKEND.current()
# Dynamo gets this config when we compile a model that the script did not ask to compile.
IMPLICIT_COMPILE_SETTINGS = {
    # A script that did not ask to be compiled may add hooks at any time.
    "skip_nnmodule_hook_guards": False,
    # With symbolic floats, a compile may ask Dynamo to trace again. Ours run after it has finished.
    "specialize_float": True,
}
# Dynamo gets this config when we trace a block. Gradients leave block by block, so DDP has no need
# to cut a graph into buckets. Errors must reach us, so that we know when a trace has failed.
BLOCK_SETTINGS = IMPLICIT_COMPILE_SETTINGS | {"optimize_ddp": False, "suppress_errors": False}
# In `variables_of`, the frame, our variable and `getrefcount`'s argument refer to the dict. With
# more references, the frame's function has itself called `locals()`.
_OUR_REFERENCES = 3
# `torch.compile` wraps its backend in one of these. The second is for Inductor.
_WRAPPERS = (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper)


def frames() -> Iterator[FrameType]:
    """Yield this thread's running Python frames, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> list[Any]:
    """Return the values of the frame's local variables, without prolonging their lives.

    Before Python 3.13, reading `f_locals` leaves a copy on the frame. We empty it, or it would go
    on holding the values after the function has let go of them.
    """
    variables, code = frame.f_locals, frame.f_code
    values = [*variables.values()]
    is_a_copy = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(variables) <= _OUR_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values


def current_compile_call() -> Any:
    """Return torch's backend wrapper for the `torch.compile` call being served, or None."""
    callers = (
        frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == "__call__"
    )
    return next((caller for caller in callers if isinstance(caller, _WRAPPERS)), None)


def is_compiling() -> bool:
    """Return whether a compile is in progress in this thread.

    Compiled code can be called then: DDP runs each bucket's graph on fake tensors while it compiles
    the next.
    """
    return TracingContext.try_get() is not None


def is_dynamo_active() -> bool:
    """Return whether Dynamo would compile the next function that is called."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


skip_code(is_dynamo_active.__code__)


def has_compiled_code(code: CodeType) -> bool:
    """Return whether Dynamo's cache holds an entry for this code object."""
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def failing_guard(code: CodeType, variables: Mapping[str, Any]) -> str:
    """Return the guard on which the newest trace of `code` fails for these local variables.

    The text is empty if no guard fails. The code must have been compiled.
    """
    entry = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)[0]
    parts = entry.guard_manager.check_verbose(variables).verbose_code_parts
    return plain_guard(parts[0] if parts else "")


def plain_guard(text: str) -> str:
    """Return the first line of a guard's text, without Dynamo's numbering, `L[...]` and comment."""
    first = text.strip().partition("\n")[0].partition("  #")[0]
    return re.sub(r"^\d+/\d+: |L\['(\w+)'\]", lambda found: found[1] or "", first).strip()


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def modules_of_dynamo_callers() -> list[str]:
    """Return the module names of the running functions that Dynamo has wrapped.

    These are the functions under `torch.compile`, and those under `torch.compiler.disable`.
    """
    wrappers = (x for x in frames() if x.f_globals is vars(torch._dynamo.eval_frame))
    return [str(getattr(x.f_locals.get("fn"), "__module__", None)) for x in wrappers]


def hints_in(shape_env: Any) -> Mapping[Any, Any]:
    """Return the value that each of the `ShapeEnv`'s symbols had in the batch that was traced."""
    hints = getattr(shape_env, "backed_var_to_val", None)
    return shape_env.var_to_val if hints is None else hints


def feeds_compiled_code(module: fx.GraphModule) -> bool:
    """Return whether more of the compiled function follows this graph, as after a graph break.

    DDP says that each bucket's graph ends in a break, even the last, so there we look for a later
    bucket.
    """
    buckets = (x.f_locals for x in frames() if x.f_code is SubmodCompiler.run_node.__code__)
    if bucket := next(buckets, None):
        return any(x.op == "call_module" and x > bucket["n"] for x in bucket["n"].graph.nodes)
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def is_dynamos_signal(error: Exception) -> bool:
    """Return whether Dynamo uses this exception for control flow, and must get it untouched."""
    return isinstance(error, (torch._dynamo.exc.RestartAnalysis, torch._dynamo.exc.SkipFrame))


class _Settled(dict[str, Any]):
    """The keyword arguments of a `torch.compile` call, compared by the settings that they gave.

    Models that version 0.2.0 saved whole name this class, so it keeps its name and its module.
    """

    def __init__(self, arguments: Mapping[str, Any], resolve: Resolve) -> None:
        super().__init__(arguments)
        self.resolve, self.settings = resolve, resolve(arguments)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, _Settled):
            return self.settings == other.settings
        try:
            return self.settings == self.resolve(other)
        except UsageError:
            return False  # Dynamo then calls the backend, which reports it.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, ({**self, SAVED_SETTINGS: self.settings.as_data()},)


def settled(arguments: Mapping[str, Any], resolve: Resolve) -> Settings:
    """Return the settings for a backend's keyword arguments, frozen at the model's first compile.

    Dynamo reuses code when two `torch.compile` calls have equal arguments. Without the freezing, a
    dict, variable or file edited in between, or a changed global budget, would be ignored.
    """
    wrapper = current_compile_call()
    if not isinstance(wrapper, torch._TorchCompileWrapper) or dict(wrapper.kwargs) != arguments:
        return resolve(arguments)
    return settings_of(wrapper, resolve)


def settings_of(wrapper: Any, resolve: Resolve) -> Settings:
    """Return the settings of torch's backend wrapper, which the first call resolves and freezes."""
    if not isinstance(wrapper.kwargs, _Settled):
        wrapper.kwargs = _Settled(wrapper.kwargs, resolve)
    return wrapper.kwargs.settings


def is_inductor(backend: Any) -> bool:
    """Return whether `backend` is torch's wrapper for Inductor, and not a subclass of it."""
    return type(backend) is _Wrapper


@contextmanager
def many_variants() -> Iterator[None]:
    """Reset Dynamo, and let a sweep compile one model many ways.

    By default the ninth variant would run uncompiled. Here, reaching the limit is an error.
    """
    torch._dynamo.reset()
    with torch._dynamo.config.patch(
        # These limits are far above the number of variants in a sweep.
        recompile_limit=4096,
        accumulated_recompile_limit=4096,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
        # Otherwise bookkeeping in a block's forward breaks the checkpointed baseline's graph.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    ):
        yield


def replace_inductor(stand_in: StandIn | None) -> None:
    """Send Inductor's `torch.compile` calls to `stand_in`, or to Inductor again if it is None.

    Code that was compiled before is dropped either way.
    """

    # It is named like the method that it replaces, so that `current_compile_call` finds it.
    def __call__(self: Any, module: fx.GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        # A subclass compiles ahead of time, for inference.
        if stand_in is None or type(self) is not _Wrapper:
            return _inductor(self, module, inputs, **extra)
        return stand_in(module, inputs, self.config | (extra.get("config_patches") or {}))

    INDUCTOR_BACKEND.replace_for_good(_inductor if stand_in is None else __call__)
    torch._dynamo.reset()


@contextmanager
def without_dynamos_advice() -> Iterator[None]:
    """Silence Dynamo's warnings about calls that it cannot trace well.

    They are meant for those who asked for a compile, and speak of code that the script did not
    write.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo (detected a call|does not know how)", UserWarning)
        yield
