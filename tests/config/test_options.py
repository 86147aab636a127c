import pytest
from hypothesis import given, strategies as st

from compile_budget.config import host
from compile_budget.config.options import LIMITS, resolve
from compile_budget.errors import UsageError
from compile_budget.units import format_bytes, parse_bytes


def test_defaults(tmp_path):
    options = resolve({})
    assert (options.solver, options.activation_memory_budget) == ("peak", 0.5)
    assert options.log_dir == tmp_path / "compile_budget_logs"
    assert resolve({"log_dir": None}).log_dir is None


def test_pytorchs_own_budget_counts_only_when_none_is_given():
    assert resolve({}, torch_budget=0.2).activation_memory_budget == 0.2
    assert resolve({"activation_memory_budget": 0}, torch_budget=0.2).activation_memory_budget == 0
    assert resolve({"peak_memory": 5}, torch_budget=0.2).activation_memory_budget is None


@given(st.floats())
def test_a_budget_is_taken_exactly_or_refused(budget):
    given = {"activation_memory_budget": budget}
    if 0 <= budget <= 1:
        assert resolve(given).activation_memory_budget == budget
    else:
        with pytest.raises(UsageError, match=r"from 0 .* to 1"):
            resolve(given)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("512mib", 512 << 20),
        (" 1.5 KiB ", 1536),
        ("1000", 1000),
        (6e9, 6 * 10**9),
    ],
)
def test_sizes(given, size):
    assert resolve({"peak_memory": given}).peak_memory == size


@given(st.integers(1, 2**50))
def test_a_rounded_up_size_can_be_pasted_back(size):
    assert size <= parse_bytes(format_bytes(size, round_up=True)) <= size * 1.01 + 1


JUNK = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.lists(st.text())
)


@given(st.sampled_from([*LIMITS[1:], "solver", "save", "mode", "name", "log_dir", "x"]), JUNK)
def test_any_value_resolves_or_gets_an_error_that_names_the_option(key, value):
    try:
        outcome = repr(resolve({key: value}))
    except UsageError as error:
        outcome = str(error)
    assert key in outcome


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"solvr": "dp"}, "Did you mean 'solver'"),
        ({"budget": 0.5}, "Did you mean 'activation_memory_budget'"),
        ({"solver": "best"}, "peak, greedy, dp, .* torch:ilp"),
        ({"solver": "torch:peak"}, "Choose from"),
        ({"compiler": "gcc"}, "inductor, eager"),
        ({"on_miss": "ignore"}, "warn, error"),
        ({"activation_memory_budget": True}, "from 0"),
        ({"peak_memory": 0.5}, "use activation_memory_budget"),
        ({"peak_memory": 10**400}, "from 1 to 2"),
        ({"peak_memory": "9" * 400}, "from 1 to 2"),
        ({"activation_memory_budget": 10**400}, "from 0"),
        ({"peak_memory": 1.0}, "use activation_memory_budget"),
        ({"peak_memory": "1.0"}, "use activation_memory_budget"),
        ({"host_memory": 64}, "64GiB"),
        ({"peak_memory": "1,5GB"}, "6GiB"),
        ({"peak_memory": 1, "activation_memory_budget": 1}, "exclude each other"),
        ({"compiler": "eager", "mode": "max-autotune"}, "no effect"),
        ({"compiler": "eager", "max_autotune": True}, "no effect"),
    ],
)
def test_errors_name_the_remedy(given, message):
    with pytest.raises(UsageError, match=message):
        resolve(given, inductor_keys={"max_autotune"})


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [("device_memory", "24G", 24 << 30), ("host_memory", "0GiB", 0), ("log_dir", "None", None)],
)
def test_values_as_people_type_them(key, given, meant):
    assert getattr(resolve({key: given}), key) == meant


def test_the_host_on_auto_is_a_round_share_of_what_is_free(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(host, "free_bytes", lambda: 121 << 30)
    monkeypatch.setattr(host, "bytes_to_pin", host.bytes_to_pin.__wrapped__)
    assert resolve({"host_memory": " Auto"}).host_memory == 28 << 30
