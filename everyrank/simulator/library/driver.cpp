// Devices, contexts and errors: the calls that torch makes before it allocates anything.
#include "driver.h"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace simulator {
namespace {

struct Driver {
  pid_t owner = getpid();
  int count = 0;
  int physical[kMaxGpus] = {};

  // As in the real driver, the list ends at the first entry that names no GPU.
  Driver() {
    const long installed = setting("EVERYRANK_SIMULATOR_GPUS");
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
      for (; count < installed; count++) physical[count] = count;
      return;
    }
    while (count < installed) {
      char* end;
      const long index = strtol(list, &end, 10);
      if (end == list || index < 0 || index >= installed) break;
      physical[count++] = index;
      if (*end != ',') break;
      list = end + 1;
    }
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

thread_local int thread_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> has_context[kMaxGpus];

bool exists(int device) { return device >= 0 && device < driver().count; }

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

long setting(const char* name) {
  const char* value = getenv(name);
  return value ? atol(value) : 0;
}

cudaError_t initialize() {
  // A runtime works with any driver of its own major version, or of a later one.
  static const bool too_old = setting("EVERYRANK_SIMULATOR_DRIVER") / 1000 < CUDART_VERSION / 1000;
  if (too_old) return cudaErrorInsufficientDriver;
  if (driver().count == 0) return cudaErrorNoDevice;
  return driver().owner == getpid() ? cudaSuccess : cudaErrorInitializationError;  // after a fork
}

cudaError_t fail(cudaError_t error) { return last_error = error; }
int visible_gpus() { return driver().count; }
int current_device() { return thread_device; }
int physical_gpu(int device) { return driver().physical[device]; }
void open_context(int device) { has_context[device] = true; }

}  // namespace simulator

using namespace simulator;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = setting("EVERYRANK_SIMULATOR_DRIVER");
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  REQUIRE_CUDA();
  *count = visible_gpus();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  REQUIRE_CUDA();
  *device = thread_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REQUIRE_CUDA();
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  thread_device = device;
  open_context(device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  REQUIRE_CUDA();
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  *properties = {};
  snprintf(properties->name, sizeof properties->name, "Simulated %s",
           getenv("EVERYRANK_SIMULATOR_MODEL"));
  properties->uuid.bytes[0] = physical_gpu(device) + 1;
  properties->pciBusID = physical_gpu(device) + 1;
  properties->major = setting("EVERYRANK_SIMULATOR_CAPABILITY") / 10;
  properties->minor = setting("EVERYRANK_SIMULATOR_CAPABILITY") % 10;
  properties->totalGlobalMem = setting("EVERYRANK_SIMULATOR_MEMORY");
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  REQUIRE_CUDA();
  *value = 0;
  const long capability = setting("EVERYRANK_SIMULATOR_CAPABILITY");
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = capability / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = capability % 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  REQUIRE_CUDA();
  snprintf(text, length, "0000:%02x:00.0", physical_gpu(device) + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  REQUIRE_CUDA();
  *can = 0;
  return cudaSuccess;
}

// torch looks up the driver's functions by name, and insists on finding many that it never calls.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) {
  cudaDriverGetVersion(version);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&has_context[thread_device]);  // opaque, and not null
  return CUDA_SUCCESS;
}

}  // extern "C"
