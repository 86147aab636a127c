"""Tell any number of listeners of optimizers' steps, of backwards and of profilers.

Torch is hooked into once, while anyone listens, so listeners may come and go in any order.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compile_budget.compat.patches import PROFILER_STARTS, RUN_BACKWARD

Tell = Callable[..., None]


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
        for key, listener in [*self._listeners.items()]:
            if key in self._listeners:
                listener(*news)


def _into_optimizers(tell: Tell, hooks: ExitStack) -> None:
    before = torch.compiler.disable(lambda optimizer, *_: tell(False, optimizer))
    after = torch.compiler.disable(lambda optimizer, *_: tell(True, optimizer))
    hooks.enter_context(register_optimizer_step_pre_hook(before))
    hooks.enter_context(register_optimizer_step_post_hook(after))


def _into_backwards(tell: Tell, hooks: ExitStack) -> None:
    @torch.compiler.disable
    def ending(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            tell(error)
            raise
        tell(None)
        return result

    hooks.enter_context(RUN_BACKWARD.replaced_by(functools.partial(ending, RUN_BACKWARD.current())))


def _into_profilers(tell: Tell, hooks: ExitStack) -> None:
    @torch.compiler.disable
    def starting(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tell()
        return start(*args, **kwargs)

    for patch in PROFILER_STARTS:
        hooks.enter_context(patch.replaced_by(functools.partial(starting, patch.current())))


# Before and after each step. A listener gets whether the step has ended, and the optimizer.
told_of_optimizers = Listeners(_into_optimizers)
# At the end of each, in the thread that called it. A listener gets its error, or None.
told_of_backwards = Listeners(_into_backwards)
# Before each one starts.
told_of_profilers = Listeners(_into_profilers)
