// A stream is a queue of tasks, which a thread of its own runs in order.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

namespace simulator {

// A point in a stream. It becomes ready, with the time, when the stream gets there.
using Marker = std::shared_future<std::chrono::steady_clock::time_point>;

bool reached(const Marker& marker);
void wait_for(const Marker& marker);

class Stream {
 public:
  Stream(int device, bool is_default) : device(device), is_default(is_default) {}

  // The null handle is the default stream of the device.
  static Stream& of(cudaStream_t handle, int device);
  static Stream& of(cudaStream_t handle);

  // For a task that may wait for another stream or rank. It never runs on the caller's thread.
  Marker enqueue(std::function<void()> task);
  // For a task that waits for nothing. An idle stream runs it at once, which saves a thread switch.
  Marker enqueue_quick(std::function<void()> task);
  // Later tasks start only after the marker.
  void follow(const Marker& marker);
  Marker end();

  // The host waits for all tasks so far, and simulator.waits() counts that.
  void synchronize();

  const int device;
  const bool is_default;

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::packaged_task<std::chrono::steady_clock::time_point()>> tasks_;
  Marker end_;
  bool started_ = false;
};

// Waits for every stream of the device, and counts as one wait for the compute stream.
void synchronize_device(int device);

}  // namespace simulator
