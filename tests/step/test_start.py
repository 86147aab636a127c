"""What a user waits for, and what they see meanwhile."""

import os
import re
import subprocess
import sys

import pytest
from step.test_device_memory import Net, calls, graphs, limited, train  # noqa: F401
from support import ROOT, run

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, tqdm, compile_budget
from torch import nn

seed, rate, compiler = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
torch.manual_seed(seed)
blocks = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(8))
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters(), rate)
compile_budget.enable(device_memory="3MiB", compiler=compiler, name="[b]net")
for _ in tqdm.trange(6, mininterval=0):
    model(torch.randn(2, int(torch.randint(300, 400, ())), 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
"""
SETTLED = r"\[b\]net: settled at a peak of \S+ MiB under device_memory 3.00 MiB, with \d+% of the"


def test_a_restart_with_another_seed_and_rate_generates_no_code_with_inductor(tmp_path):
    def started(*arguments):
        command = [sys.executable, "-c", SCRIPT, *arguments, "inductor"]
        result = run(command, TORCH_COMPILE_CACHE_KEY_TAG=str(tmp_path))
        assert result.returncode == 0, result.stderr
        return int(result.stdout.split()[-1]), result.stderr

    compiled, said = started("0", "1e-3")
    assert compiled > 0
    assert re.search(
        r"net: compiling plan 1 of Sequential \.\.\.\n(?s:.*)Sequential took \d+ s", said
    )
    assert len(re.findall(SETTLED, said)) == 1
    assert "\x1b" not in said
    assert started("1", "3e-4")[0] == 0


def screen_after(output):
    """The lines that a terminal ends up with, for the few codes that Rich and tqdm send."""
    lines, row, column = [""], 0, 0
    for piece in re.findall(r"\x1b\[[\d;?]*\w|.|\n", output):
        if piece in "\r\n":
            row, column = row + (piece == "\n"), 0
            lines += [""] * (row == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif piece[0] != "\x1b":
            lines[row] = lines[row][:column].ljust(column) + piece + lines[row][column + 1 :]
            column += 1
    return [line.strip() for line in lines if line.strip()]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_on_a_terminal_the_progress_line_goes_away_and_tqdms_bar_stays_whole():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, "0", "1e-3", "eager"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment
    ) as child:
        os.close(theirs)
        output = subprocess.run(
            ["cat"], stdin=ours, capture_output=True, check=False
        ).stdout.decode()
    os.close(ours)
    assert child.returncode == 0, output
    assert re.search(r"\[b\]net: compiling plan 1 of Sequential.*0:00:0\d", output)
    screen = screen_after(output)
    assert not any("compiling" in line or "tracing" in line for line in screen)
    assert sum(bool(re.match(rf"\[compile_budget\] {SETTLED}", line)) for line in screen) == 1
    assert [line[:5] for line in screen if "%|" in line] == ["100%|"]


def test_a_job_that_plainly_fits_compiles_only_plain_compiles_plan(limited):  # noqa: F811
    limited(256 << 20)
    train(Net(8), [128, 200, 64, 256])
    (graph,) = graphs().to_dict("records")
    assert graph["saved_bytes"] == graph["plain_saved_bytes"]
    assert calls()["recomputed_flops"].sum() == 0
