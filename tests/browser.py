"""Serve the dashboard and open it in Chromium."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from itertools import combinations
from urllib.parse import urlencode, urljoin

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support import CLI

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)

CHARTS_ARE_DRAWN = """() => {
  const charts = [...document.querySelectorAll("[data-testid=stVegaLiteChart]")];
  const width = element => element?.getBoundingClientRect().width;
  const fills = x => Math.abs(width(x.querySelector("svg.marks")) - width(x.parentElement)) < 3;
  return charts.length && charts.every(fills);
}"""
# Vega hides the axis labels that have no room by making them transparent.
DRAWN_LABELS = """chart => [...chart.querySelectorAll("svg.marks text")]
  .filter(label => label.textContent && getComputedStyle(label).opacity !== "0")
  .map(label => ({text: label.textContent, ...label.getBoundingClientRect().toJSON()}))"""
# A label's box is this many pixels taller than its letters, so boxes may overlap by as much.
LEADING = 3


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


@contextmanager
def opened(*arguments, program=CLI):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*program, "dashboard", *arguments, f"--port={port}"]
    environment = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true"}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment) as server:
        try:
            deadline = time.monotonic() + 120
            while "run" not in psutil.Process(server.pid).cmdline() or not listening(server):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert listening(server) == [("127.0.0.1", port)]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
                page = browser.new_page(viewport={"width": 1366, "height": 900})
                page.set_default_timeout(60_000)
                page.goto(f"http://127.0.0.1:{port}")
                yield page
            loaded = [part.path for part in psutil.Process(server.pid).memory_maps()]
            assert any("libarrow" in path for path in loaded)
            assert not any("libtorch" in path for path in loaded)
        finally:
            server.terminate()


def shows(page, *texts):
    """Wait for the texts, and for the page to be complete, sound and free of our markup."""
    for text in texts:
        expect(page.get_by_test_id("stMain")).to_contain_text(text)
    expect(page.locator("[data-test-script-state=notRunning]")).to_be_attached()
    expect(page.locator("[data-stale=true], [data-testid=stException]")).to_have_count(0)
    assert page.locator("img[src='x'], strong:text-is('b')").count() == 0


def go_to(page, title):
    page.get_by_role("link", name=title, exact=True).click()


def type_in(page, title, text):
    page.get_by_role("textbox", name=title).fill(text)
    page.keyboard.press("Enter")


def choose(page, title, option):
    """Scrolling to the box can close its list again, so the box may need a second click."""
    wanted = page.get_by_role("option", name=option).first
    for _ in range(50):
        page.get_by_role("combobox", name=title).click()
        page.wait_for_timeout(300)
        if wanted.is_visible():
            wanted.click()
            return
    pytest.fail(f"{title} never offered {option}.")


def click_row(grid, row):
    """Click a table's row, counted from 0. Its canvas misses clicks while it is still settling."""
    marked = grid.locator("tbody tr").nth(row).locator("td[aria-selected=true]")
    for _ in range(50):
        grid.click(position={"x": 40, "y": 50 + 30 * row}, delay=100)
        grid.page.wait_for_timeout(300)
        if marked.count():
            return
    pytest.fail("The table never took a click.")


def cells(page, title):
    """Find the table that has this column. It is a canvas, with its text in hidden cells."""
    return page.get_by_test_id("stDataFrame").filter(has=page.locator(f"th:text-is('{title}')"))


def visit(page, path, **view):
    page.goto(urljoin(page.url, f"/{path}?{urlencode(view, doseq=True)}"))


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 900})


def overprinted_labels(page):
    """Return the pairs of texts that overlap in any chart, once all charts have their width."""
    page.wait_for_function(CHARTS_ARE_DRAWN)
    return [
        (a["text"], b["text"])
        for chart in page.get_by_test_id("stVegaLiteChart").all()
        for a, b in combinations(chart.evaluate(DRAWN_LABELS), 2)
        if min(a["right"], b["right"]) > max(a["left"], b["left"])
        and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"]) + LEADING
    ]


def scrolls_sideways(page):
    """Streamlit scrolls its main section and not the document, so both are checked."""
    page.wait_for_function(CHARTS_ARE_DRAWN)
    parts = page.locator("html, [data-testid=stMain]")
    return parts.evaluate_all("parts => parts.some(x => x.scrollWidth > x.clientWidth)")
