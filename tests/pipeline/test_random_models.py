import pytest
from random_search import check
from support import THOROUGH


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_model(seed, device):
    check(seed, "eager", device)


def test_several_in_one_compile_under_inductor(device):
    check(0, "inductor", device, most_steps=3, count=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 25 if THOROUGH else 2))
def test_several_in_one_compile_with_shared_kernels(seed, device):
    check(seed, "shared_kernels", device, most_steps=5, count=3)
