"""A condition of ours on code that Dynamo has compiled. When it fails, Dynamo compiles again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

Variables = Mapping[str, Any]  # of the frame that is about to run
_REASON = "compile_budget: device_memory has another plan for this batch"


class _Asking(threading.local):
    is_for_dynamos_own = False


_asking = _Asking()


class Guards:
    """Those of one compile of a frame. They end when Dynamo drops its code."""

    def __init__(self, manager: Any, code: CodeType, backend: Any) -> None:
        self._manager, self.code, self.backend = weakref.ref(manager), code, backend

    @property
    def is_alive(self) -> bool:
        return self._manager() is not None

    def add(self, condition: Callable[[Variables], bool]) -> None:
        """It is asked only if all of Dynamo's own hold."""

        def guard(variables: Variables) -> bool:
            return _asking.is_for_dynamos_own or condition(variables)

        self._manager().root.add_epilogue_lambda_guard(guard, [_REASON], None)  # type: ignore[union-attr]

    def hold_for(self, variables: Variables) -> bool:
        """Whether Dynamo's own do. They cannot be asked from inside their own condition."""
        manager, _asking.is_for_dynamos_own = self._manager(), True
        try:
            with torch._C._EnableTorchFunction():  # as it was before the asking guard began
                return manager is not None and manager.check(variables)
        finally:
            _asking.is_for_dynamos_own = False

    def read(self, source: CodeType, variables: Variables) -> Any:
        """The value of an expression such as `L['x'].size()[1]`."""
        manager: Any = self._manager()
        return eval(source, manager.global_scope, {**manager.closure_vars, "L": variables})
