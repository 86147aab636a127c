"""Split PyTorch's min-cut partitioner into steps, so that we can choose what it saves."""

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
    info: Any  # the partitioner's `NodeInfo`
    forward_output_count: int
    region_budget: float | None  # a budget that the user set on a region of the traced code
    prepared_like: Callable[[fx.GraphModule], Any]  # runs `prepare` on a rewritten copy

    def cut(self, bans: int, may_recompute: Collection[fx.Node] = ()) -> tuple[list[fx.Node], Any]:
        """Run PyTorch's minimum cut. Return the nodes to save, and those it would not recompute.

        `bans` is 2 for plain compile's rules, 1 to drop its fusion heuristics, and 0 to protect
        only matmuls, convolutions, attention and reductions. `may_recompute` is exempt from them.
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
        """Return the nodes that the forward's outputs and effects need, and all `extra` needs."""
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
        """Return the forward and the backward that save these nodes.

        They have AOTAutograd's signatures, and their ops are in the joint graph's order.
        """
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
        """Return modules with the inputs and outputs that `extract` gives, but stubs for ops.

        This is for a caller that writes the ops itself, and whose backward reads all of `saved`.
        """
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        results: Any = (output := self.module.graph.output_node()).args[0]
        results_and_saved = {*saved, *output.all_input_nodes}
        # If only the backward computes a forward output, PyTorch inspects that output's ancestors.
        copies_all_ops = any(
            node in self.info.tangents_closure or is_backward(node)
            for node in results[: self.forward_output_count]
            if isinstance(node, fx.Node)
        )
        for node in self.module.graph.nodes:
            if copies_all_ops or node.op in ("placeholder", "output"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            elif node in results_and_saved or is_symbolic(node):
                copies[node] = graph.create_node("call_function", _stub, name=node.name)
            else:
                continue
            copies[node].meta = node.meta
        saved = [copies[node] for node in saved]
        with graph.inserting_before(copies[output]):
            reader = graph.call_function(BARRIER, (saved, False))
        reader.meta["partitioner_tag"] = "must_be_in_backward"
        return replace(self, module=module_of(graph, self.module)).extract(saved)

    def finish(self, forward: fx.GraphModule, backward: fx.GraphModule, reorder: bool) -> Modules:
        """Apply the partitioner's last steps to a forward and a backward, and return them.

        Random ops that are recomputed get a saved generator state. With `reorder`, the backward is
        put in the order of eager autograd, as in plain compile.
        """
        tagged = [n for n in self.module.graph.nodes if is_tagged_random(n) and must_recompute(n)]
        if any(map(hazard_of, tagged)):
            # Ops whose randomness is switched off need no saved generator state.
            not_drawing = {
                node: node.meta.pop("recompute") for node in tagged if not hazard_of(node)
            }
            results: Any = forward.graph.output_node().args[0]
            symbols = sum(map(is_symbolic, results[self.forward_output_count :]))
            forward, backward = partitioners.functionalize_rng_ops(
                self.module, forward, backward, symbols
            )
            for node, policy in not_drawing.items():
                node.meta["recompute"] = policy
        if reorder:
            backward = partitioners.reordering_to_mimic_autograd_engine(backward)
            forward, backward = map(partitioners.raise_getitems, (forward, backward))
        return (
            partitioners.thread_graphsafe_rng_from_hops(forward, is_backward=False),
            partitioners.thread_graphsafe_rng_from_hops(backward, is_backward=True),
        )


def _stub() -> None:
    """Stand in for the ops that compute a value, in a graph that is never run."""


def without_a_backward(module: fx.GraphModule) -> Joint:
    """Wrap an inference graph in just enough of a `Joint` for it to be tiled and simulated."""
    graph = module.graph
    results: Any = graph.output_node().args[0]
    inputs = graph.find_nodes(op="placeholder")
    nodes = [node for node in graph.nodes if node.op != "output"]
    info = SimpleNamespace(inputs=inputs, required_fw_nodes=nodes, tangents_closure=frozenset())
    return Joint(module, info, len(results), None, without_a_backward)


class _ReadyToChoose(Exception):
    """Raised to stop PyTorch's partitioner just before it chooses what to save."""


def prepare(module: fx.GraphModule, inputs: Any, **kwargs: Any) -> Joint | Modules:
    """Run PyTorch's partitioner up to its choice of what to save, and return the `Joint`.

    If the backward is empty there is no choice, and the finished modules are returned instead. The
    steps before the choice differ between versions of torch and have no entry point of their own,
    so we let the partitioner run and stop it there.
    """

    def stop(_: fx.Graph, info: Any, memory_budget: float) -> None:
        raise _ReadyToChoose(info, memory_budget)

    # The partitioner's CSE would merge two equal calls of a random op that it does not list.
    # A custom op may be random without saying so.
    random_ops = {
        node.target.overloadpacket
        for node in module.graph.nodes
        if hazard_of(node) in (Hazard.RANDOM, Hazard.OPAQUE) and isinstance(node.target, OpOverload)
    }
    unset = -1.0  # No real budget is negative, so any other value came from a region.
    try:
        with (
            CHOOSE_SAVED.replaced_by(stop),
            RANDOM_OPS.replaced_by([*RANDOM_OPS.current(), *random_ops]),
            aot_config.patch(activation_memory_budget=unset),
        ):
            modules = partitioners.min_cut_rematerialization_partition(module, inputs, **kwargs)
    except _ReadyToChoose as ready:
        info, budget = ready.args
        prepare_copy = functools.partial(prepare, inputs=inputs, **kwargs)
        region_budget = None if budget == unset else budget
        return Joint(module, info, kwargs["num_fwd_outputs"], region_budget, prepare_copy)
    if any(node.name.startswith("tangents") for node in module.graph.find_nodes(op="placeholder")):
        raise CHOOSE_SAVED.never_called()
    return modules


def _scipy_minimum_cut(network: Any, source: str, sink: str) -> Any:
    """Return the same cut as `networkx.minimum_cut`, in a fraction of its time."""
    ids = {source: SOURCE, sink: SINK}
    for name in network:
        ids.setdefault(name, len(ids))
    edges = [(ids[a], ids[b], capacity) for a, b, capacity in network.edges(data="capacity")]
    side = sink_side(len(ids), edges)
    if side is None:
        raise networkx.NetworkXUnbounded("Every cut is infinite.")
    cut_off = {name for name, index in ids.items() if side[index]}
    return None, (ids.keys() - cut_off, cut_off)
