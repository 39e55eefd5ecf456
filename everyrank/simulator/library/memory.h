// GPU memory is host memory, behind an address that the host cannot use.
#pragma once

#include <cstdint>

namespace simulator {

// Set in every device pointer. Code that reads one on the host, as gloo's send does, then faults
// as it would with a real GPU.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 52;

inline bool on_device(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) & kDeviceBit;
}

// Where the bytes really are.
inline char* bytes_at(const void* pointer) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointer) & ~kDeviceBit);
}

}  // namespace simulator
