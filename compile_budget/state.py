"""All that outlives a compile in this process. Anything else lasts for one `with` block."""

from __future__ import annotations

import atexit
import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.dynamo import replace_inductor
from compile_budget.log import Batches

if TYPE_CHECKING:
    from compile_budget.backend import Enabled
    from compile_budget.device.protocol import Scratch
    from compile_budget.runtime.monitor import Monitor
    from compile_budget.runtime.window import ExactWindow, Window


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The autograd nodes whose backward has not yet run.
        self.waiting: WeakKeyDictionary[Any, Monitor] = WeakKeyDictionary()
        self.window: Window | None = None  # around the step that is being measured
        self.steps_to_measure = 0  # even if their first call is not new
        self.is_in_a_forward = False  # no backward has begun since the last call
        self.outputs: list[ref[Any]] = []  # of the last call


class State:
    def __init__(self) -> None:
        # By model: the options that its graphs were compiled with, and its step's `Spread`.
        self.planned_steps = WeakIdKeyDictionary()
        self.told = WeakIdKeyDictionary()  # by model: the topics that it was warned of
        self.scratch: dict[str, Scratch] = {}  # by kernel call
        self.enabled: Enabled | None = None
        self.thread = _ThisThread()
        self.measured_rows = Batches("measured_steps")
        self.profiling = threading.Lock()  # held by the one window that hooks into torch
        self.profiled: ExactWindow | None = None  # that window
        self.warm_devices: set[str] = set()  # which have run a whole step
        self.full_hosts: set[int] = set()  # each host_memory that was said to be full

    def reset(self) -> None:
        """Compiled code rests on the rest, so it goes too."""
        if self.thread.window:
            self.thread.window.make_way()
        self.measured_rows.flush()
        vars(self).update(vars(State()))
        replace_inductor(None)


state = State()
atexit.register(lambda: state.measured_rows.flush())
