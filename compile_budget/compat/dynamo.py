"""Dynamo's state and caches, where its interface for backends falls short."""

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

Resolve = Callable[[Mapping[str, Any]], Settings]
# It gets the graph, its inputs and the Inductor settings given to `torch.compile`.
StandIn = Callable[[fx.GraphModule, Sequence[Any], Mapping[str, Any]], Any]
_Wrapper: Any = torch._TorchCompileInductorWrapper
_inductor = INDUCTOR_BACKEND.current()
UNASKED_SETTINGS = {
    # A script that did not ask to be compiled may add hooks at any time.
    "skip_nnmodule_hook_guards": False,
    # A compile may ask Dynamo to trace a float anew, and ours come when Dynamo has finished.
    "specialize_float": True,
}
# Gradients leave block by block, so DDP has no need to cut a graph into buckets.
BLOCK_SETTINGS = UNASKED_SETTINGS | {"optimize_ddp": False, "suppress_errors": False}
# The frame, our variable and an argument. With more, the function itself has called `locals()`.
_OUR_REFERENCES = 3
_WRAPPERS = (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper)


def frames() -> Iterator[FrameType]:
    """The running calls, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> list[Any]:
    """Before Python 3.13, the frame would go on holding them after the function has let go."""
    variables, code = frame.f_locals, frame.f_code
    values = [*variables.values()]
    is_a_copy = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(variables) <= _OUR_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values


def compile_call() -> Any:
    """The object that stands for the `torch.compile` call being served, or None."""
    callers = (
        frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == "__call__"
    )
    return next((caller for caller in callers if isinstance(caller, _WRAPPERS)), None)


def is_compiling() -> bool:
    """DDP runs each bucket's graph on fake tensors while it compiles the next."""
    return TracingContext.try_get() is not None


def is_dynamo_active() -> bool:
    """Whether it would compile the next function that is called."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


skip_code(is_dynamo_active.__code__)


def has_compiled_code(code: CodeType) -> bool:
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def failing_guard(code: CodeType, variables: Mapping[str, Any]) -> str:
    """Return why the newest trace of this code does not serve a call with these variables."""
    entry = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)[0]
    parts = entry.guard_manager.check_verbose(variables).verbose_code_parts
    return plain_guard(parts[0] if parts else "")


def plain_guard(text: str) -> str:
    """Return it without Dynamo's numbering and comments."""
    first = text.strip().partition("\n")[0].partition("  #")[0]
    return re.sub(r"^\d+/\d+: |L\['(\w+)'\]", lambda found: found[1] or "", first).strip()


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def left_to_dynamo() -> list[str]:
    """The modules of the running functions that are compiled, or that must not be."""
    wrappers = (x for x in frames() if x.f_globals is vars(torch._dynamo.eval_frame))
    return [str(getattr(x.f_locals.get("fn"), "__module__", None)) for x in wrappers]


def hints_in(shape_env: Any) -> Mapping[Any, Any]:
    """Each symbol's number in the batch that was traced."""
    hints = getattr(shape_env, "backed_var_to_val", None)
    return shape_env.var_to_val if hints is None else hints


def feeds_compiled_code(module: fx.GraphModule) -> bool:
    """DDP says that each bucket's graph ends in a break, even the last."""
    buckets = (x.f_locals for x in frames() if x.f_code is SubmodCompiler.run_node.__code__)
    if bucket := next(buckets, None):
        return any(x.op == "call_module" and x > bucket["n"] for x in bucket["n"].graph.nodes)
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def is_dynamos_signal(error: Exception) -> bool:
    """Dynamo steers itself with exceptions, which must reach it untouched."""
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
    """Fix a compiled model's settings when it first compiles.

    Dynamo reuses code when two `torch.compile` calls have equal arguments. A dict, variable or
    file that was edited in between, or a changed global budget, would then be ignored.
    """
    wrapper = compile_call()
    if not isinstance(wrapper, torch._TorchCompileWrapper) or dict(wrapper.kwargs) != arguments:
        return resolve(arguments)
    return settings_of(wrapper, resolve)


def settings_of(wrapper: Any, resolve: Resolve) -> Settings:
    if not isinstance(wrapper.kwargs, _Settled):
        wrapper.kwargs = _Settled(wrapper.kwargs, resolve)
    return wrapper.kwargs.settings


def is_inductor(backend: Any) -> bool:
    return type(backend) is _Wrapper


@contextmanager
def many_variants() -> Iterator[None]:
    """Let a sweep compile one model many ways. By default the ninth runs uncompiled."""
    torch._dynamo.reset()
    with torch._dynamo.config.patch(
        recompile_limit=4096,
        accumulated_recompile_limit=4096,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
        # Otherwise bookkeeping in a block's forward breaks the checkpointed baseline's graph.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    ):
        yield


def replace_inductor(stand_in: StandIn | None) -> None:
    """None puts Inductor back. Code that was compiled before is dropped either way."""

    # Named like the method that it replaces, which is how `compile_call` finds it on the stack.
    def __call__(self: Any, module: fx.GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        # A subclass compiles ahead of time, for inference.
        if stand_in is None or type(self) is not _Wrapper:
            return _inductor(self, module, inputs, **extra)
        return stand_in(module, inputs, self.config | (extra.get("config_patches") or {}))

    INDUCTOR_BACKEND.replace_for_good(_inductor if stand_in is None else __call__)
    torch._dynamo.reset()


@contextmanager
def without_dynamos_advice() -> Iterator[None]:
    """It is for those who asked for a compile, and speaks of code that the script did not write."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo (detected a call|does not know how)", UserWarning)
        yield
