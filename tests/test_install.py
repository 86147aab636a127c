"""The package as users get it: built, and installed in a new environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from browser import CHROMIUM, go_to, opened, shows
from support import ROOT, THOROUGH, table

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn

def build():
    layers = [nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)) for _ in range(3)]
    return nn.Sequential(*layers), torch.randn(256, 32)

if __name__ == "__main__":
    model, x = build()
    options = {"compiler": "eager", "name": "installed"}
    torch.compile(model, backend="budgeted", options=options)(x).sum().backward()
"""
BEING_WRITTEN = ("build", "__pycache__", ".hypothesis")  # by tests that run beside this one
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--no-compile")


def call(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def committed_copy():
    """Of the working tree, so that no earlier build can supply a missing file."""
    copy = Path("source").absolute()
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", *BEING_WRITTEN)
    )
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "test")
    call(*git, "clean", "-fdx")
    return copy


def assert_complete(wheel, source):
    names = set(zipfile.ZipFile(wheel).namelist())
    modules = {path.relative_to(source) for path in source.glob("compile_budget/**/*.py")}
    modules |= {
        "compile_budget" / path.relative_to(source) for path in source.glob("dashboard/*.py")
    }
    modules |= {path.relative_to(source) for path in source.glob("compile_budget/example/*/*")}
    shipped = {Path(name) for name in names if ".dist-info/" not in name}
    assert shipped == modules | {Path("compile_budget/py.typed")}
    assert any(name.endswith("licenses/LICENSE") for name in names)


def assert_it_trains(programs, log_dir):
    python = programs / "python"
    where = call(python, "-c", "import compile_budget; print(compile_budget.__file__)")
    assert Path(where.splitlines()[0]).is_relative_to(programs.parent)
    call(python, "net.py")
    assert table("graphs", log_dir)["model"].tolist() == ["installed"]


def assert_its_commands_work(program, log_dir):
    flags = ("--compiler=eager", "--solvers=peak", "--budgets=0.5", "--rounds=3")
    assert "peak 0.5" in call(program, "compare", "net.py:build", *flags)
    assert set(table("measurements", log_dir)["status"]) == {"ok"}
    if CHROMIUM:
        with opened(log_dir, "--example", program=[program]) as page:
            shows(page, "Will it fit")
            go_to(page, "Compare")
            shows(page, "Winners", "net.py:build", "distilgpt2")


@pytest.mark.timeout(1200)
def test_from_a_wheel_and_from_a_git_url(monkeypatch):
    for variable in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(variable, raising=False)
    source = committed_copy()
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", source)
    (wheel,) = Path("dist").glob("*.whl")
    assert_complete(wheel, source)

    Path("net.py").write_text(MODEL)
    programs = Path("environment", "bin").absolute()
    venv.create(programs.parent, with_pip=True, symlinks=True)
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    call(programs / "python", *PIP_INSTALL, same_torch, "numpy", "scipy", "psutil", "tomlkit")
    call(programs / "python", *PIP_INSTALL, "--no-deps", wheel)
    assert "Cannot write the log: No module named 'pyarrow'" in call(programs / "python", "net.py")
    for name, requirement in (("wheel", wheel), ("git", f"git+{source.as_uri()}")):
        monkeypatch.setenv("COMPILE_BUDGET_LOG_DIR", name)
        call(programs / "python", *PIP_INSTALL, same_torch, requirement)
        assert_it_trains(programs, name)
        if THOROUGH or name == "git":
            assert_its_commands_work(programs / "compile-budget", name)
        call(programs / "python", "-m", "pip", "uninstall", "--yes", "compile_budget")
    shutil.rmtree(programs.parent)  # pytest keeps its last three folders, and torch is large.
    if not CHROMIUM:
        pytest.skip("The dashboard was not tried: it needs chromium on PATH.")
