// NVML, through which torch counts GPUs without starting CUDA, so that a later fork still works.
// It sees every GPU, whatever CUDA_VISIBLE_DEVICES says and however old the driver is.
#include "driver.h"

namespace {
constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;
}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlShutdown() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = simulator::setting("EVERYRANK_SIMULATOR_GPUS");
  return kSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = simulator::setting("EVERYRANK_SIMULATOR_DRIVER");
  return kSuccess;
}

// torch's out-of-memory message lists the processes on the GPU.
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = nullptr;
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return kSuccess;
}

int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

}  // extern "C"
