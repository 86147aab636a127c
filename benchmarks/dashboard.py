"""How long the dashboard's pages take to open on a large log, and the server's memory.

It needs Chromium on PATH. The log is made of copies of one real `compare` run of a deep model,
and of a short training under `device_memory`.
Each copy has its own ids and keeps the product's layout: one file for each table of each write.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks import results
from compile_budget.log.schema import SCHEMAS

RUNS, MODELS, LEAST_DECISIONS, VISITS = 200, 20, 1_000_000, 5
CLI = [sys.executable, "-c", "from compile_budget.cli import main; main()"]
WORKLOAD = """
import compile_budget
import torch
from torch import nn

def build():
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(37)]
    return nn.Sequential(*layers), torch.randn(4, 32, 32)

if __name__ == "__main__":
    blocks = (nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(32))
    model, x = nn.Sequential(*blocks), torch.randn(4, 32, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    compile_budget.enable(device_memory="1GiB", compiler="eager", log_dir="seed")
    for _ in range(20):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
# A page's address, and how many charts and tables it has once it is complete.
PAGES = {
    "Fit": ("fit", 2, 1),
    "Compare": ("compare", 3, 1),
    "Compare, across models": ("compare?view=across", 2, 1),
    "Device": ("device", 2, 1),
    "Decisions": ("decisions", 2, 2),
    "Diff": ("diff", 3, 1),
    "Solvers": ("solvers", 4, 1),
}
HEADINGS = {
    "Fit": "What each layer does",
    "Compare": "All settings",
    "Compare, across models": "Winners",
    "Device": "Measured peak by step",
    "Decisions": "Live at the peak",
    "Diff": "Nodes that flipped",
    "Solvers": "Which to choose",
}
IS_DRAWN = """([charts, tables]) =>
    document.querySelectorAll('[data-testid=stVegaLiteChart] svg.marks').length >= charts
    && document.querySelectorAll('[data-testid=stDataFrame] canvas table').length >= tables
    && document.querySelector('[data-test-script-state=notRunning]')
    && !document.querySelector('[data-stale=true]')"""
IS_CONNECTED = "document.querySelector('[data-test-connection-state=CONNECTED]')"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def real_run(folder: Path) -> Path:
    (folder / "deep.py").write_text(WORKLOAD)
    subprocess.run([sys.executable, "deep.py"], cwd=folder, check=True)
    flags = ["--compiler=eager", "--solvers=peak", "--budgets=0.6,0.2", "--rounds=3"]
    command = [*CLI, "compare", "deep.py:build", *flags, "--log-dir=seed"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder / "seed"


def copy_for_run(rows: pa.Table, run: int) -> pa.Table:
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    for name in columns.keys() & {"run_id", "graph_id", "step_id"}:
        columns[name] = pc.binary_join_element_wise(columns[name], str(run), "-")
    for name in columns.keys() & {"model", "outer_model"}:
        columns[name] = [f"model {run % MODELS}"] * len(rows)
    if "created" in columns:
        columns["created"] = pc.add(columns["created"], timedelta(minutes=run))
    if "graph_ids" in columns:
        lists = columns["graph_ids"].to_pylist()
        columns["graph_ids"] = [ids and [f"{each}-{run}" for each in ids] for ids in lists]
    return pa.table(columns, schema=rows.schema)


def multiply(seed: Path, log_dir: Path) -> dict[str, str]:
    counts = dict.fromkeys(SCHEMAS, 0)
    for path in seed.glob("*/*.parquet"):
        rows, folder = pq.read_table(path), log_dir / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        for run in range(RUNS):
            target = folder / f"{run}-{path.name}"
            pq.write_table(copy_for_run(rows, run), target, compression="zstd")
        counts[folder.name] += RUNS * len(rows)
    assert counts["decisions"] >= LEAST_DECISIONS, counts
    files = len(list(log_dir.glob("*/*.parquet")))
    return {"runs": f"{RUNS}", "files": f"{files:,}", "decision rows": f"{counts['decisions']:,}"}


class Usage:
    """Of a process and all that it starts. Memory is the sum of their resident sizes."""

    def __init__(self, pid: int) -> None:
        self.root, self.most_bytes = psutil.Process(pid), 0

    def watch_memory(self) -> None:
        threading.Thread(target=self._sample, daemon=True).start()

    def _each(self, read) -> float:
        total = 0
        with suppress(psutil.NoSuchProcess):
            for process in (self.root, *self.root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):  # Solvers come and go.
                    total += read(process)
        return total

    def _sample(self) -> None:
        while self.root.is_running():
            size = self._each(lambda process: process.memory_info().rss)
            self.most_bytes = max(self.most_bytes, size)
            time.sleep(0.1)

    def cpu_seconds(self) -> float:
        return self._each(lambda process: sum(process.cpu_times()[:4]))


def wait_until_drawn(page: Page, name: str) -> None:
    page.wait_for_function(IS_DRAWN, arg=list(PAGES[name][1:]), polling=25, timeout=30_000)
    assert not page.get_by_test_id("stException").count()


def click_to(page: Page, name: str) -> None:
    if name == "Compare, across models":
        page.get_by_role("tab", name="Across models").dispatch_event("click")
    else:
        page.get_by_role("link", name=name).dispatch_event("click")
    page.wait_for_function(
        "text => document.body.textContent.includes(text)", arg=HEADINGS[name], polling=25
    )
    wait_until_drawn(page, name)


def visit(browser: Browser, url: str, usage: Usage) -> dict[str, str]:
    seconds = {(name, way): [] for name in PAGES for way in ("menu", "load")}
    cpu = {(name, side): [] for name in PAGES for side in ("server", "browser")}
    children = psutil.Process().children(recursive=True)
    chromium = Usage(next(child.pid for child in children if "chrom" in child.name()))
    boots = []
    most_bytes = dict.fromkeys(PAGES, 0)
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    for _ in range(VISITS):
        for name, (path, *_) in PAGES.items():
            with context.new_page() as page:
                start = time.perf_counter()
                page.goto(f"{url}/{path}")
                page.wait_for_function(IS_CONNECTED, polling=25)
                boots.append(time.perf_counter() - start)
                wait_until_drawn(page, name)
                seconds[name, "load"].append(time.perf_counter() - start)
        with context.new_page() as page:
            page.goto(f"{url}/diff")
            wait_until_drawn(page, "Diff")
            for name in PAGES:
                usage.most_bytes = 0
                server_before, browser_before = usage.cpu_seconds(), chromium.cpu_seconds()
                start = time.perf_counter()
                click_to(page, name)
                seconds[name, "menu"].append(time.perf_counter() - start)
                cpu[name, "server"].append(usage.cpu_seconds() - server_before)
                cpu[name, "browser"].append(chromium.cpu_seconds() - browser_before)
                most_bytes[name] = max(most_bytes[name], usage.most_bytes)

    def spread(samples: list[float]) -> str:
        return f"{statistics.median(samples):.2f} ({max(samples):.2f})"

    rows = [
        {
            "page": name,
            "from the menu": spread(seconds[name, "menu"]),
            "server CPU": spread(cpu[name, "server"]),
            "browser CPU": spread(cpu[name, "browser"]),
            "in a new tab": spread(seconds[name, "load"]),
            "server MiB": f"{most_bytes[name] / 2**20:.0f}",
        }
        for name in PAGES
    ]
    results.store("tables", "dashboard", rows)
    return {"Streamlit's front end, in a new tab": spread(boots)}


def serve_and_visit(log_dir: Path) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*CLI, "dashboard", log_dir, f"--port={port}"]
    environment = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true"}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            usage = Usage(server.pid)
            usage.watch_memory()
            while not any(c.status == psutil.CONN_LISTEN for c in usage.root.net_connections()):
                assert server.poll() is None
                time.sleep(0.1)
            started = {"server's start": f"{time.perf_counter() - start:.1f}"}
            with sync_playwright() as playwright:
                chromium = shutil.which("chromium")
                browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
                return started | visit(browser, f"http://127.0.0.1:{port}", usage)
        finally:
            server.terminate()


def measure(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log_dir = Path(folder, "log")
        sizes = multiply(real_run(Path(folder)), log_dir)
        results.store("tables", "dashboard-start", [sizes | serve_and_visit(log_dir)])
