"""The private names of torch that the other packages use. They import them from here alone.

When a version of torch moves or renames one of them, this is the one file to change.
"""

from torch import (
    _is_functional_tensor as is_functional_tensor,
    _TorchCompileInductorWrapper as InductorWrapper,
)
from torch._C import (
    DisableTorchFunctionSubclass,
    _AutoDispatchBelowADInplaceOrView as AutoDispatchBelowADInplaceOrView,
    _DisableAutocast as DisableAutocast,
    _get_nnpack_enabled as get_nnpack_enabled,
    _has_storage as has_storage,
    _set_throw_on_mutable_data_ptr as set_throw_on_mutable_data_ptr,
)
from torch._C._profiler import (
    ProfilerConfig,
    ProfilerState,
    _ExperimentalConfig as ExperimentalConfig,
)
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config, maybe_mark_dynamic, run as run_compiled_only
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import tls as dynamo_tls
from torch._dynamo.utils import counters as dynamo_counters
from torch._functorch import config as aot_config, partitioners
from torch._functorch._activation_checkpointing import knapsack as torch_knapsack
from torch._functorch._aot_autograd.descriptors import (
    ForwardTokenAOTOutput,
    GradAOTOutput,
    InputMutationAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
)
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import config as inductor_config, ir as inductor_ir, lowering
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import write_atomic
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import convert_shape_to_symint, convert_to_symint, get_donated_idxs
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import make_channels_last_strides_for, make_contiguous_strides_for
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.amp.autocast_mode import (
    _enter_autocast as enter_autocast,
    _exit_autocast as exit_autocast,
)
from torch.autograd import (
    _disable_profiler_legacy as disable_profiler_legacy,
    _enable_profiler_legacy as enable_profiler_legacy,
    _enable_record_function as enable_record_function,
    _profiler_enabled as profiler_enabled,
    _record_function_with_args_enter as record_function_with_args_enter,
    _record_function_with_args_exit as record_function_with_args_exit,
)
from torch.fx._lazy_graph_module import _make_graph_module as make_graph_module
from torch.optim.optimizer import _default_to_fused_or_foreach as default_to_fused_or_foreach
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes as disable_current_modes,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter
