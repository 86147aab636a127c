"""Tell any number of listeners of optimizers' steps, of backwards and of profilers.

Torch is hooked into once, while anyone listens, so listeners may come and go in any order.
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
_WARNINGS, _ERRORS = 1, 2  # levels of the C++ log
_INPUTS = 4  # their place among the arguments of the engine


class BackwardEvent(NamedTuple):
    has_ended: bool
    inputs: Sequence[Any] = ()  # with respect to which it differentiates, if they are given
    error: BaseException | None = None


class Listeners:
    def __init__(self, hook_in: Callable[[Tell, ExitStack], None]) -> None:
        self._hook_in, self._hooks, self._lock = hook_in, ExitStack(), threading.RLock()
        self._listeners: dict[object, Tell] = {}

    @contextmanager
    def __call__(self, listener: Tell) -> Iterator[None]:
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
        """All are told in the order in which they came, even if one raises."""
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


# Before and after each step. A listener gets whether the step has ended, and the optimizer.
told_of_optimizers = Listeners(_into_optimizers)
# Before and after each, in the thread that calls it. A listener gets a `BackwardEvent`.
told_of_backwards = Listeners(_into_backwards)
# Before each one starts.
told_of_profilers = Listeners(_into_profilers)


def _into_the_cpp_log(_: Tell, hooks: ExitStack) -> None:
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    hooks.callback(setattr, level, "value", level.value)
    level.value = _ERRORS if level.value == _WARNINGS else level.value


_quiet = Listeners(_into_the_cpp_log)


def without_cpp_warnings() -> AbstractContextManager[None]:
    """Those that torch raises as Python warnings are not affected."""
    return _quiet(lambda: None)
