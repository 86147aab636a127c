import logging
import math
import os
from logging.handlers import BufferingHandler

# Read when torch is imported. Inductor would test the CPU's vector units anew in each process.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# Tests expect certain plans, whatever the machine's own rates.
os.environ["COMPILE_BUDGET_RATES"] = "assumed"

import pytest
import torch
from hypothesis import settings
from support import FALLBACK, ROOT, freeze_what_stays, only_if_thorough

from benchmarks.kernels import build_on_first_call
from compile_budget.codegen import compilers
from compile_budget.pipeline import attempts
from compile_budget.state import state

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Test processes run side by side, and one thread keeps kernels' scratch memory the same in each.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# pytest listens to each logger that does not propagate, and torch would print every graph for it.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True
build_on_first_call(by_graph=True)


def pytest_collection_modifyitems(items):
    lines = (ROOT / "tests" / "thorough.txt").read_text().splitlines()
    starts = tuple(f"tests/{line}" for line in lines if not line.startswith("#"))
    for item in items:
        if item.nodeid.startswith(starts):
            item.add_marker(only_if_thorough)


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test gets its own working folder, and so its own log."""
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("COMPILE_BUDGET_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("COMPILE_BUDGET_RATES", "assumed")
    state.reset()
    torch.compiler.reset()
    torch.manual_seed(0)
    freeze_what_stays()


@pytest.fixture(autouse=True)
def no_fallback(request):
    """A fallback gives right gradients, and would hide any crash of the planner."""
    handler, logger = BufferingHandler(math.inf), logging.getLogger("compile_budget")
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    if not request.node.get_closest_marker("falls_back"):
        said = (record.getMessage() for record in handler.buffer)
        assert [message for message in said if FALLBACK.search(message)] == []


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def no_code_generation(monkeypatch):
    """Inductor's graphs and our plan for them, run op by op."""

    def run_as_is(module, inputs, **_):
        return compilers.interpreted(module, inputs)

    monkeypatch.setattr(compilers._CompileResults, "_compile_half", staticmethod(run_as_is))
    monkeypatch.setattr(attempts, "prepare", lambda *_: None)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def op_by_op(request):
    """A compiler's name, with no code generated. By default it gives Inductor's graphs."""
    if getattr(request, "param", None) == "eager":
        return "eager"
    request.getfixturevalue("no_code_generation")
    return "inductor"
