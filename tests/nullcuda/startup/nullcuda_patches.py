"""What torch must leave out on the null driver, by module. No patch may initialise CUDA."""

import os
from types import SimpleNamespace


def turn_off_cudnn(torch):
    """cuDNN embeds its own CUDA runtime, which starts only on a real driver's private tables."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def expect_no_binaries(config):
    config.use_static_cuda_launcher = False
    config.bundle_triton_into_fx_graph_cache = False


def skip_kernels(heuristics):
    """Compiling kernels takes most of a compile's time, and none of them would run."""

    def pose_as_compiled(kernel, *args, **kwargs):
        # max-autotune reads a kernel's register use when it weighs a fusion.
        kernel.launchers = [SimpleNamespace(n_regs=32, n_spills=0)]

    heuristics.CachingAutotuner.precompile = pose_as_compiled
    heuristics.CachingAutotuner.run = pose_as_compiled


PATCHES = {"torch": turn_off_cudnn}
if os.environ.get("NULL_TRITON") != "compile":
    PATCHES["torch._inductor.config"] = expect_no_binaries
    PATCHES["torch._inductor.runtime.triton_heuristics"] = skip_kernels
