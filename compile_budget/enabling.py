"""`enable` and `disable`: the budget behind the plain "inductor" backend."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from compile_budget.aot.compilers import Compiled
from compile_budget.aot.takeover import replace_inductor
from compile_budget.backend import compile_with, resolve_settings

logger = logging.getLogger(__name__)


class Enabled:
    """In force from the moment it is made. Leaving its `with` block restores what came before."""

    current: Enabled | None = None

    def __init__(self, given: Mapping[str, Any]) -> None:
        resolve_settings(given)
        self._given = given
        self._before, self._was_used = Enabled.current, False
        _switch_to(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.warn_if_unused()
        _switch_to(self._before)

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], inductor: Mapping[str, Any]
    ) -> Compiled:
        self._was_used = True
        return compile_with(resolve_settings(self._given).with_inductor(inductor), module, inputs)

    def warn_if_unused(self) -> None:
        if not self._was_used:
            logger.warning(
                "Nothing was compiled while enable() was in force, so its options had no effect. "
                "torch.compile waits for a model's first call: train before undoing enable(). "
                "With Hugging Face Trainer, set torch_compile=True."
            )


def _switch_to(enabled: Enabled | None) -> None:
    Enabled.current = enabled
    replace_inductor(enabled.compile if enabled else None)


def disable() -> None:
    if Enabled.current is not None:
        Enabled.current.warn_if_unused()
        _switch_to(None)


@atexit.register
def _warn_at_exit() -> None:
    # A data loader's workers run the script's top level too, and compile nothing.
    if Enabled.current is not None and multiprocessing.parent_process() is None:
        Enabled.current.warn_if_unused()
