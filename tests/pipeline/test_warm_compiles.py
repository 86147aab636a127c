"""A second process takes its code from the cache, and must behave as the first did."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from pandas.testing import assert_frame_equal
from support import Transformer, budgeted, last_graph, results, table, warnings_in
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

from compile_budget.errors import BudgetError
from compile_budget.pipeline import caching

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cold_cache(tmp_path):
    """The caches' keys include this tag, so the first compile is cold on any machine."""
    with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):
        yield


def anew(model, **options):
    torch.compiler.reset()
    counters.clear()
    return budgeted(model, compiler="inductor", **options)


def was_warm():
    cache = counters["aot_autograd"]
    return cache["autograd_cache_hit"] > 0 and not cache["autograd_cache_miss"]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x)).exp()


def test_it_skips_the_planner_and_gives_the_same_log_and_gradients():
    model = Transformer(1, dropout=0.1)
    x, steps = model.batch(), []
    for folder in ("cold", "warm"):
        forward = anew(model, peak_memory="1MiB", log_dir=folder, name=folder)
        steps.append(results(model, forward, x))
        assert was_warm() == (folder == "warm")
    torch.testing.assert_close(*steps, rtol=0, atol=0)
    loss = forward(x)
    twice = [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in "12"]
    torch.testing.assert_close(*twice, rtol=0, atol=0)

    assert table("graphs", "warm")[["model", "checked_against_code"]].values.tolist() == [
        ["warm", True]
    ]
    its_own = ["graph_id", "created", "model", "outer_model"]
    for name in ("graphs", "decisions", "timelines", "peaks", "knapsacks"):
        cold, warm = (
            table(name, folder).drop(columns=its_own, errors="ignore")
            for folder in ("cold", "warm")
        )
        assert_frame_equal(cold, warm, check_exact=True)


def test_it_still_warns_raises_and_guards_its_outputs(caplog):
    model, x = Small(), torch.randn(64, 8)
    anew(model, peak_memory=100)(x).sum().backward()
    cold = warnings_in(caplog)
    caplog.clear()
    output = anew(model, peak_memory=100)(x)
    assert was_warm()
    assert warnings_in(caplog) == cold != []
    output.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
        anew(model, peak_memory=100, on_miss="error")(x)
    assert isinstance(raised.value.inner_exception, BudgetError)


def test_whatever_shapes_a_plan_or_its_log_is_part_of_the_key(monkeypatch):
    model, x = Small(), torch.randn(64, 8)
    asked = {"peak_memory": "1MiB"}
    anew(model, **asked)(x)
    for other in ({"peak_memory": "2MiB"}, {"solver": "dp"}, {"save": "first"}):
        anew(model, **asked | other)(x)
        assert not was_warm(), other

    renamed = Small()
    renamed.other = renamed._modules["first"]
    renamed._modules["first"] = renamed._modules.pop("first")
    anew(renamed, **asked)(x)
    assert "other" in set(table("decisions")["module"])

    anew(model, **asked)(x)
    assert was_warm()
    monkeypatch.setattr(caching, "_source_digest", lambda: "another release")
    anew(model, **asked)(x)
    assert not was_warm()


def test_a_dynamic_graph_is_planned_for_this_runs_batch():
    model, peaks = Small(), []
    for rows in (16, 256, 16):
        anew(model, peak_memory="1MiB", dynamic=True)(torch.randn(rows, 8))
        peaks.append(last_graph()["predicted_peak_bytes"])
    assert was_warm()
    assert peaks[0] == peaks[2] < peaks[1]


def test_code_whose_notes_are_gone_or_damaged_is_planned_anew():
    model, x = Small(), torch.randn(64, 8)
    with mock.patch.object(caching, "write_atomic", wraps=caching.write_atomic) as write:
        anew(model, peak_memory="1MiB")(x)
    notes = Path(write.call_args.args[0])
    for damage in (notes.unlink, lambda: notes.write_bytes(b""), lambda: notes.write_text("text")):
        damage()
        anew(model, peak_memory="1MiB")(x)
        assert not was_warm()
    anew(model, peak_memory="1MiB")(x)
    assert was_warm()
    assert table("graphs")["checked_against_code"].tolist() == [True] * 5


def test_a_shipped_cache_is_counted_as_cold_code_is(tmp_path):
    model, x = Small(), torch.randn(64, 8)
    anew(model, peak_memory=100)(x).sum().backward()
    artifacts, _ = torch.compiler.save_cache_artifacts()
    with temporary_cache_dir(str(tmp_path / "elsewhere")):
        torch.compiler.load_cache_artifacts(artifacts)
        anew(model, peak_memory=100)(x)
    assert counters["inductor"]["fxgraph_cache_hit"]
    cold, shipped = table("graphs")[["fits", "checked_against_code", "predicted_peak_bytes"]].values
    assert [*cold] == [*shipped] == [False, True, cold[2]]
