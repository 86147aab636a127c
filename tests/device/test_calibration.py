"""A device's rates are measured once, within the limit, and all later plans rest on them."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from step.test_device_memory import Net, limited, no_earlier_optimizers  # noqa: F401
from support import Transformer, budgeted, last_graph, peak_of, table
from torch.nn.attention import SDPBackend, sdpa_kernel

from compile_budget.device import calibration, device_at, probes
from compile_budget.device.meter import HOST
from compile_budget.errors import UsageError
from compile_budget.planning.costs import ACCELERATOR, CPU
from compile_budget.state import state
from compile_budget.units import MIB

DEVICE = device_at(HOST)


@pytest.fixture
def rooms(monkeypatch, tmp_path):
    """Those of each measurement, which finds other rates each time."""

    def probed_rates(_, room):
        found.append(room)
        return replace(CPU, flops=len(found) * 1e9)

    found = []
    monkeypatch.delenv("COMPILE_BUDGET_RATES")
    monkeypatch.setattr(calibration, "cache_dir", lambda: str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "probed_rates", probed_rates)
    return found


def rates_of_a_new_run(room=1 << 30):
    state.reset()
    calibration.calibrate(DEVICE, room)
    return DEVICE.rates


@pytest.mark.parametrize("room", [4 * MIB, 16 * MIB])
def test_the_probes_keep_to_their_room_and_leave_the_generator_alone(room):
    found, before = [], torch.get_rng_state()
    assert room / 8 < peak_of(lambda: found.append(probes.probed_rates(DEVICE, room))) <= room
    assert torch.equal(before, torch.get_rng_state())
    assert all(0 < x < math.inf for x in vars(found[0]).values())


def test_the_scripts_choice_of_attention_does_not_reach_the_probes(monkeypatch):
    monkeypatch.setattr(probes, "_seconds", lambda *_: 0.5)
    wanted = probes.probed_rates(DEVICE, 4 * MIB)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert probes.probed_rates(DEVICE, 4 * MIB) == wanted
        assert not torch.backends.cuda.math_sdp_enabled()


def test_a_rate_is_the_work_over_the_time(monkeypatch):
    monkeypatch.setattr(probes, "_seconds", lambda *_: 0.5)
    rates = probes.probed_rates(DEVICE, 16 * MIB)
    assert (rates.flops, rates.bytes) == (2 * 2 * 64**3, 2 * 48 * MIB)
    assert rates.bfloat16_speedup == rates.float16_speedup == 1


def test_later_runs_read_them_unless_torch_or_the_file_has_changed(rooms, monkeypatch):
    assert rates_of_a_new_run().flops == rates_of_a_new_run(1 << 29).flops == 1e9
    (path,) = Path("cache").rglob("*.json")
    path.write_text(path.read_text()[:20])
    assert rates_of_a_new_run().flops == 2e9
    monkeypatch.setattr(torch, "__version__", "2.12.9")
    assert rates_of_a_new_run().flops == 3e9


def test_too_small_a_room_leaves_the_assumed_rates(rooms):
    assert rates_of_a_new_run(3 * MIB) == CPU
    assert not rooms


def test_a_file_that_the_user_names(rooms, monkeypatch):
    monkeypatch.setenv("COMPILE_BUDGET_RATES", "my rates/cpu.json")
    assert rates_of_a_new_run().flops == 1e9
    (path := Path("my rates/cpu.json")).write_text('{"flops": 5}', encoding="utf-8-sig")
    assert rates_of_a_new_run(0).flops == 5
    for text in ('{"flops": 0}', '{"flop": 1}', '{"flops": "1"}', "[1]", ""):
        path.write_text(text)
        with pytest.raises(UsageError, match=r"cpu\.json does not hold a device's rates"):
            rates_of_a_new_run()
    monkeypatch.setenv("COMPILE_BUDGET_RATES", "my rates/cpu.json/more.json")
    with pytest.raises(UsageError, match="to a file that can be written"):
        rates_of_a_new_run()


def test_they_price_the_plans_of_a_compile(rooms, monkeypatch):
    model, seconds = Transformer(1), []
    for flops in (1e9, 1e7):
        Path("rates.json").write_text(json.dumps({"flops": flops}))
        monkeypatch.setenv("COMPILE_BUDGET_RATES", "rates.json")
        state.reset()
        torch.compiler.reset()
        budgeted(model, peak_memory="40MiB")(model.batch()).backward()
        seconds.append(last_graph()["estimated_seconds"])
    assert 90 < seconds[1] / seconds[0] < 100


@pytest.mark.parametrize("is_the_one_line", [True, False])
def test_first_use_measures_within_the_limit_and_steps_are_timed(is_the_one_line, rooms, limited):  # noqa: F811
    model = Net(2)
    forward = model if is_the_one_line else budgeted(model, peak_memory=40 * MIB)
    if is_the_one_line:
        limited(40 * MIB)
    for _ in range(20):
        forward(torch.randn(2, 64, 16)).backward()
    state.flush()
    assert rooms == [16 * MIB]
    timings = table("timings").sort_values("batch")
    assert {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20} == {*timings["batch"]}
    assert timings["is_steady"].tolist()[:: len(timings) - 1] == [False, True]
    assert (timings[["seconds", "estimated_seconds"]] > 0).all(axis=None)


def test_ranks_take_the_first_result(rooms, monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    assert rates_of_a_new_run(40 * MIB).flops == 1e9
    monkeypatch.setattr(calibration, "_has_peers", lambda: True)
    assert rates_of_a_new_run().flops == rates_of_a_new_run(40 * MIB).flops == 2e9


def test_a_rate_without_bound_survives_the_file():
    device = device_at(torch.device("meta"))
    assert calibration._parsed(device, calibration._text_of(ACCELERATOR)) == ACCELERATOR
