import re

import pytest
from support import command

pytestmark = pytest.mark.slow

SOURCE = """
import torch
from torch import nn

def dropout():
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)) for _ in range(2)]
    return nn.Sequential(*layers), torch.randn(64, 16)

def rectified():
    layers = [nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.5)) for _ in range(6)]
    return nn.Sequential(*layers), torch.randn(64, 16)

def broken():
    return nn.Linear(4, 4), torch.full((2, 4), torch.nan)
"""


@pytest.fixture(autouse=True)
def workloads(fresh_start, tmp_path):
    (tmp_path / "models.py").write_text(SOURCE)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_catches_pytorchs_dropout_fault_and_passes_ours(compiler):
    flags = ["check", "models.py:dropout", "--budget=0", f"--compiler={compiler}"]
    status, output = command(*flags, "--stock")
    assert status == 1
    assert re.search(r"FAILED: \d\.0\.(weight|bias) differs", output)
    status, output = command(*flags)
    assert (status, output.count("ok: ")) == (0, 2)


@pytest.mark.parametrize(
    ("workload", "flags", "message"),
    [
        ("rectified", ["--dtype=bfloat16", "--stock"], "differs from eager's"),
        ("broken", [], "NaN or infinity"),
    ],
)
def test_noise_and_nan_pass_nothing(workload, flags, message):
    status, output = command(
        "check", f"models.py:{workload}", "--budget=0", "--compiler=eager", *flags
    )
    assert status == 1
    assert re.search(f"FAILED: .*{message}", output)


def test_holds_the_measured_peak_against_the_limit_from_a_variable(monkeypatch):
    flags = ["check", "test_tune:with_a_break", "--compiler=eager"]
    monkeypatch.setenv("COMPILE_BUDGET_PEAK_MEMORY", "62KiB")
    status, output = command(*flags)
    assert status == 1
    assert re.search("ok: Loss.*\nFAILED: .*over the limit of 62.00 KiB", output, re.DOTALL)
    monkeypatch.setenv("COMPILE_BUDGET_PEAK_MEMORY", "620KiB")
    assert command(*flags)[0] == 0
    status, output = command(*flags, "--whole-step")
    assert status == 0
    assert "within the limit" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stock", "--peak-memory=1GiB"], "only a --budget"),
        (["--whole-step"], "Give --peak-memory"),
        (["--budget=0.5", "--peak-memory=1GiB"], "exclude each other"),
    ],
)
def test_flags_that_contradict_are_refused(flags, message):
    status, output = command("check", "models.py:dropout", *flags)
    assert status == 2
    assert message in output
