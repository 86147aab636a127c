"""Values that wait on the host. On a CPU, NumPy's memory stands in for the host's."""

import gc

import numpy as np
import pytest
import torch
from support import (
    COMPILERS,
    SkipNet,
    Transformer,
    budgeted,
    last_graph,
    measured_peak,
    results,
    table,
    warnings_in,
)

import compile_budget
from compile_budget.device.cpu import Cpu
from compile_budget.device.host import Link

pytestmark = pytest.mark.slow


class LateLink(Link):
    """It copies as late as a real one may, and until then the target holds garbage."""

    def __init__(self):
        super().__init__()
        self._queue = []

    def allocate(self, size):
        return torch.from_numpy(np.empty(size, np.uint8))

    def start(self, copies):
        for target, _ in copies:
            if not self._queue:
                target.fill_(255)
        self._queue.append(copies := [*copies])

        def wait():
            while any(each is copies for each in self._queue):
                for target, source in self._queue[0]:
                    target.copy_(source)
                self._queue.pop(0).clear()

        return wait


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr(Cpu, "link", link := LateLink())
    return link


def assert_same_step(model, forward, batch):
    given, wanted = results(model, forward, batch), results(model, model, batch)
    names = ["loss", *dict(model.named_parameters())]
    torch.testing.assert_close(
        *([x[n] for n in names] for x in (given, wanted)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("compiler", COMPILERS)
def test_values_are_right_the_limit_holds_and_the_hosts_memory_is_reused(compiler, link):
    model, limit, most = Transformer(layers=4, width=16), 900_000, 3_000_000
    options = {"peak_memory": limit, "host_memory": most, "on_miss": "error"}
    forward = budgeted(model, None, compiler, True, **options)
    assert_same_step(model, forward, batch := model.batch(8, 128))
    held = link.held_bytes
    assert measured_peak(model, forward, batch) <= limit
    assert_same_step(model, forward, model.batch(3, 50))
    sent = table("transfers").drop_duplicates("node")["bytes"].sum()
    assert 0 < sent <= held == link.held_bytes <= most


def test_it_spares_recomputation(link):
    model, repeated = Transformer(layers=6), []
    for most in (0, "1GiB"):
        budgeted(model, peak_memory="2.4MiB", host_memory=most, on_miss="error")(
            model.batch(8, 128)
        )
        repeated.append(last_graph()["recomputed_flops"])
    assert repeated[1] < repeated[0] / 2
    assert table("decisions")["reason"].str.contains("waits in host memory").any()


def test_other_layouts_dropout_and_a_retained_graph(link):
    model = SkipNet().to(memory_format=torch.channels_last)
    assert_same_step(model, budgeted(model, 0, host_memory="1GiB"), model.batch())
    model = Transformer(dropout=0.5)
    forward, batch = budgeted(model, 0, host_memory="1GiB"), model.batch()
    assert_same_step(model, forward, batch)
    loss = forward(batch)
    first, second = (
        torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in "ab"
    )
    torch.testing.assert_close(first, second)
    assert table("transfers")["graph_id"].nunique() == 2


def test_a_full_host_is_told_of_and_a_dropped_graph_frees_it(link, caplog):
    model = Transformer()
    forward, batch = budgeted(model, 0, host_memory=1 << 20), model.batch()
    for _ in range(3):
        forward(batch)
        gc.collect()
    assert warnings_in(caplog) == []
    assert_same_step(model, lambda x: sum(forward(x) for _ in range(5)) / 5, batch)
    assert "host_memory 1 MiB is full" in warnings_in(caplog)[0].replace(".00", "")
    assert link.held_bytes <= 1 << 20


def test_through_plan_step(link):
    model, limit = Transformer(layers=6), 2_300_000
    forward, batch = budgeted(model, host_memory="1GiB", on_miss="error"), model.batch(8, 128)
    compile_budget.plan_step(lambda: forward(batch).backward(), limit)
    assert measured_peak(model, forward, batch) <= limit
    assert_same_step(model, forward, batch)
    assert len(table("transfers"))


def test_a_device_without_a_link_says_so(caplog):
    model = Transformer(layers=1)
    budgeted(model, host_memory="1GiB")(model.batch())
    assert "host_memory has no effect on cpu" in warnings_in(caplog)[0]


@pytest.mark.parametrize("options", [{"solver": "dp"}, {"mode": "reduce-overhead"}])
def test_options_that_exclude_it(options):
    model = Transformer(layers=1)
    with pytest.raises(Exception, match=r"Remove (it|host_memory)"):
        budgeted(model, compiler="inductor", host_memory="1GiB", **options)(model.batch())
