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
    import torch

    from compile_budget.backend import Enabled
    from compile_budget.device.protocol import Scratch
    from compile_budget.governor.adoption import Adoption
    from compile_budget.governor.governor import Governor
    from compile_budget.governor.recording import Recording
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
        self.recording: Recording | None = None  # of a lap, under `device_memory`

    def make_way(self) -> None:
        """For a profiler that is about to start."""
        if self.window:
            self.window.make_way()
        if self.recording:
            self.recording.make_way()


class State:
    def __init__(self) -> None:
        # By model: the options that its graphs were compiled with, and its step's `Spread`.
        self.planned_steps = WeakIdKeyDictionary()
        self.told = WeakIdKeyDictionary()  # by model: the topics that it was warned of
        # By model: the options, grad mode and `Signature` of each graph that met its `peak_memory`.
        self.fitted = WeakIdKeyDictionary()
        self.scratch: dict[str, Scratch] = {}  # by kernel call
        self.enabled: Enabled | None = None
        self.thread = _ThisThread()
        self.measured_rows = Batches("measured_steps")
        self.profiling = threading.Lock()  # held by the one window that hooks into torch
        self.profiled: ExactWindow | None = None  # that window
        self.warm_devices: set[str] = set()  # which have run a whole step
        self.governors: dict[torch.device, Governor] = {}
        self.adoption: Adoption | None = None
        self.full_hosts: set[int] = set()  # each host_memory that was said to be full

    def reset(self) -> None:
        """Compiled code rests on the rest, so it goes too."""
        self.thread.make_way()
        self.stop_governing()
        self.measured_rows.flush()
        vars(self).update(vars(State()))
        replace_inductor(None)

    def stop_governing(self) -> None:
        while self.governors:
            self.governors.popitem()[1].close()
        if self.adoption:
            self.adoption.close()
            self.adoption = None

    def flush(self) -> None:
        self.measured_rows.flush()
        for governor in self.governors.values():
            governor.journal.flush()


state = State()
atexit.register(lambda: state.flush())
