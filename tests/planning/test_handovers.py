from itertools import combinations

from hypothesis import given, strategies as st

from compile_budget.planning.handovers import Segment, fewest_ends, lowest_peak, peak_with

SIZES = st.integers(0, 20)


@given(st.lists(st.builds(Segment, SIZES, SIZES, SIZES, SIZES), min_size=1, max_size=7), SIZES)
def test_no_fewer_stages_meet_the_limit(segments, limit):
    places = range(len(segments) - 1)
    choices = [ends for count in range(len(segments)) for ends in combinations(places, count)]
    limit = max(limit, lowest_peak(segments))
    ends = fewest_ends(segments, limit)
    assert peak_with(segments, ends) <= limit
    assert len(ends) == min(len(each) for each in choices if peak_with(segments, each) <= limit)
