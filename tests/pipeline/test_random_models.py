import pytest
from random_search import check


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_model(seed, device):
    check(seed, "eager", device)


def test_several_in_one_compile_under_inductor(device):
    check(0, "inductor", device, most_steps=3, count=4)
