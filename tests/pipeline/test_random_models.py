import os
import random

import pytest
import torch
from random_models import WIDTH, RandomModel
from support import assert_matches_eager

from compile_budget.config.options import SOLVERS

# For a longer search: RANDOM_MODELS=2000 pytest tests/test_random_models.py
COUNT = int(os.environ.get("RANDOM_MODELS", "40"))
# Generating code takes ten times as long as all the rest.
IN_INDUCTOR = range(0, COUNT, 70)


@pytest.mark.parametrize("seed", range(COUNT))
def test_matches_eager(seed, caplog):
    rng = random.Random(seed)
    options = {"solver": rng.choice([*SOLVERS, *["peak"] * 6])}
    options |= rng.choice([{"budget": b} for b in (0, 0, 0.2, 0.6, 1)] + [{"peak_memory": 1}])
    if seed in IN_INDUCTOR:
        options |= {"compiler": "inductor", "fallback_random": True}
    x = torch.randn(4, WIDTH, WIDTH, dtype=torch.float64, requires_grad=rng.random() < 0.5)
    model = RandomModel(seed).double()
    options |= {"dynamic": rng.random() < 0.1, "log_dir": None}
    # Dynamo itself fails on a dynamic float that two checkpointed regions read.
    with torch._dynamo.config.patch(specialize_float=True):
        assert_matches_eager(model, [x], 1e-6, **options)
    assert "The planner failed" not in caplog.text
