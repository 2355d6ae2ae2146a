#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/simgpu/device/device.h"

// Streams, events and graphs, with a modelled clock. Callers hold lock_device().
namespace simgpu {

struct Work {
  double seconds = 0;
  std::function<void()> run;  // May be empty.
};

struct Graph {
  unsigned long long id = 0;
  std::vector<Work> nodes;
  bool is_valid = true;
};

class Stream;

// A point in a stream's queue.
struct Event {
  Stream* stream = nullptr;  // Null until it is recorded.
  std::size_t position = 0;
  double time = 0;
};

// Work runs at an extreme of what CUDA's ordering allows, so that a missing wait gives wrong
// values. The default stream runs only when something waits for it. Another stream, by a seeded
// coin, either does the same or runs at once.
class Stream {
 public:
  static Stream& of(cudaStream_t handle);
  static void run_all();
  static cudaError_t synchronize_all();

  void launch(Work work);
  // A copy between host and device, which also waits for earlier ones in its direction.
  void transfer(Work copy, bool to_device);
  void wait_for(const Event& event);
  [[nodiscard]] Event record();
  cudaError_t synchronize();

  // The host waits. Gives the error of any kernel that has failed since the last wait.
  static cudaError_t synchronize(const Event& event);
  // Runs the work before the event, at no cost in modelled time.
  static void reach(const Event& event);

  std::unique_ptr<Graph> capture;  // While set, it takes the launches.

 private:
  void push(std::function<void()> run);

  std::deque<std::function<void()>> pending_;
  std::size_t finished_ = 0;
  double idle_from_ = 0;
};

}  // namespace simgpu
