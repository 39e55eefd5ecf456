// In hollow mode, the order of a process's work on its streams, from which the time is worked out.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace simulator {

// As `Entry` in ../hollow/recording.py, which has the kinds that Python writes too.
enum Entry : int64_t { kRecord, kWaitEvent, kSyncStream, kSyncEvent, kSyncDevice, kNcclLaunch };

// Whether kernels only allocate, and communicators have no peers.
bool hollow();

void log_entry(Entry kind, cudaStream_t stream, cudaEvent_t event = nullptr);

}  // namespace simulator
