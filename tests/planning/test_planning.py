import math
from dataclasses import replace
from itertools import combinations, pairwise

import networkx
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from synthetic import dense_graph, graph_of_kernels, random_graph

from compile_budget.planning.bound import least_rerun_seconds, rerun_seconds
from compile_budget.planning.explain import timeline
from compile_budget.planning.frontier import Frontier
from compile_budget.planning.graph import Policy
from compile_budget.planning.mincut import SINK, SOURCE, cheapest_saved_set, sink_side
from compile_budget.planning.saving import plan_saving
from compile_budget.planning.simulator import Simulator

SEEDS = st.integers(0, 10**6)


@st.composite
def plans(draw, fused):
    graph = random_graph(draw(SEEDS), draw(st.integers(1, 12)), fused)
    times = st.lists(st.integers(0, len(graph.groups)), unique=True, max_size=3).map(sorted)
    return Simulator(graph).run({value: draw(times) for value in graph.forward_values})


def frontier_of(graph):
    simulator = Simulator(graph)
    plain = plan_saving(simulator, graph.forward_values)
    return Frontier(simulator, plain), plain


@given(plans(fused=False))
def test_simulated_memory_equals_a_step_by_step_replay(plan):
    graph, steps = plan.graph, plan.schedule.steps
    ops = [graph.ops[index] for index in steps]

    def is_live(value, born, now):
        later = ops[born + 1 :]
        recomputed = next((i for i, op in enumerate(later) if value in op.writes), len(later))
        reads = [born + 1 + i for i, op in enumerate(later[:recomputed]) if value in op.reads]
        is_output = value in graph.outputs and plan.boundary_slot in reads
        return is_output or now <= max(reads, default=born)

    replayed = [
        sum(
            graph.sizes[value]
            for born, op in enumerate(ops[: now + 1])
            for value in op.writes
            if is_live(value, born, now)
        )
        for now in range(len(ops))
    ]
    assert plan.memory.tolist() == replayed
    assert plan.seconds == pytest.approx(sum(op.seconds for op in ops))


@given(plans(fused=True))
def test_any_drops_give_a_lawful_schedule(plan):
    graph, made = plan.graph, set()
    for index in plan.schedule.steps:
        assert made.issuperset(graph.ops[index].reads)
        made.update(graph.ops[index].writes)
    repeated = {value for index in plan.repeats for value in graph.ops[index].writes}
    assert all(graph.policies[value] is not Policy.KEEP for value in repeated)
    assert Simulator(graph).run(plan.drops()).schedule.steps == plan.schedule.steps


@given(plans(fused=True))
def test_timeline_kinds_add_up(plan):
    parts = timeline(plan, plan.memory)
    assert np.array_equal(sum(parts.values()), plan.memory)
    assert min(part.min() for part in parts.values()) >= 0
    assert parts["saved"][plan.boundary_slot] == plan.saved_bytes


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([6, 14, 80]))
@pytest.mark.slow
def test_a_lower_limit_never_gives_a_higher_peak(seed, size):
    frontier, plain = frontier_of(random_graph(seed, size))
    limits = np.linspace(0, plain.peak - 1, 30).astype(int).tolist()
    found = [frontier.fastest_within(limit) for limit in limits]
    for limit, plan in zip(limits, found, strict=True):
        assert plan.peak <= max(limit, frontier.lowest().peak)
    for tighter, looser in pairwise(found):
        assert tighter.peak <= looser.peak
    assert frontier.fastest_within(plain.peak) is plain


@settings(max_examples=10)
@given(SEEDS, st.floats(0, 1))
def test_the_plan_does_not_depend_on_earlier_questions(seed, share):
    graph = random_graph(seed, 80)
    (used, plain), (fresh, _) = frontier_of(graph), frontier_of(graph)
    used.lowest()
    limit = int(share * plain.peak)
    assert used.fastest_within(limit).schedule == fresh.fastest_within(limit).schedule


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_within_two_percent_of_an_exhaustive_search(seed, fused):
    graph = random_graph(seed, size=9, fused=fused)
    simulator, values = Simulator(graph), graph.forward_values
    every_plan = [
        plan_saving(simulator, saved)
        for count in range(len(values) + 1)
        for saved in combinations(values, count)
    ]
    frontier, plain = frontier_of(graph)
    for limit in {plan.peak for plan in every_plan if plan.peak < plain.peak}:
        best = min(plan.seconds for plan in every_plan if plan.peak <= limit)
        found = frontier.fastest_within(limit)
        assert found.peak <= limit
        assert found.seconds <= best * 1.02


def test_a_source_that_outlives_the_peak_is_held_and_not_remade():
    source, evicted, wide, after_the_peak = range(4)
    graph = graph_of_kernels(
        [
            ((), 1000, 50.0),
            ((source,), 1000, 1.0),
            ((), 3000, 50.0),
            ((source,), 0, 1.0),
            ((after_the_peak,), 0, 1.0),
            ((evicted,), 0, 1.0),
        ]
    )
    frontier, plain = frontier_of(graph)
    assert (plain.peak, plain.memory.argmax()) == (5000, wide)
    assert frontier.fastest_within(4000).repeats == [evicted]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_dense_graph_sheds_a_fifth_of_its_peak_cheaply(seed):
    frontier, plain = frontier_of(dense_graph(seed, 400))
    plan = frontier.fastest_within(plain.peak * 4 // 5)
    assert plan.peak <= plain.peak * 0.8
    assert plan.seconds <= plain.seconds * 1.1


@given(st.one_of(plans(fused=True), plans(fused=False)), st.booleans())
def test_no_schedule_reruns_less_than_the_bound(plan, is_searched):
    plan = frontier_of(plan.graph)[0].lowest() if is_searched else plan
    assert least_rerun_seconds(plan.graph, plan.peak) <= rerun_seconds(plan) + 1e-12


@pytest.mark.parametrize(("peak", "seconds"), [(700, 0), (600, 1), (550, 2.5), (500, 4), (400, 9)])
def test_the_bound_takes_the_cheapest_values_first(peak, seconds):
    waiting = [((), 100, 3.0), ((), 100, 1.0), ((), 100, 5.0)]
    graph = graph_of_kernels([*waiting, ((), 400, 1.0), ((0, 1, 2), 0, 1.0)])
    assert least_rerun_seconds(graph, peak) == pytest.approx(seconds, rel=1e-4)


CAPACITIES = st.one_of(st.integers(0, 5), st.integers(0, 2**50), st.just(math.inf))


@settings(max_examples=300)
@given(st.dictionaries(st.tuples(st.integers(0, 6), st.integers(0, 6)), CAPACITIES, max_size=25))
def test_minimum_cut_equals_networkx(capacities):
    edges = [(a, b, capacity) for (a, b), capacity in capacities.items() if a != b]
    network = networkx.DiGraph()
    network.add_nodes_from(range(7))
    network.add_weighted_edges_from(edges, weight="capacity")
    side = sink_side(7, edges)
    try:
        _, (_, wanted) = networkx.minimum_cut(network, SOURCE, SINK)
    except networkx.NetworkXUnbounded:
        wanted = None
    assert (side if side is None else set(np.flatnonzero(side))) == wanted


def test_a_cut_of_terabytes_at_the_highest_price():
    graph = random_graph(3, 12)
    huge = replace(graph, values=tuple(replace(x, bytes=x.bytes << 20) for x in graph.values))
    assert cheapest_saved_set(huge, 1.0) == cheapest_saved_set(graph, 1.0)
