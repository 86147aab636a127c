"""Report the frames that Dynamo gives up on, of which it tells no backend."""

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

# This is Dynamo's default. Any other value is the user's choice, which we respect.
_DEFAULT_RECOMPILE_LIMIT = 8
# Of Dynamo's reasons for not even tracing a frame, those with these words concern the user's code.
_UNTRACED = ("dispatch mode", "tracing is disabled")
# The first strategy also skips all that the frame calls. The second skips only the frame itself.
_SKIP_ALL = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
_SKIP = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
# This is the `cause` for the `forward` of a `torch.nn` module. Messages recognise it by its text.
TORCH_MODULE_CAUSE = "Dynamo does not start in one of torch's own modules"


class Skipped(NamedTuple):
    """A frame that Dynamo leaves uncompiled, and the reason."""

    code: CodeType
    cause: str
    limit: str | None = None  # This names the Dynamo setting that was exceeded, if any.
    guard: str | None = None  # This guard caused most of the recent recompiles, if any did.


class FrameListener(Protocol):
    """The callbacks that `listening` calls while Dynamo converts a frame.

    `backend` is torch's backend wrapper, which stands for one `torch.compile` call.
    """

    def may_compile_again(self, backend: Any, code: CodeType, guard: str | None) -> bool:
        """Return whether to exceed Dynamo's default limit. `guard` keeps failing, if given."""

    def goes_on_after(self, error: Exception, code: CodeType) -> bool:
        """Return whether a frame that Dynamo has failed on should run uncompiled, and not raise."""

    def skipped(self, backend: Any, frame: Skipped) -> None:
        """Take note of a frame that Dynamo has left uncompiled."""

    def is_left_alone(self, backend: Any, code: CodeType) -> bool:
        """Return whether this code, and all that it calls, should run uncompiled."""


class _Converting(threading.local):
    """What we know of the frame that Dynamo is converting in this thread."""

    backend: Any = None
    error: Exception | None = None
    limit: str | None = None
    code: Any = None
    guard: str | None = None


_now = _Converting()


def converting_backend() -> Any:
    """Return torch's backend wrapper for the frame that is being traced, or None."""
    return _now.backend


@contextmanager
def listening(listener: FrameListener) -> Iterator[None]:
    """Consult `listener` about every frame that Dynamo converts inside this context.

    It also gets other backends' frames, which pass through unchanged if it declines them.
    """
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
            if result.guarded_code is None and (skipped := _why_skipped(frame, result, now)):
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
    """Return the Python value whose guard has caused most of the recent recompiles, or None.

    Guards on shapes do not count, as those recompiles come to an end.
    """
    failures = torch._dynamo.utils.guard_failures.get(code, ())[-_DEFAULT_RECOMPILE_LIMIT:]
    guards = [plain_guard(str(each)) for each in failures]
    causes = Counter(x.partition(" == ")[0] for x in guards if " == " in x and "size()" not in x)
    return next((x for x, count in causes.items() if 2 * count > len(guards)), None)


def _why_skipped(frame: Any, result: Any, now: _Converting) -> Skipped | None:
    """Return why Dynamo left the frame uncompiled, or None if that is not worth reporting."""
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
        return None if module.endswith(".container") else Skipped(code, TORCH_MODULE_CAUSE)
    if module.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return None
    reason = getattr(result, "skip_reason", None) or ""  # Torch has this from 2.13 on.
    return Skipped(code, reason) if any(words in reason for words in _UNTRACED) else None
