"""Builds driver.c into a libcuda.so.1 for the installed torch."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE / "driver.c"
BUILDS = HERE.parent.parent / "build" / "nullcuda"
LIBRARY_NAME = "libcuda.so.1"
NVML_NAME = "libnvidia-ml.so.1"  # Expandable segments ask it about links to other GPUs.
TORCH_LIBRARIES = ["libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so"]
# Called by Triton or looked up at run time, so torch's symbol tables do not list them.
UNLISTED_CALLS = {
    "cuCtxGetLimit",
    "cuCtxSetCurrent",
    "cuCtxSetLimit",
    "cuDevicePrimaryCtxRetain",
    "cuFuncSetAttribute",
    "cuFuncSetCacheConfig",
    "cuGetErrorString",
    "cuInit",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuModuleUnload",
    "cuOccupancyMaxActiveClusters",
    "cuPointerGetAttributes",
    "cuTensorMapEncodeIm2col",
    "cuTensorMapEncodeTiled",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
}
KERNEL_LAUNCH_CALLS = {
    "__cudaGetKernel",
    "__cudaLaunchKernel",
    "__cudaPopCallConfiguration",
    "__cudaPushCallConfiguration",
}
# These return text, and the real runtime gives it without a GPU.
REAL_CALLS = {"cudaGetErrorName", "cudaGetErrorString"}


def built_driver():
    """The library, in a folder of its own for each torch and each version of this tool."""
    packages = packages_folder()
    sources = [SOURCE, *sorted(HERE.rglob("*.py"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    library = BUILDS / f"torch-{importlib.metadata.version('torch')}-{digest[:12]}" / LIBRARY_NAME
    if not library.exists():
        build(library, packages)
    return library


def packages_folder():
    torch = importlib.util.find_spec("torch")
    packages = torch and Path(torch.origin).parent.parent
    if not packages or not (packages / "nvidia/cu13/include").is_dir():
        sys.exit(f"The null driver needs a CUDA 13 build of torch, and {sys.executable} has none.")
    return packages


def build(library, packages):
    library.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that concurrent runs never load half a library.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        defaults, output = Path(scratch, "defaults.c"), Path(scratch, LIBRARY_NAME)
        defaults.write_text(default_calls(packages))
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY_NAME}"]
        flags += [f"-I{packages}/nvidia/cu13/include"]
        flags += [f"-I{packages}/triton/backends/nvidia/include"]
        subprocess.check_call(["gcc", *flags, SOURCE, defaults, "-o", output])
        (link := Path(scratch, NVML_NAME)).symlink_to(LIBRARY_NAME)
        link.replace(library.with_name(NVML_NAME))
        output.replace(library)


def default_calls(packages):
    """C source in which each call succeeds and does nothing, unless driver.c defines it."""
    libraries = [packages / "torch/lib" / name for name in TORCH_LIBRARIES]
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", *libraries], text=True
    )
    symbols = {word.partition("@")[0] for word in listing.split()}
    listed = {symbol for symbol in symbols if symbol.startswith(("cuda", "cublas"))}
    calls = sorted((listed | UNLISTED_CALLS | KERNEL_LAUNCH_CALLS) - REAL_CALLS)
    return "".join(f"__attribute__((weak)) int {call}() {{ return 0; }}\n" for call in calls)
