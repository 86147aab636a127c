"""The longest sequence that `compile-budget estimate` promises trains, and 15% more does not."""

import json

import pytest
from cuda.test_device_memory import no_limit_afterwards  # noqa: F401
from support import THOROUGH, command

from benchmarks.estimates import CASES, MORE, Case, config_of, flags_of, trains

FEW_LAYERS = Case("mistral", {"num_hidden_layers": 6, "sliding_window": None}, "8GiB")


@pytest.mark.parametrize("case", [FEW_LAYERS, *(CASES.values() if THOROUGH else ())])
def test_max_length(case):
    config_of(case).save_pretrained("model")
    status, output = command("estimate", "hf:model", *flags_of(case))
    assert status == 0, output
    length = json.loads(output[output.index("{\n") :])["max_length"]
    assert trains(case, length)
    assert not trains(case, int(MORE * length))
