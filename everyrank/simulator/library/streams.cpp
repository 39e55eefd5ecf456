// Streams, events, and the count of the host's waits.
#include "streams.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"
#include "log.h"

namespace simulator {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<long> compute_stream_waits, other_waits;

// Streams are never freed, because their threads may still be waiting when the process exits.
std::mutex registry_mutex;
std::vector<Stream*>& all_streams = *new std::vector<Stream*>;
Stream* default_streams[kMaxGpus];

// One thread may record an event while another, such as torch's watchdog, queries it.
class Event {
 public:
  static Event& of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

  void record(Marker marker) {
    std::lock_guard lock(mutex_);
    marker_ = std::move(marker);
  }

  Marker marker() {
    std::lock_guard lock(mutex_);
    return marker_;
  }

 private:
  std::mutex mutex_;
  Marker marker_;
};

}  // namespace

bool reached(const Marker& marker) {
  return !marker.valid() || marker.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void wait_for(const Marker& marker) {
  if (marker.valid()) marker.wait();
}

Stream& Stream::of(cudaStream_t handle, int device) {
  if (handle && handle != cudaStreamLegacy) return *reinterpret_cast<Stream*>(handle);
  std::lock_guard lock(registry_mutex);
  if (!default_streams[device]) {
    open_context(device);
    default_streams[device] = all_streams.emplace_back(new Stream(device, true));
  }
  return *default_streams[device];
}

Stream& Stream::of(cudaStream_t handle) { return of(handle, current_device()); }

Marker Stream::enqueue(std::function<void()> task) {
  std::lock_guard lock(mutex_);
  if (!std::exchange(started_, true)) std::thread(&Stream::work, this).detach();
  tasks_.emplace_back([task = std::move(task)] {
    task();
    return Clock::now();
  });
  end_ = tasks_.back().get_future().share();
  arrived_.notify_one();
  return end_;
}

Marker Stream::enqueue_quick(std::function<void()> task) {
  if (!reached(end())) return enqueue(std::move(task));
  task();
  std::promise<Clock::time_point> done;
  done.set_value(Clock::now());
  return done.get_future().share();
}

void Stream::follow(const Marker& marker) {
  if (!reached(marker)) enqueue([marker] { marker.wait(); });
}

Marker Stream::end() {
  std::lock_guard lock(mutex_);
  return end_;
}

void Stream::synchronize() {
  log_entry(kSyncStream, is_default ? nullptr : reinterpret_cast<cudaStream_t>(this));
  (is_default ? compute_stream_waits : other_waits)++;
  wait_for(end());
}

void Stream::work() {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // signals are for the program's own threads
  while (true) {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [this] { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

void synchronize_device(int device) {
  log_entry(kSyncDevice, nullptr);
  compute_stream_waits++;
  std::unique_lock lock(registry_mutex);
  const std::vector<Stream*> streams = all_streams;
  lock.unlock();
  for (Stream* stream : streams) {
    if (stream->device == device) wait_for(stream->end());
  }
}

}  // namespace simulator

using namespace simulator;

extern "C" {

long simulator_compute_stream_waits() { return compute_stream_waits; }
long simulator_other_waits() { return other_waits; }

cudaError_t cudaDeviceSynchronize() {
  REQUIRE_CUDA();
  open_context(current_device());
  synchronize_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

// torch makes only non-blocking streams, which the default stream does not wait for.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  REQUIRE_CUDA();
  open_context(current_device());
  std::lock_guard lock(registry_mutex);
  all_streams.push_back(new Stream(current_device(), false));
  *handle = reinterpret_cast<cudaStream_t>(all_streams.back());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE_CUDA();
  Stream::of(stream).synchronize();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  REQUIRE_CUDA();
  return reached(Stream::of(stream).end()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  REQUIRE_CUDA();
  log_entry(kWaitEvent, stream, event);
  Stream::of(stream).follow(Event::of(event).marker());
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  REQUIRE_CUDA();
  Stream::of(stream).enqueue([=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback,
                                  void* argument, unsigned) {
  REQUIRE_CUDA();
  Stream::of(stream).enqueue([=] { callback(stream, cudaSuccess, argument); });
  return cudaSuccess;
}

// There are no CUDA graphs, so no stream is ever capturing one.
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  REQUIRE_CUDA();
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  REQUIRE_CUDA();
  open_context(current_device());
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  REQUIRE_CUDA();
  delete &Event::of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  REQUIRE_CUDA();
  log_entry(kRecord, stream, event);
  Event::of(event).record(Stream::of(stream).enqueue_quick([] {}));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  REQUIRE_CUDA();
  return reached(Event::of(event).marker()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  REQUIRE_CUDA();
  log_entry(kSyncEvent, nullptr, event);
  other_waits++;
  wait_for(Event::of(event).marker());
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  REQUIRE_CUDA();
  const Marker first = Event::of(start).marker(), last = Event::of(end).marker();
  if (!first.valid() || !last.valid()) return fail(cudaErrorInvalidResourceHandle);
  if (!reached(first) || !reached(last)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(last.get() - first.get()).count();
  return cudaSuccess;
}

}  // extern "C"
