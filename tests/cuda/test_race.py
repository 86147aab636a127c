"""The race, and the rates that it reports."""

import json
import math
from pathlib import Path

import pytest
import torch
from cuda.test_device_memory import no_limit_afterwards  # noqa: F401
from support import ROOT, peak_of

from benchmarks.race import jobs, setups, turns
from benchmarks.race.counts import counts_of
from compile_budget.device import calibration, device_at, probes
from compile_budget.units import MIB


def test_counts_are_those_of_the_kernels():
    x, table = torch.zeros(64, 32, device="cuda"), torch.zeros(999, 32, device="cuda")
    ids = torch.zeros(64, dtype=torch.long, device="cuda")
    counts = counts_of(lambda: (x + table.index_select(0, ids)) @ x.T)
    assert counts == (2 * 64 * 64 * 32, 7 * x.nbytes + ids.nbytes + 4 * 64 * 64, 3)


def test_a_job_is_timed_in_rounds(monkeypatch):
    """The times mean nothing on the null driver, but a GPU takes this path."""
    monkeypatch.setenv("COMPILE_BUDGET_COMPILER", "eager")
    monkeypatch.setattr(turns, "IS_NULL", False)
    monkeypatch.setattr(turns, "ROUNDS", 2)
    job, rows = jobs.SMALL["vit"](), []
    kept = dict([*setups.setups_of(job).items()][:3])
    monkeypatch.setattr(turns, "setups_of", lambda _: kept)
    turns.Race("vit", job).run(math.inf, rows.append)
    peaks = {row["set-up"]: float(row["peak, GiB"]) for row in rows[-1]}
    assert peaks[setups.AT_THE_RIVALS_PEAK] <= peaks[setups.CHECKPOINTING] < peaks[setups.EAGER]
    assert {row["rounds"] for row in rows[-1]} == {"2"}


def test_what_fails_the_race(monkeypatch):
    def passes(**facts):
        setup = setups.Setup(None, is_ours=True, limit=facts.pop("limit", 9))
        return race._passes(turns.Entry(setup, **{"gradients": torch.ones(4)} | facts))

    monkeypatch.setattr(turns, "IS_NULL", False)
    race, theirs = turns.Race("", None), setups.Setup(None)
    race._entries = {
        setups.CHECKPOINTING: turns.Entry(theirs, failure="out of memory"),
        setups.LIGER: turns.Entry(theirs, 7, 8, [1.0], torch.ones(4)),
    }
    assert passes(reserved=9)
    assert passes(failure="out of memory", limit=7)
    assert not passes(failure="out of memory", limit=8)
    assert not passes(reserved=10)
    assert not passes(gradients=torch.full([4], 1.1))
    assert not passes(gradients=torch.full([4], math.nan))


def test_the_notebook_finds_its_clone_and_runs_the_small_race(monkeypatch):
    cells = json.loads((ROOT / "benchmarks/race/race.ipynb").read_text())["cells"]
    finding, _, racing, showing = ("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    with pytest.raises(SystemExit, match="Set ADDRESS"):
        exec(finding, {})
    Path("benchmarks/race").mkdir(parents=True)
    program = "import sys; open('race.json', 'w').write(sys.argv[1])"
    Path("benchmarks/race/__main__.py").write_text(program)
    Path("benchmarks/__init__.py").touch()
    exec("\n".join([finding, racing, showing]), {})
    assert Path("race.json").read_text() == "--small"


def test_the_probes_keep_to_their_room():
    device, found = device_at(torch.device("cuda", 0)), []
    torch.ones(8, 8, device="cuda").square().mm(torch.ones(8, 8, device="cuda"))
    peak = peak_of(lambda: found.append(probes.probed_rates(device, 256 * MIB)), "cuda")
    assert 128 * MIB < peak <= 256 * MIB
    assert found[0].link != device.assumed_rates.link


def test_the_probes_leave_nothing_reserved_but_workspaces(monkeypatch):
    monkeypatch.setattr(probes, "_LAST_START_SECONDS", math.inf)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    probes.probed_rates(device_at(torch.device("cuda", 0)), 1024 * MIB)
    assert torch.cuda.memory_reserved() - before <= 80 * MIB


def test_only_a_device_that_runs_kernels_is_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILE_BUDGET_RATES", "rates.json")
    calibration.calibrate(device := device_at(torch.device("cuda", 0)), 1 << 40)
    assert Path("rates.json").exists() == (device.rates != device.assumed_rates) != turns.IS_NULL
