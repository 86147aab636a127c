"""What Dynamo does with a frame and tells no backend: giving up on it."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from compile_budget.compat.dynamo import plain_guard
from compile_budget.compat.patches import COMPILE_FRAME, CONVERT_FRAME, RECOMPILE_LIMIT

_DEFAULT_RECOMPILE_LIMIT = 8
# Of the reasons for which a frame is not even traced, those that concern the user's own code.
_UNTRACED = ("dispatch mode", "tracing is disabled")
_SKIP_ALL = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
_SKIP = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
TORCHS_OWN = "Dynamo does not start in one of torch's own modules"


class Skipped(NamedTuple):
    code: CodeType
    cause: str
    limit: str | None = None  # the name of the setting that was exceeded
    guard: str | None = None  # that has failed for nearly every compile


class FrameListener(Protocol):
    """`backend` is the object that stands for a `torch.compile` call."""

    def may_compile_again(self, backend: Any, code: CodeType, guard: str | None) -> bool:
        """Whether to go beyond Dynamo's default limit. `guard` is one that keeps failing."""

    def goes_on_after(self, error: Exception, code: CodeType) -> bool:
        """Whether a frame that Dynamo has failed on is to run uncompiled."""

    def skipped(self, backend: Any, frame: Skipped) -> None: ...

    def is_left_alone(self, backend: Any, code: CodeType) -> bool:
        """Whether it, and all that it calls, is to run uncompiled."""


class _Converting(threading.local):
    backend: Any = None
    error: Exception | None = None
    limit: str | None = None
    code: Any = None
    guard: str | None = None


_now = _Converting()


def converting_backend() -> Any:
    """The object that stands for the `torch.compile` call whose frame is being traced."""
    return _now.backend


@contextmanager
def listening(listener: FrameListener) -> Iterator[None]:
    """Other backends' frames pass through unchanged."""
    convert, compile_frame = CONVERT_FRAME.current(), COMPILE_FRAME.current()
    exceeds, now = RECOMPILE_LIMIT.current(), _now

    def converted(self: Any, frame: Any, *args: Any) -> Any:
        before = vars(now).copy()
        vars(now).clear()
        now.backend, now.code = innermost_backend(self), frame.f_code
        try:
            if listener.is_left_alone(now.backend, frame.f_code):
                return ConvertFrameReturn(_SKIP_ALL, apply_to_code=False)
            try:
                result = convert(self, frame, *args)
            except Exception as error:
                if not listener.goes_on_after(error, frame.f_code):
                    raise
                return ConvertFrameReturn(_SKIP)
            if result.guarded_code is None and (skipped := _why(frame, result, now)):
                listener.skipped(now.backend, skipped)
            return result
        finally:
            vars(now).clear()
            vars(now).update(before)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        try:
            return compile_frame(*args, **kwargs)
        except Exception as error:
            now.error = error
            raise

    def exceeded(*args: Any) -> tuple[bool, str]:
        config = torch._dynamo.config
        found = exceeds(*args)
        is_default = config.recompile_limit == _DEFAULT_RECOMPILE_LIMIT
        now.guard = _keeps_failing(now.code) if found[0] and now.code else None
        if found[0] and is_default and listener.may_compile_again(now.backend, now.code, now.guard):
            # One more compile is cheaper than running out of memory.
            with config.patch(recompile_limit=config.accumulated_recompile_limit):
                found = exceeds(*args)
        now.limit = found[1] or None
        return found

    with (
        CONVERT_FRAME.replaced_by(converted),
        COMPILE_FRAME.replaced_by(compiled),
        RECOMPILE_LIMIT.replaced_by(exceeded),
    ):
        yield


def _keeps_failing(code: CodeType) -> str | None:
    """Return a guard on a Python value that has caused most compiles. Shapes come to an end."""
    failures = torch._dynamo.utils.guard_failures.get(code, ())[-_DEFAULT_RECOMPILE_LIMIT:]
    guards = [plain_guard(str(each)) for each in failures]
    causes = Counter(x.partition(" == ")[0] for x in guards if " == " in x and "size()" not in x)
    return next((x for x, count in causes.items() if 2 * count > len(guards)), None)


def _why(frame: Any, result: Any, now: _Converting) -> Skipped | None:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if now.limit:
        return Skipped(
            code, f"it has reached torch._dynamo.config.{now.limit}", now.limit, now.guard
        )
    if error := now.error:
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        return Skipped(code, f"{type(cause).__name__}: {first_line}")
    if code.co_name == "forward" and module.startswith("torch.nn.modules."):
        # A container computes nothing itself, and its children come here in their turn.
        return None if module.endswith(".container") else Skipped(code, TORCHS_OWN)
    if module.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return None
    reason = getattr(result, "skip_reason", None) or ""  # from torch 2.13 on
    return Skipped(code, reason) if any(words in reason for words in _UNTRACED) else None
