import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from compile_budget.planning.patterns import Pattern, Point

SIZES = st.integers(1, 10**4)


@given(st.lists(SIZES, min_size=1, max_size=6), SIZES, st.integers(0, 10**6), st.integers(0, 99))
def test_what_lies_outside_is_never_underestimated_if_it_is_linear(measured, size, fixed, each):
    pattern = Pattern(["graph"], 0, np.zeros((1, 1, 4), int), {"graph": 1}, (), np.array([False]))
    for elements in measured:
        outside = np.array([fixed + each * elements])
        pattern.add(Point({"graph": elements}, np.array([7]), outside, is_firm=True))
    truth = 7 + fixed + each * size
    assert sum(pattern.least_beside(size))[0] <= truth <= pattern.most_beside(size)[0] + 1
    if min(measured) <= size <= max(measured):
        assert pattern.most_beside(size)[0] <= truth


@given(st.lists(SIZES, min_size=2, max_size=6), SIZES, st.integers(1, 10**9), st.integers(0, 99))
def test_what_only_one_lap_took_is_not_sure_to_grow(measured, more, once, each):
    pattern = Pattern(["graph"], 0, np.zeros((1, 1, 4), int), {"graph": 1}, (), np.array([False]))
    for elements in measured:
        outside = np.array([each * elements + once * (elements == max(measured))])
        pattern.add(Point({"graph": elements}, np.array([0]), outside, is_firm=True))
    size = max(measured) + more
    assert sum(pattern.least_beside(size))[0] <= each * size + once
