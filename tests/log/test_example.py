"""The log that ships with the package."""

import json
import re
from itertools import product

import pandas as pd
import pyarrow.parquet as pq
from support import command

from compile_budget.config.options import HIRSCHBERG
from compile_budget.dashboard.moves import TILES, WHOLE, moves_of
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.reader import Log
from compile_budget.log.schema import BASELINES

FILES = sorted(EXAMPLE.glob("*/*"))
SOLVERS = ("peak", "greedy", "dp", HIRSCHBERG, "ilp")


def test_it_is_small_and_has_no_local_path():
    assert 0 < sum(file.stat().st_size for file in FILES) < 10**7
    for file in FILES:
        for column in pq.read_table(file).columns:
            if "string" in str(column.type):
                cells = (
                    column.to_pylist()
                    if "list" in str(column.type)
                    else column.unique().to_pylist()
                )
                assert not re.search(r"(^|[\s\'(])/\w+/|site-packages", "\n".join(map(str, cells)))


def test_every_solver_was_measured_on_every_model_under_the_same_budgets():
    report = json.loads(command("report", "--example", "--json")[1])
    assert report["skipped_files"] == []
    timed = [each for each in report["comparisons"] if each["measured"]]
    assert len(timed) >= 8
    assert sum("pretrained" in each["model"] for each in timed) >= 3
    for comparison in report["comparisons"]:
        assert comparison["basis"] == ("measured" if comparison in timed else "memory only")
        assert comparison["machine"]
        ours = [each for each in comparison["settings"] if each["solver"] not in BASELINES]
        asked = {(x["solver"], (x["activation_memory_budget"], x["peak_memory"])) for x in ours}
        assert asked == set(product(SOLVERS, {budget for _, budget in asked}))
        assert len(comparison["settings"]) == len(ours) + len(BASELINES)
        for setting in ours:
            assert (setting["status"], setting["peak_measured"]) == ("ok", True)
            assert setting["gradient_check"] == ("ok" if comparison in timed else None)
    assert report["device_runs"]


def test_every_region_spares_something_also_one_that_is_run_whole():
    log = Log(EXAMPLE)
    regions = pd.concat(
        moves_of(plan, log) for plan in log.rows("graphs") if plan["solver"] == "peak"
    )
    regions = regions[regions["decision"].isin([TILES, WHOLE])]
    assert regions["how"].str.startswith("whole").equals(regions["decision"] == WHOLE)
    assert regions["decision"].nunique() == 2
    assert (regions["spared"] > 0).all()
