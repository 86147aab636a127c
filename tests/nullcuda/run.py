"""Runs Python on the GPU or, where there is none, on a CUDA driver that does nothing.

    python tests/nullcuda/run.py FILE ... | -m MODULE ... | -c CODE ...

The null driver poses as one H100. It needs Linux, gcc and a CUDA 13 build of torch. The caching
allocator, ATen's host code with its scratch buffers, autograd's device thread, Inductor's Triton
scheduler and CUDA graph trees are real, so the allocator's statistics are what that code asks for,
at any model size. No kernel runs, so values and times mean nothing: small copies to the host give
zeros. cuDNN is off, so convolutions, batch norm and attention use ATen's own kernels, whose scratch
memory differs from cuDNN's. NCCL is untried.

    NULL_CUDA=1          is set for the program and its children when they are on the null driver
    NULL_GPU_MIB=24000   sets the GPU's size, which is otherwise 81000 MiB
    NULL_GPUS=2          poses as so many GPUs, up to 8
    NULL_NO_VMM=1        says that it has no expandable segments
    NULL_TRITON=compile  also compiles each of Inductor's kernels for sm_90
"""

import ctypes
import os
import sys
from pathlib import Path

from driver_build import built_driver

STARTUP = Path(__file__).resolve().with_name("startup")


def has_real_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    if hasattr(driver, "cudaMalloc"):  # Only the null driver holds the runtime too.
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def prepended(variable, entry):
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def null_environment():
    """The whole set-up is in variables, so that child processes inherit it."""
    library = built_driver()
    caches = library.parent / f"caches-{os.environ.get('NULL_TRITON') or 'skip'}"
    return {
        "NULL_CUDA": "1",
        "PYTHONPATH": prepended("PYTHONPATH", STARTUP),
        # By name, since LD_PRELOAD cannot hold a path with a space in it.
        "LD_PRELOAD": prepended("LD_PRELOAD", library.name),
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Kernels chosen by made-up times must never reach a real GPU. The tag keeps graphs apart
        # even in a cache folder that the program picks itself.
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(library.parent / "triton"),
        "TORCH_COMPILE_CACHE_KEY_TAG": f"nullcuda-{caches.name}",
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def check_settings():
    if os.environ.get("NULL_TRITON", "") not in ("", "compile"):
        sys.exit("NULL_TRITON must be 'compile' or unset.")
    if not (os.environ.get("NULL_GPU_MIB") or "0").isdecimal():
        sys.exit("NULL_GPU_MIB must be a whole number of MiB.")
    if os.environ.get("NULL_GPUS", "") not in ("", *"12345678"):
        sys.exit("NULL_GPUS must be a number from 1 to 8.")


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if has_real_gpu():
        os.environ.pop("NULL_CUDA", None)
    else:
        check_settings()
        os.environ.update(null_environment())
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
