"""The process-wide state that outlives a compile. All other state lasts for one `with` block."""

from __future__ import annotations

import atexit
import threading
from typing import Any, Protocol
from weakref import WeakSet

from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.dynamo import replace_inductor

ADOPTION = "adoption"  # the key in `State.running` of the object that takes over models


class Running(Protocol):
    """A component that has hooks in torch to remove, or log rows that wait to be written."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class State:
    """The caches, installed hooks and plans that all compiles in this process share."""

    def __init__(self) -> None:
        # By model: the options that its graphs were compiled with, and its `StepLimit`.
        self.planned_steps = WeakIdKeyDictionary()
        self.told = WeakIdKeyDictionary()  # by model: the topics that it was warned of
        self.scratch: dict[str, Any] = {}  # scratch memory, by kernel call
        self.optimizers: WeakSet[Any] = WeakSet()  # created under `enable`, or that have stepped
        self.rates: dict[str, Any] = {}  # measured speeds, by a device's label
        self.shared_rates: set[str] = set()  # the labels of those that all ranks have agreed on
        self.enabled: Any = None  # the `backend.Enabled` that is in force
        self.profiling = threading.Lock()  # held by the one recorder that hooks into torch
        self.recorder: Any = None  # that recorder
        # The controllers, the devices' limits and the adoption of models, each under its own key.
        self.running: dict[Any, Running] = {}
        self.full_hosts: set[int] = set()  # each `host_memory` that was reported as full

    def reset(self) -> None:
        """Return to the initial state, and drop compiled code, which depends on the old state."""
        self.stop()
        vars(self).update(vars(State()))
        replace_inductor(None)

    def stop(self) -> None:
        """Close every running component, the newest first."""
        while self.running:
            self.running.popitem()[1].close()

    def flush(self) -> None:
        """Write the log rows that the running components still hold."""
        for each in [*self.running.values()]:
            each.flush()


state = State()
atexit.register(lambda: state.stop())  # It writes the last rows, and ends any recording.
