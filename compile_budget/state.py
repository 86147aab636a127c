"""All that outlives a compile in this process. Anything else lasts for one `with` block."""

from __future__ import annotations

import atexit
import threading
from typing import Any, Protocol
from weakref import WeakSet

from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.dynamo import replace_inductor


class Running(Protocol):
    """Something that hooks into torch, or has rows that wait to be logged."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class State:
    def __init__(self) -> None:
        # By model: the options that its graphs were compiled with, and its step's `Spread`.
        self.planned_steps = WeakIdKeyDictionary()
        self.told = WeakIdKeyDictionary()  # by model: the topics that it was warned of
        self.scratch: dict[str, Any] = {}  # by kernel call
        self.optimizers: WeakSet[Any] = WeakSet()  # that were made under `enable`, or have stepped
        self.rates: dict[str, Any] = {}  # by a device's label
        self.shared_rates: set[str] = set()  # the labels of those that all ranks have agreed on
        self.enabled: Any = None
        self.profiling = threading.Lock()  # held by the one recorder that hooks into torch
        self.recorder: Any = None  # that recorder
        # The controllers, the devices' limits and the adoption of models, each under its own key.
        self.running: dict[Any, Running] = {}
        self.full_hosts: set[int] = set()  # each host_memory that was said to be full

    def reset(self) -> None:
        """Compiled code rests on the rest, so it goes too."""
        self.stop()
        vars(self).update(vars(State()))
        replace_inductor(None)

    def stop(self) -> None:
        while self.running:
            self.running.popitem()[1].close()

    def flush(self) -> None:
        for each in [*self.running.values()]:
            each.flush()


state = State()
atexit.register(lambda: state.stop())  # It writes the last rows, and ends any recording.
