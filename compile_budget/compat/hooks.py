"""Notify any number of listeners of optimizer steps, backward passes and profiler starts.

Each hook is installed in torch once, while anyone listens, so listeners may come and go in any
order.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compile_budget.compat.patches import PROFILER_STARTS, RUN_BACKWARD

Tell = Callable[..., None]
_WARNINGS, _ERRORS = 1, 2  # These are c10's numbers for the levels of its C++ log.
_INPUTS = 4  # This is the position of `inputs` among the arguments of `_engine_run_backward`.


class BackwardEvent(NamedTuple):
    """The start or the end of a backward pass, with the error that ended it, if any."""

    has_ended: bool
    inputs: Sequence[Any] = ()  # At the start, these are the caller's `inputs=`, if any.
    error: BaseException | None = None


class Listeners:
    """A set of callbacks that share one hook into torch.

    `hook_in` installs the hook for the first listener. It takes the function that notifies them
    all, and an `ExitStack` that is closed when the last one leaves.
    """

    def __init__(self, hook_in: Callable[[Tell, ExitStack], None]) -> None:
        self._hook_in, self._hooks, self._lock = hook_in, ExitStack(), threading.RLock()
        self._listeners: dict[object, Tell] = {}

    @contextmanager
    def __call__(self, listener: Tell) -> Iterator[None]:
        """Keep `listener` registered inside this context."""
        with self._lock:
            if not self._listeners:
                self._hook_in(self._tell, self._hooks)
            self._listeners[key := object()] = listener
        try:
            yield
        finally:
            with self._lock:
                del self._listeners[key]
                if not self._listeners:
                    self._hooks.close()

    def _tell(self, *news: Any) -> None:
        """Call all listeners in the order in which they came, even if one raises."""
        with ExitStack() as stack:
            for key in reversed([*self._listeners]):
                stack.callback(self._tell_one, key, news)

    def _tell_one(self, key: object, news: Sequence[Any]) -> None:
        if listener := self._listeners.get(key):
            listener(*news)


def _into_optimizers(tell: Tell, hooks: ExitStack) -> None:
    before = torch.compiler.disable(lambda optimizer, *_: tell(False, optimizer))
    after = torch.compiler.disable(lambda optimizer, *_: tell(True, optimizer))
    hooks.enter_context(register_optimizer_step_pre_hook(before))
    hooks.enter_context(register_optimizer_step_post_hook(after))


def _into_backwards(tell: Tell, hooks: ExitStack) -> None:
    @torch.compiler.disable
    def told(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tell(
            BackwardEvent(False, args[_INPUTS] if len(args) > _INPUTS else kwargs.get("inputs", ()))
        )
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            tell(BackwardEvent(True, error=error))
            raise
        tell(BackwardEvent(True))
        return result

    hooks.enter_context(RUN_BACKWARD.replaced_by(functools.partial(told, RUN_BACKWARD.current())))


def _into_profilers(tell: Tell, hooks: ExitStack) -> None:
    @torch.compiler.disable
    def starting(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tell()
        return start(*args, **kwargs)

    for patch in PROFILER_STARTS:
        hooks.enter_context(patch.replaced_by(functools.partial(starting, patch.current())))


# A listener is called before and after each step, with whether it has ended and the optimizer.
on_optimizer_step = Listeners(_into_optimizers)
# A listener gets a `BackwardEvent` before and after each backward, in the thread that calls it.
on_backward = Listeners(_into_backwards)
# A listener is called without arguments before each profiler starts.
on_profiler_start = Listeners(_into_profilers)


def _into_the_cpp_log(_: Tell, hooks: ExitStack) -> None:
    """Raise the C++ log's level from warnings to errors until `hooks` is closed."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    hooks.callback(setattr, level, "value", level.value)
    level.value = _ERRORS if level.value == _WARNINGS else level.value


_quiet = Listeners(_into_the_cpp_log)


def without_cpp_warnings() -> AbstractContextManager[None]:
    """Return a context manager that silences the warnings in torch's C++ log.

    Those that torch raises as Python warnings are not affected.
    """
    return _quiet(lambda: None)
