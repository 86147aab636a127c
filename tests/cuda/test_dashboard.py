"""The pages on a log from a card: a baseline that runs out of memory, and values on the host."""

import torch
from browser import cells, needs_chromium, opened, shows, visit
from playwright.sync_api import expect
from support import budgeted, last_graph, table
from torch import nn

from compile_budget.config.options import resolve
from compile_budget.tools.bench.workloads import Sizing, find
from compile_budget.tools.compare import ComparisonRun, Sweep
from compile_budget.units import MIB


def build():
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)) for _ in range(12))
    return nn.Sequential(*blocks), torch.empty(16384, 256)


@needs_chromium
def test_a_log_from_a_gpu_in_a_browser():
    workload = find(build, Sizing(device="cuda"))()
    options = resolve({"peak_memory": "200MiB", "compiler": "eager", "name": "build"})
    allowed = torch.cuda.memory_reserved() + 320 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    [*ComparisonRun(Sweep(options, 0, str, checks_gradients=False), workload).run([options])]
    assert table("measurements")["status"].tolist() == ["out_of_memory"] * 2 + ["ok"] * 2
    forward = budgeted(workload.model, peak_memory="80MiB", host_memory="1GiB", name="build")
    with opened("compile_budget_logs") as page:
        shows(page, "eager, out of memory")
        workload.step(forward)
        visit(page, "decisions", plan=last_graph()["graph_id"])
        shows(page, "Tiles, hand-overs and the host")
        expect(cells(page, "Costs")).to_contain_text("on the host")
        expect(cells(page, "Node")).to_contain_text("saved on the host")
        visit(page, "diff", plan=last_graph()["graph_id"])
        expect(cells(page, "Costs")).to_contain_text("Aon the host")
        visit(page, "compare", view="across", limit="200MiB")
        expect(cells(page, "Winner")).to_contain_text("memory only")
