#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/ir/expr.h"

namespace lowtide {

// Kernel launches that were recorded with the addresses of their tensors.
class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;
  // Queues them again, after the work that is queued already. Random ops draw new numbers.
  virtual void replay() = 0;
  // What it has added to its pool, the recorded results included.
  [[nodiscard]] virtual Bytes bytes() const = 0;
};

// Records launches: CUDA, or a stand-in in tests.
class GraphDevice {
 public:
  struct Traits {
    std::string type;           // "cuda"
    double launch_seconds = 0;  // A step whose ops take less on average waits for its launches.
    Bytes fixed_bytes = 0;      // Recording at all takes this much.
    Bytes bytes_per_graph = 0;  // The most that a graph adds to the bytes of its tensors.
  };

  virtual ~GraphDevice() = default;
  [[nodiscard]] virtual const Traits& traits() const = 0;
  // Calls `work` twice. The first time its kernels run, and set up what they need. The second time
  // they are only recorded. Throws if that fails. Given an `earlier` graph, the new one joins its
  // pool of memory: it may then put anything where those before it have only temporaries.
  virtual std::unique_ptr<DeviceGraph> record(const std::string& device,
                                              const std::function<void()>& work,
                                              const DeviceGraph* earlier) = 0;
};

}  // namespace lowtide
