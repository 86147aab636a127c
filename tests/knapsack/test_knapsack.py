import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from compile_budget import solve_knapsack
from compile_budget.config.options import HIRSCHBERG, OWN_KNAPSACKS
from compile_budget.knapsack import solve

VALUES = st.one_of(st.integers(1, 3), st.integers(1, 2**40), st.sampled_from([2**24, 2**40]))


@st.composite
def instances(draw, heaviest=40):
    weight = st.one_of(st.integers(0, 3), st.integers(0, heaviest))
    items = draw(st.lists(st.tuples(weight, VALUES), max_size=10))
    weights, values = [w for w, _ in items], [v for _, v in items]
    subset = sum(w for w in weights if draw(st.booleans()))
    near_a_subset = st.integers(max(subset - 1, 0), subset + 1)
    return weights, values, draw(st.one_of(st.integers(0, sum(weights) + 1), near_a_subset))


def optimum(weights, values, capacity):
    picks = np.array(list(product([0, 1], repeat=len(weights))), np.int64)
    return int(
        (picks @ np.array(values, np.int64))[picks @ np.array(weights, np.int64) <= capacity].max()
    )


def total(amounts, chosen):
    return sum(amounts[index] for index in chosen)


@pytest.mark.parametrize("solver", OWN_KNAPSACKS)
@given(st.one_of(instances(), instances(heaviest=2**40)))
def test_stays_within_capacity_and_leaves_out_nothing_that_fits(solver, instance):
    weights, values, capacity = instance
    chosen = solve_knapsack(weights, values, capacity, solver)
    room = capacity - total(weights, chosen)
    assert chosen == sorted(set(chosen))
    assert room >= 0
    assert all(weight > room for index, weight in enumerate(weights) if index not in chosen)


@pytest.mark.parametrize("solver", ["dp", HIRSCHBERG])
@settings(max_examples=300)
@given(instances())
def test_dynamic_programs_equal_brute_force(solver, instance):
    assert total(instance[1], solve_knapsack(*instance, solver)) == optimum(*instance)


@settings(max_examples=300)
@given(st.one_of(instances(), instances(heaviest=2**40)))
def test_ilp_is_within_a_millionth_of_brute_force(instance):
    assert total(instance[1], solve_knapsack(*instance, "ilp")) >= optimum(*instance) * (1 - 1e-6)


def test_greedy_goes_by_value_per_byte():
    assert solve_knapsack([6, 5, 5], [7, 5, 5], 10, "greedy") == [0]


@pytest.mark.parametrize("solver", ["dp", "hirschberg", "ilp"])
@pytest.mark.parametrize(
    ("instance", "wanted"),
    [
        (([1, 1], [1, 2], 1), [1]),
        (([50004, 50004, 3], [1, 2, 0], 100000), [1]),
        (([1, 1], [2**24, 1], 10), [0, 1]),
        (([1452, 469, 974, 1840], [8, 13, 89, 77], 2596), [1, 2]),
        (([], [], 5), []),
    ],
)
def test_inputs_that_pytorchs_solvers_get_wrong(solver, instance, wanted):
    assert solve_knapsack(*instance, solver) == wanted


@pytest.mark.parametrize("solver", ["dp", HIRSCHBERG])
def test_says_when_weights_were_rounded(solver):
    shared_factor = solve([6 << 30, 5 << 30, 5 << 30], [7, 5, 5], 10 << 30, solver)
    assert (shared_factor.chosen, shared_factor.approximate) == ([1, 2], False)
    assert solve([(6 << 30) + 1, 5 << 30, 5 << 30], [7, 5, 5], 10 << 30, solver).approximate


@pytest.mark.slow
def test_dp_refuses_a_huge_table_and_hirschberg_needs_little_memory():
    generator = np.random.default_rng(0)
    instance = generator.integers(1, 2000, 2000), generator.random(2000), 1_000_000 - 1
    with pytest.raises(ValueError, match="Hirschberg"):
        solve_knapsack(*instance, "dp")
    tracemalloc.start()
    chosen = solve_knapsack(*instance, "hirschberg")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 20
    assert total(instance[1], chosen) >= total(instance[1], solve_knapsack(*instance, "greedy"))


@pytest.mark.parametrize("name", OWN_KNAPSACKS)
def test_pytorchs_solvers_are_selectable(name):
    assert solve_knapsack([4, 0, 3, 9], [5, 1, 6, 2], 8, f"torch:{name}") == [0, 1, 2]
    assert solve_knapsack([], [], 8, f"torch:{name}") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.5], [1], 2), "whole number"),
        (([-1], [1], 2), "whole number"),
        (([1], [1], -2), "capacity"),
        (([1], [float("nan")], 2), "finite"),
        ((None, None, 3), "weights"),
        (([1], [10**400], 3), "finite"),
        (([1, 2], [1], 2), "one of each"),
        (([2**62, 1], [1, 1], 2), "larger unit"),
        (([1], [1], 2, "peak"), "Choose from: greedy, dp"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        solve_knapsack(*arguments)
