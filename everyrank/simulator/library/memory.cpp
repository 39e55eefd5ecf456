// Device memory, pinned host memory, and copies.
#include "memory.h"

#include <cuda.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "driver.h"
#include "log.h"
#include "streams.h"

namespace simulator {
namespace {

constexpr int kHost = -1;

struct Block {
  size_t size;
  int device;  // or kHost, for pinned memory
};

std::mutex mutex;
// By address. Never freed, because torch releases memory while the process exits.
std::map<uintptr_t, Block>& blocks = *new std::map<uintptr_t, Block>;
size_t used[kMaxGpus];

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Pages that are never written cost nothing, so a simulated GPU can be larger than the machine.
void* map_pages(size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

std::optional<Block> block_around(const void* pointer) {
  std::lock_guard lock(mutex);
  auto next = blocks.upper_bound(address(pointer));
  if (next == blocks.begin()) return {};
  const auto& [start, block] = *std::prev(next);
  if (address(pointer) >= start + block.size) return {};
  return block;
}

void forget(const void* pointer) {
  std::lock_guard lock(mutex);
  const auto entry = blocks.extract(address(pointer));
  if (entry && entry.mapped().device != kHost) used[entry.mapped().device] -= entry.mapped().size;
}

// Counts the bytes as used, if there is room for them. Hold the mutex.
bool take(int device, size_t size) {
  const size_t capacity = setting("EVERYRANK_SIMULATOR_MEMORY");
  if (used[device] + size > capacity) return false;
  used[device] += size;
  return true;
}

// In hollow mode, no block of this size has values, and to copy it would fill the host's memory.
size_t bytes_to_copy(size_t size) { return hollow() && size > (size_t{1} << 25) ? 0 : size; }

bool pageable(const void* pointer) { return !on_device(pointer) && !block_around(pointer); }

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

uintptr_t simulator_device_bit() { return kDeviceBit; }

// For memory that CUDA or NCCL takes, outside torch's allocator. Returns whether there was room.
bool simulator_take_memory(int device, size_t size) {
  std::lock_guard lock(mutex);
  return take(device, size);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  REQUIRE_CUDA();
  open_context(current_device());
  std::lock_guard lock(mutex);
  *total = setting("EVERYRANK_SIMULATOR_MEMORY");
  *free = *total - used[current_device()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  REQUIRE_CUDA();
  const int device = current_device();
  open_context(device);
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  std::lock_guard lock(mutex);
  void* pages = take(device, size) ? map_pages(size) : nullptr;
  if (!pages) return fail(cudaErrorMemoryAllocation);
  *pointer = reinterpret_cast<void*>(address(pages) | kDeviceBit);
  blocks[address(*pointer)] = {size, device};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  REQUIRE_CUDA();
  if (!pointer) return cudaSuccess;
  const auto block = block_around(pointer);
  if (!block) return fail(cudaErrorInvalidValue);
  // As the real one does, since a queued task may still use the memory.
  synchronize_device(block->device == kHost ? current_device() : block->device);
  forget(pointer);
  munmap(bytes_at(pointer), block->size);
  return cudaSuccess;
}

// For expandable_segments. The addresses can be used at once, so only their count follows the maps.
CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  void* pages = map_pages(size);
  if (!pages) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = address(pages) | kDeviceBit;
  std::lock_guard lock(mutex);
  blocks[*pointer] = {size, current_device()};
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
  std::lock_guard lock(mutex);
  blocks.erase(pointer);
  munmap(bytes_at(reinterpret_cast<void*>(pointer)), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  std::lock_guard lock(mutex);
  if (!take(properties->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = size * kMaxGpus + properties->location.id;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard lock(mutex);
  used[handle % kMaxGpus] -= handle / kMaxGpus;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  REQUIRE_CUDA();
  open_context(current_device());
  std::lock_guard lock(mutex);
  blocks[address(pointer)] = {size, kHost};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  REQUIRE_CUDA();
  forget(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  REQUIRE_CUDA();
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  *pointer = map_pages(size);
  return *pointer ? cudaHostRegister(*pointer, size, flags) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  REQUIRE_CUDA();
  *attributes = {};
  if (const auto block = block_around(pointer)) {
    attributes->type = block->device == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device == kHost ? current_device() : block->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  REQUIRE_CUDA();
  Stream::of(nullptr).synchronize();
  memmove(bytes_at(to), bytes_at(from), bytes_to_copy(size));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  REQUIRE_CUDA();
  Stream& stream = Stream::of(handle);
  stream.enqueue_quick([=] { memmove(bytes_at(to), bytes_at(from), bytes_to_copy(size)); });
  if (pageable(to) || pageable(from)) stream.synchronize();
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  REQUIRE_CUDA();
  Stream::of(stream).enqueue_quick([=] { memset(bytes_at(to), value, bytes_to_copy(size)); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"
