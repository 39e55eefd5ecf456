// Kernel launches. The kernels themselves are torch's CPU ones: see ../kernels.py.
#include <cstdio>

#include "driver.h"
#include "streams.h"

using namespace simulator;

namespace {

cudaError_t refuse_device_code() {
  fputs("simulated GPUs: a real CUDA kernel was launched. Either kernels.py does not replace "
        "this operator, or everyrank/simulator/startup was taken off PYTHONPATH.\n",
        stderr);
  return fail(cudaErrorNotSupported);
}

}  // namespace

extern "C" {

// A kernel runs on the host, so the host first waits for the kernel's turn in its stream.
// A real launch would return at once, so this wait is not counted.
cudaError_t simulator_await_turn(int device, cudaStream_t stream) {
  if (cudaError_t error = initialize()) return error;
  wait_for(Stream::of(stream, device).end());
  return cudaSuccess;
}

// For a kernel whose real counterpart makes the host wait.
void simulator_synchronize(int device, cudaStream_t stream) {
  Stream::of(stream, device).synchronize();
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_device_code();
}

// What nvcc makes of kernel<<<...>>>(...).
cudaError_t __cudaLaunchKernel() { return refuse_device_code(); }
cudaError_t __cudaGetKernel() { return cudaSuccess; }
cudaError_t __cudaPushCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }

}  // extern "C"
