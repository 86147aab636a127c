import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pandas as pd
import psutil
import pytest
from support import CLI, run, run_python, table

pytest.importorskip("streamlit")
from playwright.sync_api import expect, sync_playwright

from compile_budget.dashboard.loading import as_text_cells

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "=**b**<i>![x](x.png).py"
expect.set_options(timeout=60_000)


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


@contextmanager
def opened(log_dir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*CLI, "dashboard", log_dir, f"--port={port}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while "streamlit" not in psutil.Process(server.pid).cmdline() or not listening(server):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert listening(server) == [("127.0.0.1", port)]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
                page = browser.new_page(viewport={"width": 1366, "height": 900})
                page.goto(f"http://127.0.0.1:{port}")
                yield page
        finally:
            server.terminate()


@needs_browser
def test_an_empty_log_shows_a_command_and_new_runs_appear(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMLIT_SERVER_HEADLESS", "true")
    (tmp_path / MARKUP).write_text("from support import mlp_workload as build")
    with opened("compile_budget_logs") as page:
        expect(page.get_by_text("compile-budget compare gpt2")).to_be_visible()

        flags = ["--compiler=eager", "--rounds=3", "--solvers=peak,dp", "--budgets=0.3"]
        assert run([*CLI, "compare", f"{MARKUP}:build", *flags]).returncode == 0
        (tmp_path / "compile_budget_logs/measurements/broken.parquet").write_bytes(b"junk")
        page.reload()
        expect(page.get_by_text("broken.parquet is damaged")).to_be_visible()
        chart = page.get_by_test_id("stVegaLiteChart")
        for text in ("Measured peak (MiB)", "Step time (ms)", "checkpoint", "eager", "dp"):
            expect(chart).to_contain_text(text)
        expect(page.get_by_role("combobox").first).to_have_value(f"{MARKUP}:build")
        assert page.locator("img[src*='x.png']").count() == 0

        page.get_by_role("link", name="Decisions").click()
        newest = table("graphs").sort_values("created").iloc[-1]["graph_id"]
        rows = table("decisions").query(f"graph_id == {newest!r}")
        shown = rows.query("bytes > 0 and decision in ('saved', 'recomputed')")
        expect(page.get_by_text(f"{len(shown)} of {len(rows)} nodes")).to_be_visible()
        page.get_by_role("textbox", name="Search").fill("aten.TANH")
        page.keyboard.press("Enter")
        tanhs = shown["op"].str.contains("tanh").sum()
        assert 0 < tanhs < len(shown)
        expect(page.get_by_text(f"{tanhs} of {len(rows)} nodes")).to_be_visible()
        expect(page.get_by_test_id("stException")).to_have_count(0)


def test_a_busy_port_is_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run([*CLI, "dashboard", f"--port={busy.getsockname()[1]}"])
    assert result.returncode == 2
    assert "Pick another with --port" in result.stderr


def test_pages_do_not_import_torch():
    pages = "compile_budget.dashboard.compare_page, compile_budget.dashboard.decisions_page"
    assert run_python(f"import sys, {pages}; print('torch' in sys.modules)").stdout == "False\n"


def test_formulas_stay_text_in_a_download():
    rows = pd.DataFrame({"module": ["=1+1", "@x", "a=b"], "bytes": [-1, 2, 3]})
    assert as_text_cells(rows).to_numpy().tolist() == [["'=1+1", -1], ["'@x", 2], ["a=b", 3]]
