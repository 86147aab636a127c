import pytest
from support import ROOT, TORCHRUN, run, some_of, table

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "cases",
    [
        (*some_of(["fsdp", "ddp"], 0), "stages", "ddp-device", "fsdp-device"),
        ("talking", "collectives", "ddp-inductor"),
    ],
    ids=" ".join,
)
def test_two_ranks(cases):
    result = run([*TORCHRUN, ROOT / "tests" / "ranks.py", *cases])
    assert result.returncode == 0, result.stderr
    assert "plan_step" not in result.stderr  # which every doubt about a step's limit names
    graphs = table("graphs")
    assert (graphs["run_id"].nunique(), set(graphs["rank"])) == (1, {0, 1})
