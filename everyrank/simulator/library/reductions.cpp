#include "reductions.h"

#include <cmath>
#include <cstdint>
#include <cstring>

namespace simulator {
namespace {

// The upper half of a float, rounded to the nearest, and to even in a tie.
class BFloat16 {
 public:
  explicit BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits_ = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const {
    const uint32_t wide = uint32_t{bits_} << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }

 private:
  uint16_t bits_;
};

// Stored is the type in memory, and Wide the one that the host can compute in.
template <class Stored, class Wide = Stored>
void reduce_as(char* result, const char* parts, int ranks, size_t count, ncclRedOp_t op) {
  const Stored* values = reinterpret_cast<const Stored*>(parts);
  for (size_t i = 0; i < count; i++) {
    Stored total = values[i];
    for (int rank = 1; rank < ranks; rank++) {
      const Wide a = total, b = values[rank * count + i];
      if (op == ncclProd) {
        total = Stored(a * b);
      } else if (op == ncclMax) {
        total = Stored(a < b ? b : a);
      } else if (op == ncclMin) {
        total = Stored(b < a ? b : a);
      } else {
        total = Stored(a + b);
      }
    }
    if (op == ncclAvg) total = Stored(Wide(total) / ranks);
    reinterpret_cast<Stored*>(result)[i] = total;
  }
}

struct Type {
  const char* name;
  size_t size;
  decltype(&reduce_as<int>) reduce;
};

// In the order of ncclDataType_t.
const Type kTypes[] = {
    {"int8", 1, reduce_as<int8_t>},
    {"uint8", 1, reduce_as<uint8_t>},
    {"int32", 4, reduce_as<int32_t>},
    {"uint32", 4, reduce_as<uint32_t>},
    {"int64", 8, reduce_as<int64_t>},
    {"uint64", 8, reduce_as<uint64_t>},
    {"float16", 2, reduce_as<_Float16, float>},
    {"float32", 4, reduce_as<float>},
    {"float64", 8, reduce_as<double>},
    {"bfloat16", 2, reduce_as<BFloat16, float>},
    {"float8_e4m3", 1, nullptr},
    {"float8_e5m2", 1, nullptr},
};

// In the order of ncclRedOp_t.
const char* const kOps[] = {"sum", "product", "max", "min", "avg"};

}  // namespace

size_t size_of(ncclDataType_t type) { return kTypes[type].size; }
const char* name_of(ncclDataType_t type) { return kTypes[type].name; }
const char* name_of(ncclRedOp_t op) { return op <= ncclAvg ? kOps[op] : "custom"; }

bool can_reduce(ncclDataType_t type, ncclRedOp_t op) {
  return kTypes[type].reduce && op <= ncclAvg;
}

void reduce(char* result, const char* parts, int ranks, size_t count, ncclDataType_t type,
            ncclRedOp_t op) {
  kTypes[type].reduce(result, parts, ranks, count, op);
}

}  // namespace simulator
