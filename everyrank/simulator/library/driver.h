// The machine's GPUs, and which of them this process may use.
#pragma once

#include <cuda_runtime_api.h>

namespace simulator {

constexpr int kMaxGpus = 64;

// A number that simulator.environment() put in the environment.
long setting(const char* name);

// Every runtime call starts with this. The first one reads CUDA_VISIBLE_DEVICES, for good.
cudaError_t initialize();

// Keeps an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

int visible_gpus();
int current_device();
// The index in the machine of a visible device.
int physical_gpu(int device);
void open_context(int device);

}  // namespace simulator

#define REQUIRE_CUDA()                               \
  if (cudaError_t error = simulator::initialize()) { \
    return simulator::fail(error);                   \
  }
