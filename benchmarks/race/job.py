"""What the process of one job runs."""

import math
from dataclasses import asdict
from typing import Any

import torch

from compile_budget.device import device_at
from compile_budget.device.calibration import calibrate


def race(name: str, is_small: bool, seconds: float, found: Any) -> None:
    """`found` is shared with the parent, which thus need not import any model."""
    from benchmarks.race import jobs, turns

    torch.manual_seed(0)
    device = device_at(torch.device("cuda", torch.cuda.current_device()))
    calibrate(device, device.free_bytes())
    rates = {x: y for x, y in asdict(device.rates).items() if math.isfinite(y)}
    found["device"] = {"name": device.label, "torch": str(torch.__version__), "rates": rates}
    job = (jobs.SMALL if is_small else jobs.FULL)[name]()
    turns.Race(name, job).run(seconds, lambda rows: found.update({name: rows}))
