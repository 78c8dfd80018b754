// The CUDA runtime and driver of a machine with no GPU. Device memory is host memory, and a launch
// does nothing. library.py adds, for each call that is not here, one that only returns success.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MULTIPROCESSORS = 132, THREADS = 1024, REGISTERS = 65536, WARP = 32, VERSION = 13000 };
static const size_t MEMORY = (size_t)80 << 30;

// Set by events.py, to hear of each wait that a program asks for.
void (*sim_on_wait)(void);

static __thread int current_device;

static int setting(const char *name) { return atoi(getenv(name)); }

static int shared_memory(void) {
  int sm = setting("SIM_SM");
  return sm == 80 ? 166912 : sm == 90 || sm == 100 ? 232448 : 101376;
}

static void *new_handle(void) {
  static uintptr_t last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

// Devices

// The machine's number for a device of this process, or -1 if CUDA_VISIBLE_DEVICES has too few.
static int physical_device(int device) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return device < setting("SIM_GPUS") ? device : -1;
  for (; device > 0 && visible; device--) {
    visible = strchr(visible, ',');
    if (visible) visible++;
  }
  return visible && *visible ? atoi(visible) : -1;
}

int sim_current_gpu(void) { return physical_device(current_device); }

cudaError_t cudaGetDeviceCount(int *count) {
  for (*count = 0; physical_device(*count) >= 0;) ++*count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (physical_device(device) < 0) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  int sm = setting("SIM_SM");
  *properties = (struct cudaDeviceProp){
      .major = sm / 10,
      .minor = sm % 10,
      .uuid.bytes = {physical_device(device) + 1},
      .pciBusID = physical_device(device) + 1,
      .totalGlobalMem = MEMORY,
      .memoryBusWidth = 5120,
      .l2CacheSize = 50 << 20,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = THREADS,
      .maxThreadsPerMultiProcessor = 2 * THREADS,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {THREADS, THREADS, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = shared_memory(),
      .sharedMemPerMultiprocessor = shared_memory(),
  };
  snprintf(properties->name, sizeof properties->name, "Simulated %s", getenv("SIM_NAME"));
  return cudaSuccess;
}

// The runtime and the driver number these alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return setting("SIM_SM") / 10;
    case cudaDevAttrComputeCapabilityMinor: return setting("SIM_SM") % 10;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrWarpSize: return WARP;
    case cudaDevAttrMaxThreadsPerBlock: return THREADS;
    case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory();
    default: return 1;
  }
}

// Memory

cudaError_t cudaMalloc(void **pointer, size_t size) {
  return posix_memalign(pointer, 512, size ? size : 1) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
  free(pointer);
  return cudaSuccess;
}

static struct Pinned {
  char *start;
  size_t size;
  struct Pinned *next;
} *pinned;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  if (cudaMalloc(pointer, size)) return cudaErrorMemoryAllocation;
  struct Pinned *block = malloc(sizeof *block);
  pthread_mutex_lock(&pinned_lock);
  *block = (struct Pinned){*pointer, size, pinned};
  pinned = block;
  pthread_mutex_unlock(&pinned_lock);
  return cudaSuccess;
}

// There is no cudaFreeHost to match, so an address that was pinned once stays so.
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  for (struct Pinned *block = pinned; block; block = block->next)
    if ((size_t)((const char *)pointer - block->start) < block->size)
      found->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(
    void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  memset(to, value, size);
  return cudaSuccess;
}

// Waits

static cudaError_t waited(void) {
  if (sim_on_wait) sim_on_wait();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return waited(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return waited(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return waited(); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return cudaErrorNotSupported;  // a replay would compute nothing
}

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "the simulator cannot do this";
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Calls that only fill in an answer

#define ANSWER(call, answers) \
  cudaError_t call { return (answers), cudaSuccess; }

ANSWER(cudaDriverGetVersion(int *version), *version = VERSION)
ANSWER(cudaRuntimeGetVersion(int *version), *version = VERSION)
ANSWER(cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device),
       *value = attribute(which))
ANSWER(cudaDeviceCanAccessPeer(int *can, int device, int peer), *can = 0)
ANSWER(cudaDeviceGetStreamPriorityRange(int *least, int *most), (*least = 0, *most = -5))
ANSWER(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags), *stream = new_handle())
ANSWER(cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority),
       *stream = new_handle())
ANSWER(cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status),
       *status = cudaStreamCaptureStatusNone)
ANSWER(cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                unsigned long long *id, cudaGraph_t *graph,
                                const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                size_t *count),
       *status = cudaStreamCaptureStatusNone)
ANSWER(cudaEventCreate(cudaEvent_t *event), *event = new_handle())
ANSWER(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags), *event = new_handle())
ANSWER(cudaEventElapsedTime(float *time, cudaEvent_t start, cudaEvent_t end), *time = 1)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
           int *blocks, const void *kernel, int threads, size_t shared, unsigned flags),
       *blocks = 2)
ANSWER(cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel),
       (*found = (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS,
                                             .ptxVersion = setting("SIM_SM"),
                                             .binaryVersion = setting("SIM_SM")}))

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver, as far as torch, Triton and flash-attn 4 need it to build and load a kernel

#undef ANSWER
#define ANSWER(call, answers) \
  CUresult call { return (answers), CUDA_SUCCESS; }

ANSWER(cuDriverGetVersion(int *version), *version = VERSION)
ANSWER(cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *result),
       cudaGetDriverEntryPointByVersion(name, function, version, flags, (void *)result))
ANSWER(cuDeviceGetCount(int *count), cudaGetDeviceCount(count))
ANSWER(cuDeviceGet(CUdevice *device, int index), *device = index)
ANSWER(cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device),
       *value = attribute(which))
ANSWER(cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active),
       (*flags = 0, *active = 1))
ANSWER(cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)1)
ANSWER(cuCtxGetDevice(CUdevice *device), *device = current_device)
ANSWER(cuModuleLoad(CUmodule *module, const char *path), *module = new_handle())
ANSWER(cuModuleLoadData(CUmodule *module, const void *image), *module = new_handle())
ANSWER(cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name),
       *kernel = new_handle())
ANSWER(cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS
                : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                 : 0)
ANSWER(cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer),
       *(CUdeviceptr *)value = pointer)
ANSWER(cuGetErrorString(CUresult error, const char **text), *text = "the simulator cannot do this")
