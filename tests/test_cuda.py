import pytest
import torch
from faults import FAULTS
from support import (
    CLI,
    COMPILERS,
    SkipNet,
    Transformer,
    assert_matches_eager,
    budgeted,
    command,
    held_by_autograd,
    last_graph,
    measured_peak,
    needs_cuda,
    run,
    table,
)

import compile_budget

pytestmark = needs_cuda


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_gradients(fault, compiler):
    for solver, budget in [("peak", 0), ("dp", 0), ("torch:dp", 0.3), ("peak", 1)]:
        torch.compiler.reset()
        FAULTS[fault]("cuda", budget=budget, solver=solver, compiler=compiler)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "size"),
    [(lambda: Transformer(4, 256, dropout=0.1), (31, 500)), (lambda: SkipNet(64), (15, 120))],
)
def test_the_limit_holds(build, size, dtype, compiler):
    model = build().to("cuda", dtype)
    x = model.batch(*size).to("cuda", dtype)
    budgeted(model, 1)(x)
    limit = int(0.6 * last_graph()["plain_peak_bytes"])
    forward = budgeted(model, compiler=compiler, peak_memory=limit)
    peak = measured_peak(model, forward, x)
    assert last_graph()["fits"]
    assert peak <= last_graph()["predicted_peak_bytes"] <= min(limit, 1.1 * peak)
    assert last_graph()["saved_bytes"] == pytest.approx(
        held_by_autograd(model, forward, x), rel=0.02
    )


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


@pytest.mark.parametrize("compiler", COMPILERS)
def test_one_limit_holds_for_blocks_compiled_one_by_one(compiler):
    model = Transformer(6, 256, dropout=0.1).cuda()
    x = model.batch(31, 500).cuda()
    limit = int(0.4 * measured_peak(model, model, x))
    for block in model.blocks:
        block.compile(backend="budgeted", options={"compiler": compiler})
    plan = compile_budget.plan_step(lambda: model(x).backward(), limit)
    assert plan.fits
    assert 0.8 * limit < measured_peak(model, model, x) <= limit


def test_enable_and_a_declared_maximum():
    model = Transformer(4, 256).cuda()
    limit = int(0.5 * measured_peak(model, model, model.batch(32, 512).cuda()))
    forward = torch.compile(model)
    with compile_budget.enable(peak_memory=limit):
        for length in (64, 512):
            x = model.batch(32, length).cuda()
            torch._dynamo.mark_dynamic(x, 1, min=32, max=512)
            assert measured_peak(model, forward, x) <= limit


def test_tune_and_then_check():
    flags = ["unet", "--device=cuda", "--batch-size=64"]
    assert command("tune", *flags, "--peak-memory=900MiB", "--solvers=peak,dp")[0] == 0
    status, output = command("check", *flags)
    assert status == 0, output
    assert "within the limit of 900.00 MiB" in output
