// A CUDA driver and runtime that pose as one H100 and run no kernel.
// Only the calls whose answers matter are here. driver_build.py makes all the others succeed.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  MIB = 1 << 20,
  MOST_CARDS = 8,
  PAGE_BYTES = 4096,
  DEFAULT_CARD_MIB = 81000,
  POSED_CUDA_VERSION = 13000,
  COMPUTE_MAJOR = 9,
  MULTIPROCESSORS = 132,
  WARP_THREADS = 32,
  BLOCK_THREADS = 1024,
  MULTIPROCESSOR_THREADS = 2048,
  MULTIPROCESSOR_BLOCKS = 32,
  REGISTERS = 65536,
  KERNEL_REGISTERS = 32,
  BLOCK_SHARED_BYTES = 49152,
  BLOCK_SHARED_BYTES_OPT_IN = 232448,
  MULTIPROCESSOR_SHARED_BYTES = 233472,
  L2_BYTES = 50 * MIB,
  BUS_BITS = 5120,
  // Long, since benchmarks repeat a kernel until their time is used up.
  ELAPSED_MS = 5,
};

// Callers compare handles with null and with each other, and never read them.
static void *const SOME_HANDLE = (void *)8;
static void *new_handle(void) { return calloc(1, 64); }

// The card

static size_t card_bytes(void) {
  const char *mib = getenv("NULL_GPU_MIB");
  return (size_t)(mib && *mib ? atol(mib) : DEFAULT_CARD_MIB) * MIB;
}

static int card_count(void) {
  const char *count = getenv("NULL_GPUS");
  return count && *count ? atoi(count) : 1;
}

static _Thread_local int current_card;

static int card_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return BLOCK_THREADS;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return BLOCK_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return BLOCK_SHARED_BYTES_OPT_IN;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return MULTIPROCESSOR_SHARED_BYTES;
    case cudaDevAttrWarpSize: return WARP_THREADS;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrGlobalMemoryBusWidth: return BUS_BITS;
    case cudaDevAttrL2CacheSize: return L2_BYTES;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return MULTIPROCESSOR_THREADS;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return MULTIPROCESSOR_BLOCKS;
    case cudaDevAttrComputeCapabilityMajor: return COMPUTE_MAJOR;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return !getenv("NULL_NO_VMM");
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .name = "Null H100",
      .totalGlobalMem = card_bytes(),
      .major = COMPUTE_MAJOR,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP_THREADS,
      .maxThreadsPerBlock = BLOCK_THREADS,
      .maxThreadsPerMultiProcessor = MULTIPROCESSOR_THREADS,
      .maxBlocksPerMultiProcessor = MULTIPROCESSOR_BLOCKS,
      .sharedMemPerBlock = BLOCK_SHARED_BYTES,
      .sharedMemPerBlockOptin = BLOCK_SHARED_BYTES_OPT_IN,
      .sharedMemPerMultiprocessor = MULTIPROCESSOR_SHARED_BYTES,
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .l2CacheSize = L2_BYTES,
      .memoryBusWidth = BUS_BITS,
  };
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = card_attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = card_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Writes the call's one result and succeeds.
#define ANSWER(result, value) { *(result) = (value); return 0; }

cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, card_count())
cudaError_t cudaGetDevice(int *device) ANSWER(device, current_card)
cudaError_t cudaSetDevice(int device) ANSWER(&current_card, device)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, POSED_CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, POSED_CUDA_VERSION)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
    ANSWER(value, card_attribute(attribute))

CUresult cuDeviceGetCount(int *count) ANSWER(count, card_count())
int nvmlDeviceGetCount_v2(int *count) ANSWER(count, card_count())
int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count, void *all) ANSWER(count, 0)

CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(device, ordinal)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, current_card)
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) ANSWER(can, 0)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, SOME_HANDLE)
CUresult cuDriverGetVersion(int *version) ANSWER(version, POSED_CUDA_VERSION)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
    ANSWER(value, card_attribute(attribute))

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory

// Atomic, since autograd allocates from a thread of its own.
static atomic_size_t used_bytes[MOST_CARDS];

static void *address_space(size_t bytes, int access) {
  void *start = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

struct header { size_t bytes; int card; };

static struct header *header_of(void *block) { return (void *)((char *)block - PAGE_BYTES); }

// As on a card, the host faults if it touches the block. The page before it is its header.
cudaError_t cudaMalloc(void **block, size_t bytes) {
  if (used_bytes[current_card] + bytes > card_bytes()) return cudaErrorMemoryAllocation;
  struct header *header = address_space(PAGE_BYTES + bytes, PROT_NONE);
  if (!header) return cudaErrorMemoryAllocation;
  mprotect(header, PAGE_BYTES, PROT_READ | PROT_WRITE);
  *header = (struct header){bytes, current_card};
  used_bytes[current_card] += bytes;
  *block = (char *)header + PAGE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaFree(void *block) {
  if (!block) return cudaSuccess;
  struct header *header = header_of(block);
  used_bytes[header->card] -= header->bytes;
  munmap(header, PAGE_BYTES + header->bytes);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = card_bytes();
  *free_bytes = *total_bytes - used_bytes[current_card];
  return cudaSuccess;
}

// For backend:cudaMallocAsync. Its one pool caches nothing.
static atomic_size_t pool_bytes, pool_peak;

cudaError_t cudaMallocAsync(void **block, size_t bytes, cudaStream_t stream) {
  cudaError_t error = cudaMalloc(block, bytes);
  if (!error && (pool_bytes += bytes) > pool_peak) pool_peak = pool_bytes;
  return error;
}

cudaError_t cudaFreeAsync(void *block, cudaStream_t stream) {
  if (block) pool_bytes -= header_of(block)->bytes;
  return cudaFree(block);
}

static bool is_a_peak(enum cudaMemPoolAttr attribute) {
  return attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
    ANSWER((size_t *)value, is_a_peak(attribute) ? pool_peak : pool_bytes)

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
  if (is_a_peak(attribute)) pool_peak = pool_bytes;
  return cudaSuccess;
}

// For expandable segments. A handle is a block that is never mapped.
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags)
    ANSWER(start, (CUdeviceptr)address_space(bytes, PROT_NONE))

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  return cudaMalloc((void **)handle, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  cudaFree((void *)handle);
  return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void **block, size_t bytes, unsigned flags) {
  *block = address_space(bytes + 1, PROT_READ | PROT_WRITE);  // mmap refuses a length of zero.
  return *block ? cudaSuccess : cudaErrorMemoryAllocation;
}

// The driver would move it to the host whenever the card is short of room.
cudaError_t cudaMallocManaged(void **block, size_t bytes, unsigned flags) {
  return cudaHostAlloc(block, bytes, flags);
}

// Large copies to the host write nothing, so that pinned memory of any size costs no RAM.
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost && bytes <= MIB) memset(to, 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
    ANSWER(attributes, (struct cudaPointerAttributes){0})

// Kernel launchers ask only for a tensor's address on the device.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
    ANSWER((CUdeviceptr *)value, pointer)

// Streams and events

// Capture goes by stream: torch keeps an allocation out of a graph's pool by making it on another.
// Each stream and event notes the last capture that it took part in, or zero.
struct CUstream_st { unsigned long long capture; };
struct CUevent_st { unsigned long long capture; };
static _Atomic unsigned long long captures_begun, open_capture;

static bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

static bool is_capturing(cudaStream_t stream) {
  return open_capture && !is_default(stream) && stream->capture == open_capture;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) ANSWER(stream, new_handle())
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
    ANSWER(stream, new_handle())
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
    ANSWER(stream, new_handle())
cudaError_t cudaEventCreate(cudaEvent_t *event) ANSWER(event, new_handle())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) ANSWER(event, new_handle())
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
    ANSWER(ms, ELAPSED_MS)

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  event->capture = is_capturing(stream) ? open_capture : 0;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

// A stream joins a capture by waiting for one of its events.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (open_capture && event->capture == open_capture && !is_default(stream))
    stream->capture = open_capture;
  return cudaSuccess;
}

// CUDA graphs, captured one at a time

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (is_default(stream)) return cudaErrorStreamCaptureUnsupported;
  stream->capture = open_capture = ++captures_begun;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  open_capture = 0;
  *graph = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  if (id) *id = open_capture;
  if (graph) *graph = SOME_HANDLE;
  if (dependencies) *dependencies = NULL;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// torch warns of a graph with no nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
    ANSWER(count, 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags)
    ANSWER(executable, new_handle())

// Kernels

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = BLOCK_THREADS,
      .numRegs = KERNEL_REGISTERS,
      .ptxVersion = 10 * COMPUTE_MAJOR,
      .binaryVersion = 10 * COMPUTE_MAJOR,
      .maxDynamicSharedSizeBytes = BLOCK_SHARED_BYTES_OPT_IN,
  };
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: ANSWER(value, BLOCK_THREADS)
    case CU_FUNC_ATTRIBUTE_NUM_REGS: ANSWER(value, KERNEL_REGISTERS)
    default: ANSWER(value, 0)
  }
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int threads, size_t shared_bytes, unsigned flags)
    ANSWER(blocks, 2)

// NVRTC, which builds some of ATen's kernels, asks for private tables and can do without them.
CUresult cuGetExportTable(const void **table, const CUuuid *name) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) ANSWER(module, SOME_HANDLE)
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(module, SOME_HANDLE)
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name)
    ANSWER(kernel, SOME_HANDLE)

// cuBLAS

int cublasCreate_v2(void **handle) ANSWER(handle, new_handle())
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *algorithms,
                                   int *found) ANSWER(found, 1)
