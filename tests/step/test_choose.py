"""The choice of rows, against a search of all choices and a replay of the step."""

from itertools import product

from hypothesis import given, settings, strategies as st

from compile_budget.planning.costs import ACCELERATOR
from compile_budget.step.choose import Item, Outside, RowCost, choose
from compile_budget.step.memory_model import Curve, MemoryModel
from compile_budget.step.readings import CallReadings


@st.composite
def tables(draw):
    """Like real ones: what keeps less takes longer, and a backward holds what was kept."""
    kept = sorted(draw(st.lists(st.integers(0, 100), min_size=1, max_size=3, unique=True)))
    seconds = sorted(draw(st.lists(st.integers(1, 50), min_size=len(kept), max_size=len(kept))))
    more = draw(st.integers(1, 40))
    return [RowCost(x, x + more, x + 2 * more, y) for x, y in zip(kept, seconds[::-1], strict=True)]


@st.composite
def items(draw):
    kinds = draw(st.lists(tables(), min_size=1, max_size=2))
    outside = st.builds(Outside, *[st.integers(0, 30)] * 4)
    parts = st.tuples(st.sampled_from(kinds), outside, st.integers(0, 20), st.booleans())
    one = parts.map(lambda given: Item(*given))
    found = draw(st.lists(one, min_size=1, max_size=6))
    return found if draw(st.booleans()) else [x._replace(is_retained=False) for x in found]


def played(items, rows, dropped=()):
    """The peak, from the calls' forwards and then their backwards."""
    costs = [item.costs[row] for item, row in zip(items, rows, strict=True)]
    level, starts, peak = 0, [], 0
    for place, (item, cost) in enumerate(zip(items, costs, strict=True)):
        level -= items[place - 1].input_bytes * (place - 1 in dropped)
        starts.append(level)
        peak = max(peak, level + cost.forward, level + cost.kept + item.outside.forward)
        level += cost.kept + item.outside.held
    for place, (item, cost) in reversed([*enumerate(zip(items, costs, strict=True))]):
        first = max(x for x in range(place + 1) if x not in dropped)
        recomputed = sum(items[x].input_bytes for x in range(first + 1, place))
        level = starts[place] + recomputed + item.gradients
        later = sum(x.kept for x in costs[place:]) * item.is_retained
        between = cost.kept + item.outside.backward
        peak = max(peak, level + between, level + item.outside.incoming + cost.backward + later)
    return peak


@settings(max_examples=300)
@given(items(), st.integers(0, 700))
def test_it_fits_whenever_a_choice_does_and_is_near_the_fastest(items, room):
    found = choose(items, room)
    assert found.peak == played(items, found.rows)
    choices = [
        (played(items, rows), sum(x.costs[row].seconds for x, row in zip(items, rows, strict=True)))
        for rows in product(*(range(len(item.costs)) for item in items))
    ]
    assert found.peak <= max(room, min(choices)[0])
    if fitting := [seconds for peak, seconds in choices if peak <= room]:
        one_call = max(x.costs[0].seconds - x.costs[-1].seconds for x in items)
        assert found.seconds <= min(fitting) + one_call


def chain(calls, peak=50):
    costs = [RowCost(0, peak // 2, peak, 1.0)]
    return [
        Item(costs, Outside(held=10), input_bytes=10 * (0 < x < calls - 1)) for x in range(calls)
    ]


@given(st.integers(3, 60), st.integers(2, 12))
def test_dropped_inputs_reach_as_far_as_runs_of_falling_length(calls, slots):
    """The last call keeps its input, and the first's is not counted."""
    items, room = chain(calls), 50 + 10 * slots
    found = choose(items, room)
    assert played(items, found.rows, found.dropped) <= found.peak
    assert (found.peak <= room) == (calls - 1 <= (slots + 1) * (slots + 2) // 2 - 1)
    assert found.peak <= max(room, min(choose(items, 50 + 10 * x).peak for x in range(13)))
    assert bool(found.dropped) == (calls - 1 > slots)


@given(st.integers(8, 30), st.integers(5, 9), st.data())
def test_inputs_that_are_dropped_already_stay_dropped(calls, slots, data):
    gone = data.draw(st.sets(st.integers(1, calls // 2), max_size=3))
    items = [x._replace(is_dropped=place in gone) for place, x in enumerate(chain(calls))]
    found = choose(items, 50 + 10 * slots)
    assert found.dropped >= gone
    assert played(items, found.rows, found.dropped) <= found.peak


def test_the_host_takes_no_more_than_it_has_room_for():
    costs = [RowCost(100, 100, 100, 1.0), RowCost(0, 100, 100, 2.0), RowCost(0, 100, 100, 1.1, 100)]
    found = choose([Item(costs)] * 10, 300, host_room=450)
    assert sorted(found.rows) == [0] * 3 + [1] * 3 + [2] * 4


def test_the_host_is_left_to_the_inputs_if_nothing_else_fits():
    kept, checkpointed = RowCost(100, 100, 100, 1.0), RowCost(0, 100, 100, 2.0)
    costs = [kept, checkpointed, RowCost(-10, 100, 100, 1.1, 110), RowCost(-10, 100, 100, 2.1, 10)]
    assert choose([Item(costs, Outside(held=10))] * 30, 150, host_room=330).peak <= 150


@given(st.tuples(*[st.integers(0, 50)] * 3), st.sets(st.integers(1, 400), min_size=1), st.data())
def test_a_curve_lies_above_what_is_convex_between_its_points(factors, sizes, data):
    def real(size):
        return factors[0] + factors[1] * size + factors[2] * size**2

    curve = Curve()
    for size in sizes:
        curve.add(size, [real(size)])
    size = data.draw(st.integers(1, max(sizes)))
    assert curve.most(size)[0] >= real(size) - 1
    assert curve.least(max(sizes)) == curve.most(max(sizes)) == (real(max(sizes)),)


def test_an_offload_for_a_later_call_does_not_raise_the_peak():
    wide = Item([RowCost(10, 0, 100, 1.0), RowCost(0, 0, 110, 1.0, host=10)])
    found = choose([wide, Item([RowCost(0, 50, 50, 1.0)])], room=100, aim=20, host_room=99)
    assert (found.rows, found.peak) == ([0, 0], 100)


@given(st.integers(2, 40), st.integers(1, 40), st.integers(0, 900))
def test_a_room_that_the_host_can_reach_is_reached_whatever_the_aim(count, given, aim):
    """An aim that is out of reach has each call lower its own peak, which the copies raise."""
    costs = [RowCost(50, 90, 120, 1.0), RowCost(0, 90, 120, 2.0), RowCost(0, 20, 40, 2.1)]
    costs += [x.offloaded(given, ACCELERATOR, 1.0) for x in costs]
    room = 40 + 2 * given
    assert choose([Item(costs, Outside(held=given))] * count, room, aim, 1 << 20).peak <= room


def test_what_a_smaller_batch_hands_on_is_not_taken_from_a_larger_one():
    model = MemoryModel()
    model.learn(["a"], 100, CallReadings(outside=Outside(held=850)), 0, False, False, handed=800)
    assert model.around(["a"], 10, is_lower_bound=False, handed=80).outside.held == 130


def test_calls_are_still_checkpointed_once_the_host_is_over_full():
    sent = Item([RowCost(0, 10, 10, 1.0, host=100)])
    later = [Item([RowCost(100, 100, 100, 1.0), RowCost(0, 100, 100, 2.0)])] * 4
    assert choose([sent, *later], room=100, host_room=50).peak == 100
