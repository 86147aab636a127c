"""Run `compile-budget check` on a GPU, for the backend that users call themselves."""

from typing import Any

from benchmarks.breadth import warm_up
from compile_budget.tools.bench.measure import step_peak
from compile_budget.tools.bench.workloads import Sizing, find
from compile_budget.tools.check import TrainingSetup, check
from compile_budget.units import MIB

# Attention with dropout, convolutions with batch norm, and convolutions with skips.
CHECKED, SHARE = ("gpt2", "resnet", "unet"), 0.6  # of eager's peak, as the limit


def checked(name: str) -> dict[str, Any]:
    workload = find(name, Sizing(device="cuda"))()
    warm_up()
    limit = int(SHARE * step_peak(workload, workload.model))
    findings = [*check(workload, {"peak_memory": limit, "log_dir": None}, TrainingSetup())]
    return {
        "model": name,
        "limit, MiB": f"{limit / MIB:.0f}",
        "passed": all(finding.passed for finding in findings),
        "findings": " ".join(finding.text for finding in findings),
    }
