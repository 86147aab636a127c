import pytest
import torch
from faults import FAULTS
from support import (
    CLI,
    COMPILERS,
    Transformer,
    assert_matches_eager,
    command,
    run,
    table,
)

pytestmark = pytest.mark.needs_a_gpu


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_gradients(fault, compiler):
    for solver, budget in [("peak", 0), ("dp", 0), ("torch:dp", 0.3), ("peak", 1)]:
        torch.compiler.reset()
        FAULTS[fault]("cuda", budget=budget, solver=solver, compiler=compiler)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    model = Transformer(1).cuda()
    options = {"budget": 0.2, "compiler": "inductor", "mode": mode}
    for _ in range(3):
        assert_matches_eager(model, [model.batch().cuda()], tolerance=1e-3, **options)


def test_compare_records_running_out_of_memory(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import torch, support\n"
        "def build():\n"
        "    torch.cuda.set_per_process_memory_fraction(1.2e9 / torch.cuda.mem_get_info()[1])\n"
        "    model = support.Transformer(8, 128)\n"
        "    return model, model.batch(128, 256)\n"
    )
    flags = ["--device=cuda", "--compiler=eager", "--solvers=peak", "--peak-memory=600MiB"]
    result = run([*CLI, "compare", "greedy.py:build", *flags])
    rows = table("measurements").set_index("solver")
    assert rows.loc["torch.compile", "status"] == "out_of_memory", result.stdout
    assert rows.loc["peak", "peak_bytes"] <= 600 << 20
    assert rows.loc["peak", "gradient_check"] == "ok"


def test_tune_and_then_check():
    flags = ["unet", "--device=cuda", "--batch-size=64"]
    assert command("tune", *flags, "--peak-memory=900MiB", "--solvers=peak,dp")[0] == 0
    status, output = command("check", *flags)
    assert status == 0, output
    assert "within the limit of 900.00 MiB" in output
