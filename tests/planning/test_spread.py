from itertools import product

import numpy as np
from hypothesis import given, settings, strategies as st

from compile_budget.planning.footprint import Footprint
from compile_budget.planning.spread import CandidateOffer, Intervals, spread

SIZES = st.integers(0, 1000)
OFFERS = st.builds(
    CandidateOffer, st.builds(Footprint, *[SIZES] * 4), st.integers(1, 50).map(float)
)


@settings(max_examples=60)
@given(st.lists(st.lists(OFFERS, min_size=1, max_size=4), min_size=1, max_size=3), st.data())
def test_rooms_meet_the_limit_and_hold_the_fastest_choice(menus, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    intervals = Intervals(rng.integers(0, 500, 5), rng.integers(0, 3, (5, len(menus), 4)))
    limit = data.draw(st.integers(0, 10_000))
    choices = [
        (
            max(intervals.peak([offer.footprint for offer in choice]), limit),
            sum(o.seconds for o in choice),
        )
        for choice in product(*menus)
    ]
    rooms = spread(intervals, menus, limit)
    seconds = sum(
        min(offer.seconds for offer in menu if offer.footprint.within(room))
        for menu, room in zip(menus, rooms, strict=True)
    )
    assert (max(intervals.peak(rooms), limit), seconds) == min(choices)
