// A mock of CUDA's driver and libraries: memory is host memory, uploads are real, and kernels are only counted.
// Functions that are not defined here succeed and do nothing; see build.py. The numbers are those of cuda.h.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cuda_runtime_api.h"
#include "library_types.h"

typedef unsigned long long Address;
enum { CUDA_VERSION = 12090, NOT_READY = 600, PAGE = 2 << 20 };

// ---- Settings and counters

// In the order of Counts in __init__.py.
enum { LAUNCHES, UPLOADS, DOWNLOADS, BYTES_UP, BYTES_DOWN, BYTES_ALLOCATED, CONTEXTS, SPOILED_UPLOADS, COUNTERS };
static long unshared[COUNTERS], *counts = unshared;
static long memory_bytes, upload_microseconds;

static long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

__attribute__((constructor)) static void read_settings(void) {
  memory_bytes = setting("MOCK_MEMORY_MB", 16384) << 20;
  upload_microseconds = setting("MOCK_UPLOAD_MS", 0) * 1000;
  int file = getenv("MOCK_COUNTS") ? open(getenv("MOCK_COUNTS"), O_RDWR | O_CREAT, 0644) : -1;
  if (file >= 0 && !ftruncate(file, sizeof unshared))
    counts = mmap(0, sizeof unshared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static int count(int counter, long amount) { return __sync_fetch_and_add(&counts[counter], amount), 0; }
static void* pages(size_t size) {
  return mmap(0, size ? size : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

#define GIVES(name, type, value) int name(type* out) { return *out = (value), 0; }
#define CREATES(name) GIVES(name, void*, calloc(1, 256))
#define LAUNCHES_A_KERNEL(name) int name() { return count(LAUNCHES, 1); }

// ---- Devices and contexts

static __thread void* context;
static __thread int device;
static int last_allocating_device;
static int hidden(void) { return getenv("CUDA_VISIBLE_DEVICES") && !*getenv("CUDA_VISIBLE_DEVICES"); }
static void* context_of(int index) { return (void*)(0x1000L + index * 16); }

static int attribute(enum cudaDeviceAttr which) {
  switch ((int)which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrTotalConstantMemory: return 65536;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrUnifiedAddressing: case 102 /* virtual memory */: return 1;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    default: return 0;
  }
}

GIVES(cuDriverGetVersion, int, CUDA_VERSION)
GIVES(cuDeviceGetCount, int, hidden() ? 0 : setting("MOCK_GPUS", 4))
GIVES(cuDeviceTotalMem_v2, size_t, memory_bytes)
GIVES(cuCtxGetCurrent, void*, context)
GIVES(cuCtxGetDevice, int, device)
int cuDeviceGet(int* out, int index) { return *out = index, 0; }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Mock H100"), 0; }
int cuDeviceGetPCIBusId(char* id, int size, int index) { return snprintf(id, size, "0000:%02x:00.0", 0xe0 + index), 0; }
int cuDeviceGetAttribute(int* out, int which) { return *out = attribute(which), 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = memory_bytes, 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) { return *flags = *active = 0; }
int cuGetErrorString(int error, const char** text) { return *text = "mock", 0; }
int cuGetErrorName(int error, const char** text) { return *text = "mock", 0; }

int cuDevicePrimaryCtxRetain(void** out, int index) {
  __sync_fetch_and_or(&counts[CONTEXTS], 1L << index);
  return *out = context_of(index), 0;
}

int cuCtxSetCurrent(void* chosen) {
  if ((context = chosen)) device = ((char*)chosen - (char*)context_of(0)) / 16;
  return 0;
}

// ---- Memory

GIVES(cuMemGetAllocationGranularity, size_t, PAGE)
int cuMemHostAlloc(void** out, size_t size) { return *out = pages(size), 0; }
int cuMemAddressReserve(Address* out, size_t size) { return *out = ((Address)pages(size + PAGE) + PAGE - 1) / PAGE * PAGE, 0; }

int cuMemAlloc_v2(Address* out, size_t size) {
  last_allocating_device = device, *out = (Address)pages(size);
  return count(BYTES_ALLOCATED, size);
}

int cuMemCreate(void** out, size_t size, int* properties) {
  last_allocating_device = properties[3], *out = calloc(1, 256);
  return count(BYTES_ALLOCATED, size);
}

int cuPointerGetAttribute(void* out, int which) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, ON_A_DEVICE = 2, DEVICE_ORDINAL = 9 };
  if (which == CONTEXT) *(void**)out = context;
  if (which == MEMORY_TYPE) *(int*)out = ON_A_DEVICE;
  if (which == DEVICE_ORDINAL) *(int*)out = last_allocating_device;
  return 0;
}

// ---- Copies. With MOCK_UPLOAD_MS an upload takes that long, and is spoiled if its source changes meanwhile.

typedef struct Upload { struct Upload* next; long ends; const void* source; size_t size; char sent[]; } Upload;
static Upload* in_flight;
static pthread_mutex_t uploads = PTHREAD_MUTEX_INITIALIZER;

static long microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int finish_uploads(long until) {
  if (!upload_microseconds) return 0;
  for (long left; (left = until - microseconds()) > 0;) usleep(left);
  pthread_mutex_lock(&uploads);
  for (Upload **link = &in_flight, *upload; (upload = *link);) {
    if (upload->ends > until) { link = &upload->next; continue; }
    count(SPOILED_UPLOADS, memcmp(upload->source, upload->sent, upload->size) != 0);
    *link = upload->next, free(upload);
  }
  return pthread_mutex_unlock(&uploads);
}

int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) {
  memcpy(to, from, size);
  return count(UPLOADS, 1), count(BYTES_UP, size);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size) {
  if (upload_microseconds && size >= 1 << 16) {  // a driver takes smaller ones at once
    Upload* upload = malloc(sizeof *upload + size);
    memcpy(upload->sent, from, size);
    pthread_mutex_lock(&uploads);
    upload->next = in_flight, upload->ends = microseconds() + upload_microseconds;
    upload->source = from, upload->size = size, in_flight = upload;
    pthread_mutex_unlock(&uploads);
  }
  return cuMemcpyHtoD_v2(to, from, size);
}

// No kernel has computed what is read back, and zeros are the same at every run.
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) {
  memset(to, 0, size);
  return count(DOWNLOADS, 1), count(BYTES_DOWN, size);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size) { return cuMemcpyDtoH_v2(to, from, size); }
LAUNCHES_A_KERNEL(cuMemcpyDtoDAsync_v2)

// ---- Streams and events

CREATES(cuStreamCreate) CREATES(cuStreamCreateWithPriority) CREATES(cuEventCreate)
GIVES(cuEventElapsedTime, float, 1)
int cuStreamSynchronize() { return finish_uploads(microseconds() + upload_microseconds); }
int cuCtxSynchronize() { return cuStreamSynchronize(); }
int cuEventRecord(long* reached) { return *reached = microseconds() + upload_microseconds, 0; }
int cuEventQuery(long* reached) { return microseconds() < *reached ? NOT_READY : finish_uploads(*reached); }
int cuEventSynchronize(long* reached) { return finish_uploads(*reached); }
int cuStreamIsCapturing(void* stream, int* out) { return *out = 0; }
int cuLaunchHostFunc(void* stream, void (*call)(void*), void* data) { return cuStreamSynchronize(), call(data), 0; }
int cuStreamAddCallback(void* stream, void (*call)(void*, int, void*), void* data) {
  return cuStreamSynchronize(), call(stream, 0, data), 0;
}
int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return 0;
}

// ---- Modules and kernels

CREATES(cuModuleLoadFatBinary) CREATES(cuModuleLoadData) CREATES(cuModuleGetFunction)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
LAUNCHES_A_KERNEL(cuLaunchKernel) LAUNCHES_A_KERNEL(cuLaunchKernelEx)
int cuFuncGetAttribute(int* out, int which) { return *out = which == 0 /* threads in a block */ ? 1024 : 0, 0; }

int cuModuleLoadDataEx(void** out, void* image, int size, int* options, void** values) {
  enum { INFO_LOG_BYTES = 4, ERROR_LOG_BYTES = 6 };
  for (int i = 0; i < size; i++)
    if (options[i] == INFO_LOG_BYTES || options[i] == ERROR_LOG_BYTES) values[i] = 0;
  return cuModuleLoadData(out);
}

int cuModuleGetGlobal_v2(void** out, size_t* size) {
  if (out) *out = pages(1 << 24);
  if (size) *size = 1 << 24;
  return 0;
}

// ---- The runtime, whose header fixes these signatures

void** __cudaRegisterFatBinary() { return calloc(1, 256); }
cudaError_t cudaGetDeviceCount(int* out) { return cuDeviceGetCount(out); }
cudaError_t cudaGetDevice(int* out) { return cuCtxGetDevice(out); }
cudaError_t cudaSetDevice(int index) { return cuCtxSetCurrent(context_of(index)); }
cudaError_t cudaRuntimeGetVersion(int* out) { return cuDriverGetVersion(out); }
cudaError_t cudaDriverGetVersion(int* out) { return cuDriverGetVersion(out); }
cudaError_t cudaDeviceGetAttribute(int* out, enum cudaDeviceAttr which, int index) { return *out = attribute(which), 0; }
cudaError_t cudaMalloc(void** out, size_t size) { return *out = pages(size), 0; }
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* out, const void* symbol) { return *out = calloc(1, 256), 0; }
const char* cudaGetErrorString(cudaError_t error) { return "mock"; }
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return count(LAUNCHES, 1);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* kernel, int block, size_t shared) {
  return *out = 2, 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* kernel, int block, size_t shared,
                                                                   unsigned flags) {
  return *out = 2, 0;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* out, const void* kernel) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32};
  return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* out, int index) {
  *out = (struct cudaDeviceProp){
      .name = "Mock H100", .major = 9, .multiProcessorCount = 132, .totalGlobalMem = memory_bytes, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}, .sharedMemPerBlock = 49152, .sharedMemPerMultiprocessor = 233472,
      .clockRate = 1980000, .memoryClockRate = 2619000, .memoryBusWidth = 5120, .l2CacheSize = 50 << 20,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536};
  return 0;
}

// ---- cuBLAS, cuDNN and NVML. A call that computes counts as one launch.

CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate) CREATES(cudnnCreate)
LAUNCHES_A_KERNEL(cublasSgemm_v2) LAUNCHES_A_KERNEL(cublasGemmEx) LAUNCHES_A_KERNEL(cublasLtMatmul)
LAUNCHES_A_KERNEL(cudnnBackendExecute) LAUNCHES_A_KERNEL(cudnnPoolingForward) LAUNCHES_A_KERNEL(cudnnPoolingBackward)
int cublasGetVersion_v2(void* handle, int* out) { return *out = 120900, 0; }
int cublasGetProperty(int which, int* out) { return *out = which == MAJOR_VERSION ? 12 : 9, 0; }
int cublasGetPointerMode_v2(void* handle, int* out) { return *out = 0; }
int cublasGetMathMode(void* handle, int* out) { return *out = 0; }
size_t cudnnGetVersion() { return 91002; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }
int cudnnGetProperty(int which, int* out) { return *out = which == MAJOR_VERSION ? 9 : which == MINOR_VERSION ? 10 : 2, 0; }
const char* cudnnGetErrorString() { return "mock"; }
int cudnnBackendCreateDescriptor(int type, void** out) { return *out = calloc(1, 256), 0; }
int nvmlInit_v2() { return 0; }
const char* nvmlErrorString() { return "mock"; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  return memset(results, 0, 96), *found = 1, 0;
}

// Offers one engine for every convolution, which has no knobs and needs no workspace.
int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t wanted, int64_t* found, void* out) {
  enum { INT64 = 3, DESCRIPTOR = 15, TEXT = 24, HEURISTIC_RESULTS = 202, KNOB_CHOICES = 302, KNOBS = 1302, LAYOUTS = 1304 };
  int64_t size = name == HEURISTIC_RESULTS;
  if (type == INT64 && out && wanted) *(int64_t*)out = name == 1002 /* engines */, size = 1;
  if (type == DESCRIPTOR && name != KNOB_CHOICES && name != KNOBS && name != LAYOUTS) size = 1;
  if (type == TEXT) size = sizeof "{}";
  if (type == TEXT && out && wanted) strcpy(out, "{}");
  if (found) *found = size;
  return 0;
}
