"""Have Inductor generate each shared kernel once, as a function in its code, and call it.

`shared_kernels.py` finds them and inserts the op that is lowered here.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from compile_budget.codegen.lowerings import choices_with_barriers
from compile_budget.codegen.pausing import SHARED_KERNEL_PREFIX
from compile_budget.codegen.shared_kernels import SHARED_KERNEL, shared_kernels
from compile_budget.compat.inductor import is_dense
from compile_budget.compat.patches import SHARES_KERNELS
from compile_budget.compat.private import (
    GraphLowering,
    V,
    convert_shape_to_symint,
    convert_to_symint,
    fake_tensor_prop,
    inductor_config,
    inductor_ir,
    lowering,
    post_grad_passes,
    view_to_reshape,
)

# Each of these settings optimizes across kernels, needs the whole graph, or generates code in which
# we cannot define functions.
_WHOLE_GRAPH_SETTINGS = (
    *("max_autotune", "max_autotune_gemm", "combo_kernels", "memory_planning", "freezing"),
    *("post_grad_custom_pre_pass", "post_grad_custom_post_pass"),
    *("_pre_fusion_custom_pass", "_post_fusion_custom_pass", "reorder_for_compute_comm_overlap"),
    *("cpp_wrapper", "fx_wrapper"),
)


def may_share_kernels(module: fx.GraphModule) -> bool:
    """Return whether this torch version and Inductor's settings allow shared kernels in `module`.

    Layout optimization rules them out too, as convolutions then set the layouts of nearby ops.
    """
    return SHARES_KERNELS and not (
        inductor_config.triton.cudagraphs
        or any(getattr(inductor_config, name) for name in _WHOLE_GRAPH_SETTINGS)
        or GraphLowering.decide_layout_opt(module, is_inference=False)
    )


class _SharedKernelCall(inductor_ir.InvokeSubgraph):
    """The node of Inductor's IR that calls a shared kernel.

    The kernel may overwrite its donated operands. One that turns out to live on is cloned first.
    """

    donated: Sequence[bool]
    symbols: Sequence[Any]

    def codegen(self, wrapper: Any) -> None:
        with inductor_config.patch(size_asserts=False):  # The calling graph checks its own inputs.
            wrapper.codegen_subgraph_common(self.subgraph)
        inputs: Any = self.inputs
        arguments = [
            x.codegen_reference() + ".clone()" * (is_donated and not self._ends_here(x, wrapper))
            for x, is_donated in zip(inputs, self.donated, strict=True)
        ]
        listed = f"[{', '.join([*arguments, *map(wrapper.codegen_sizevar, self.symbols)])}]"
        # The caller drops its references first, so the kernel can free each after its last loop.
        ending = dict.fromkeys(x.get_name() for x in inputs if _is_last_use(x.get_name()))
        boxed = f"({listed}, {''.join(f'{name} := None, ' for name in ending)})[0]"
        assert self.subgraph is not None
        wrapper.writeline(f"{self.get_name()} = {self.subgraph.name}({boxed})")

    def _ends_here(self, buffer: Any, wrapper: Any) -> bool:
        """Return whether nothing reads `buffer` after this call, so that it may be overwritten.

        Inductor's passes may have merged it with a value that lives on.
        """
        name, inputs = buffer.get_name(), list[Any](self.inputs)
        return (
            _is_last_use(name)
            and wrapper.can_reuse(buffer)
            and [x.get_name() for x in inputs].count(name) == 1
            and not any(name in getattr(x, "get_inputs_that_alias_output", list)() for x in inputs)
        )


def _is_last_use(name: str) -> bool:
    scheduler = V.graph.scheduler
    buffer = scheduler.name_to_buf.get(name)
    can_free = buffer.can_free() if buffer else name in V.graph.graph_inputs
    return can_free and name in scheduler.buffer_names_to_free


def _lower(digest: str, operands: list[Any]) -> list[Any]:
    graph, donated = shared_kernels[digest]
    for box in operands:
        inductor_ir.as_storage_and_layout(inductor_ir.ExternKernel.realize_input(box), freeze=True)
    inputs = inductor_ir.InputsKernel.unwrap_storage(
        [*map(inductor_ir.ExternKernel.realize_input, operands)]
    )
    donated = [
        is_donated and _owns_its_memory(x) for x, is_donated in zip(inputs, donated, strict=True)
    ]
    # Inductor may have given them other strides than they were traced with.
    key = repr((digest, donated, [(x.get_stride(), inductor_ir.is_unaligned(x)) for x in inputs]))
    lowered = vars(V.graph).setdefault("compile_budget_shared_kernels", {})
    if key not in lowered:
        lowered[key] = _lowered(f"{SHARED_KERNEL_PREFIX}{len(lowered)}", graph, inputs, donated)
    subgraph, symbols = lowered[key]
    call = _SharedKernelCall(
        subgraph, inputs, inductor_ir.MultiOutputLayout(device=inputs[0].get_device())
    )
    call.donated, call.symbols = donated, symbols
    return [
        inductor_ir.TensorBox.create(
            inductor_ir.MultiOutput(_layout_of(result), call, [(list, place)], True)
        )
        for place, result in enumerate(subgraph.graph.graph_outputs)
    ]


def _owns_its_memory(operand: Any) -> bool:
    return (
        isinstance(operand, inductor_ir.OperationBuffer)
        and not (operand.get_inputs_that_alias_output() or operand.get_mutation_names())
        and is_dense(_example_of(operand))
    )


def _layout_of(result: Any) -> inductor_ir.FixedLayout:
    sizes = result.get_size(), result.get_stride(), result.get_layout().offset
    return inductor_ir.FixedLayout(result.get_device(), result.get_dtype(), *sizes)


def _example_of(operand: Any) -> torch.Tensor:
    shape, strides = map(convert_shape_to_symint, (operand.get_size(), operand.get_stride()))
    with V.fake_mode:
        return torch.empty_strided(
            shape, strides, dtype=operand.get_dtype(), device=operand.get_device()
        )


def _lowered(
    name: str, graph: fx.Graph, inputs: Sequence[Any], donated: Sequence[bool]
) -> tuple[inductor_ir.Subgraph, Sequence[Any]]:
    """Lower a shared kernel's graph. Return it with the sizes that it takes after its operands."""
    module = fx.GraphModule(torch.nn.Module(), copy.deepcopy(graph))
    given = module.graph.find_nodes(op="placeholder")
    examples: list[Any] = [*map(_example_of, inputs)]
    examples += [node.meta["val"] for node in given[len(inputs) :]]
    # The generated code can name a symbol only if it is an argument by itself.
    symbols = sorted(free_symbols(examples), key=str)
    for symbol in symbols:
        with module.graph.inserting_before(given[-1].next):
            given.append(module.graph.placeholder(f"given_{symbol}"))
        examples.append(convert_to_symint(symbol))

    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [*range(len(output.args[0]))]
    output.meta["original_output_strides"] = [x.meta["val"].stride() for x in output.args[0]]
    view_to_reshape(module)
    with torch.no_grad():
        fake_tensor_prop(module, examples)
    if inductor_config.use_post_grad_passes:
        post_grad_passes(module, V.graph.is_inference)

    inner = _lower_subgraph(module, examples, name, donated)
    # The caller assumes that each result is new memory, which it may overwrite.
    if shared := _aliased_results(inner):
        _copy_results(module.graph, shared)
        inner = _lower_subgraph(module, examples, name, donated)
    pairs = zip(inner.graph_input_names, inputs, strict=False)
    inner.unaligned_buffers.update(
        each for each, operand in pairs if inductor_ir.is_unaligned(operand)
    )
    sizes = [x.node.expr for x in examples[len(inputs) :]]
    return inductor_ir.Subgraph(name=inner.name, graph_module=module, graph=inner), sizes


def _lower_subgraph(
    module: fx.GraphModule, examples: list[Any], name: str, donated: Sequence[bool]
) -> Any:
    inner = V.graph.make_subgraph(module, examples, name)
    # Only a backward's inputs can be donated.
    inner.is_backward, inner.bw_donated_idxs = True, [i for i, x in enumerate(donated) if x]
    with V.set_graph_handler(inner), V.set_choices_handler(choices_with_barriers()):
        inner.run(*examples)
    inner.is_backward = V.graph.is_backward
    return inner


def _aliased_results(inner: Any) -> list[int]:
    """Return the positions of the results that alias an operand or another result.

    Inductor's passes can turn a result into such a view.
    """
    names = [result.get_name() for result in inner.graph_outputs]
    return [
        place
        for place, name in enumerate(names)
        if name in names[:place]
        or name not in inner.name_to_buffer
        or isinstance(inner.name_to_buffer[name].get_output_spec(), inductor_ir.NonOwningLayout)
    ]


def _copy_results(graph: fx.Graph, places: Sequence[int]) -> None:
    output: Any = graph.output_node()
    results = [*output.args[0]]
    with graph.inserting_before(output):
        for place in places:
            value = results[place].meta["val"]
            results[place] = graph.call_function(torch.ops.aten.clone.default, (results[place],))
            results[place].meta["val"] = value.clone()
    output.args = (results,)


lowering.lowerings[SHARED_KERNEL] = _lower
