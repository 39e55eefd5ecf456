#include "log.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "driver.h"

namespace simulator {
namespace {

using Row = std::array<int64_t, 4>;

std::mutex mutex;
// Never freed, because torch's threads record events while the process exits.
std::vector<Row>& rows = *new std::vector<Row>;

}  // namespace

bool hollow() {
  static const bool value = setting("EVERYRANK_SIMULATOR_HOLLOW");
  return value;
}

extern "C" void simulator_log(int64_t kind, int64_t stream, int64_t subject, int64_t place) {
  std::lock_guard lock(mutex);
  rows.push_back({kind, stream, subject, place});
}

// Copies up to `most` rows, and returns how many there are.
extern "C" size_t simulator_read_log(Row* to, size_t most) {
  std::lock_guard lock(mutex);
  std::copy_n(rows.begin(), std::min(most, rows.size()), to);
  return rows.size();
}

void log_entry(Entry kind, cudaStream_t stream, cudaEvent_t event) {
  if (!hollow()) return;
  const int64_t number = stream == cudaStreamLegacy ? 0 : reinterpret_cast<int64_t>(stream);
  simulator_log(kind, number, reinterpret_cast<int64_t>(event), 0);
}

}  // namespace simulator
