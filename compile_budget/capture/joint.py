"""PyTorch's min-cut partitioner, taken apart so that we make the choice in its middle."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import networkx
from torch import fx

from compile_budget.compat.patches import CHOOSE_SAVED, MINIMUM_CUT, RANDOM_OPS, SAVES_OPAQUE_APART
from compile_budget.compat.private import OpOverload, aot_config, partitioners
from compile_budget.ir.hazards import Hazard, hazard_of, is_symbolic, is_tagged_random
from compile_budget.ir.nodes import is_backward, module_of, must_recompute
from compile_budget.ir.ops import BARRIER
from compile_budget.planning.mincut import SINK, SOURCE, sink_side

Modules = tuple[fx.GraphModule, fx.GraphModule]
_networkx_minimum_cut = MINIMUM_CUT.current()


@dataclass
class Joint:
    """The joint graph as PyTorch has it when it is about to choose what to save."""

    module: fx.GraphModule
    info: Any
    forward_output_count: int
    region_budget: float | None
    prepared_like: Callable[[fx.GraphModule], Any]  # `prepare`, for a rewritten copy

    def cut(self, bans: int, may_recompute: Collection[fx.Node] = ()) -> tuple[list[fx.Node], Any]:
        """PyTorch's minimum cut: the nodes to save, and those it would not recompute.

        `bans` is 2 for plain compile's rules, 1 without its fusion heuristics, and 0 to
        protect only matmuls, convolutions, attention and reductions.
        """
        bans = 0 if aot_config.aggressive_recomputation else bans
        options = partitioners.MinCutOptions(
            ban_if_used_far_apart=bans > 1 and aot_config.ban_recompute_used_far_apart,
            ban_if_long_fusible_chains=bans > 1 and aot_config.ban_recompute_long_fusible_chains,
            ban_if_materialized_backward=bans > 1
            and aot_config.ban_recompute_materialized_backward,
            ban_if_not_in_allowlist=bans > 0 and aot_config.ban_recompute_not_in_allowlist,
            ban_if_reduction=aot_config.ban_recompute_reductions,
        )
        thread, was_called = threading.current_thread(), False

        def minimum_cut(*args: Any, **kwargs: Any) -> Any:
            nonlocal was_called
            was_called, is_ours = True, threading.current_thread() is thread
            return (_scipy_minimum_cut if is_ours else _networkx_minimum_cut)(*args, **kwargs)

        allowed: Any = set(may_recompute)
        with MINIMUM_CUT.replaced_by(minimum_cut):
            found = partitioners.solve_min_cut(self.module.graph, self.info, options, allowed)
        if not was_called:
            raise MINIMUM_CUT.never_called()
        return found

    def forward_nodes(self, extra: Iterable[fx.Node]) -> set[fx.Node]:
        """What the forward's outputs and effects need, and all that leads to `extra`."""
        nodes = {
            node for node in self.info.required_fw_nodes if node not in self.info.tangents_closure
        }
        stack = list(extra)
        while stack:
            node = stack.pop()
            if node not in nodes:
                nodes.add(node)
                stack += node.all_input_nodes
        return nodes

    def extract(self, saved: Sequence[fx.Node]) -> Modules:
        """Forward and backward in the joint graph's order, with AOTAutograd's signatures."""
        groups: dict[str, Any] = {"saved_sym_nodes": [n for n in saved if is_symbolic(n)]}
        if SAVES_OPAQUE_APART:
            groups["saved_opaque_nodes"] = list(filter(partitioners.is_opaque_node, saved))
        apart = {node for group in groups.values() for node in group}
        return partitioners._extract_fwd_bwd_modules(
            self.module,
            [node for node in saved if node not in apart],
            num_fwd_outputs=self.forward_output_count,
            static_lifetime_input_nodes=self.info.static_lifetime_input_nodes,
            **groups,
        )

    def signatures(self, saved: Sequence[fx.Node]) -> Modules:
        """Like `extract`, for a caller that writes the ops itself and reads all that is saved."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        results: Any = (output := self.module.graph.output_node()).args[0]
        edges = {*saved, *output.all_input_nodes}
        # PyTorch looks at what lies before an output that only the backward makes.
        is_whole = any(
            node in self.info.tangents_closure or is_backward(node)
            for node in results[: self.forward_output_count]
            if isinstance(node, fx.Node)
        )
        for node in self.module.graph.nodes:
            if is_whole or node.op in ("placeholder", "output"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            elif node in edges or is_symbolic(node):
                copies[node] = graph.create_node("call_function", _left_out, name=node.name)
            else:
                continue
            copies[node].meta = node.meta
        saved = [copies[node] for node in saved]
        with graph.inserting_before(copies[output]):
            reader = graph.call_function(BARRIER, (saved, False))
        reader.meta["partitioner_tag"] = "must_be_in_backward"
        return replace(self, module=module_of(graph, self.module)).extract(saved)

    def finish(self, forward: fx.GraphModule, backward: fx.GraphModule, reorder: bool) -> Modules:
        tagged = [n for n in self.module.graph.nodes if is_tagged_random(n) and must_recompute(n)]
        if any(map(hazard_of, tagged)):
            # These draw nothing, so they need no saved state.
            idle = {node: node.meta.pop("recompute") for node in tagged if not hazard_of(node)}
            results: Any = forward.graph.output_node().args[0]
            symbols = sum(map(is_symbolic, results[self.forward_output_count :]))
            forward, backward = partitioners.functionalize_rng_ops(
                self.module, forward, backward, symbols
            )
            for node, policy in idle.items():
                node.meta["recompute"] = policy
        if reorder:
            backward = partitioners.reordering_to_mimic_autograd_engine(backward)
            forward, backward = map(partitioners.raise_getitems, (forward, backward))
        return (
            partitioners.thread_graphsafe_rng_from_hops(forward, is_backward=False),
            partitioners.thread_graphsafe_rng_from_hops(backward, is_backward=True),
        )


def _left_out() -> None:
    """Stands for the ops that make a value, in a graph that is never run."""


def without_a_backward(module: fx.GraphModule) -> Joint:
    """Enough of a joint graph to be tiled and simulated."""
    graph = module.graph
    results: Any = graph.output_node().args[0]
    inputs = graph.find_nodes(op="placeholder")
    nodes = [node for node in graph.nodes if node.op != "output"]
    info = SimpleNamespace(inputs=inputs, required_fw_nodes=nodes, tangents_closure=frozenset())
    return Joint(module, info, len(results), None, without_a_backward)


class _ReadyToChoose(Exception):
    pass


def prepare(module: fx.GraphModule, inputs: Any, **kwargs: Any) -> Joint | Modules:
    """Modules come back only when the backward is empty, which leaves nothing to choose.

    The steps before the choice differ between versions of torch and have no entry point of
    their own, so we let the partitioner run and stop it there.
    """

    def stop(_: fx.Graph, info: Any, memory_budget: float) -> None:
        raise _ReadyToChoose(info, memory_budget)

    # Its search for repeated ops would merge two equal calls of a random op that it does not list.
    # A custom op may be random without saying so.
    random_ops = {
        node.target.overloadpacket
        for node in module.graph.nodes
        if hazard_of(node) in (Hazard.RANDOM, Hazard.OPAQUE) and isinstance(node.target, OpOverload)
    }
    unset = -1.0
    try:
        with (
            CHOOSE_SAVED.replaced_by(stop),
            RANDOM_OPS.replaced_by([*RANDOM_OPS.current(), *random_ops]),
            aot_config.patch(activation_memory_budget=unset),
        ):
            modules = partitioners.min_cut_rematerialization_partition(module, inputs, **kwargs)
    except _ReadyToChoose as ready:
        info, budget = ready.args
        again = functools.partial(prepare, inputs=inputs, **kwargs)
        region_budget = None if budget == unset else budget
        return Joint(module, info, kwargs["num_fwd_outputs"], region_budget, again)
    if any(node.name.startswith("tangents") for node in module.graph.find_nodes(op="placeholder")):
        raise CHOOSE_SAVED.never_called()
    return modules


def _scipy_minimum_cut(network: Any, source: str, sink: str) -> Any:
    """The same cut as NetworkX finds, in a fraction of its time."""
    ids = {source: SOURCE, sink: SINK}
    for name in network:
        ids.setdefault(name, len(ids))
    edges = [(ids[a], ids[b], capacity) for a, b, capacity in network.edges(data="capacity")]
    side = sink_side(len(ids), edges)
    if side is None:
        raise networkx.NetworkXUnbounded("Every cut is infinite.")
    cut_off = {name for name, index in ids.items() if side[index]}
    return None, (ids.keys() - cut_off, cut_off)
