#include "orttraining/kernels/precompile.h"

#include <c10/core/DeviceGuard.h>

#include <mutex>
#include <set>
#include <unordered_set>

#include "core/fusion/body_key.h"
#include "core/fusion/graph_kernels.h"
#include "orttraining/kernels/cuda_function.h"

namespace lowtide {
namespace {

bool is_new(const Graph& body) {
  static std::mutex mutex;
  static std::unordered_set<std::size_t> seen;  // A collision only leaves a body to its first run.
  const std::size_t hash = std::hash<std::string>()(fusion::body_key(body).structure);
  const std::scoped_lock lock(mutex);
  return seen.insert(hash).second;
}

}  // namespace

void precompile_kernels(const Graph& graph, const Bindings& sizes, c10::Device device,
                        const DiskCache* cache) {
  if (!device.is_cuda() || !device.has_index()) return;
  const c10::DeviceGuard guard(device);
  std::set<std::string> sources;
  const auto collect = [&](const Node& node, const fusion::CallSizes& call) {
    if (!is_new(node.body->graph)) return;
    try {
      const fusion::Lowering lowering(node.body->graph, call, cuda::limits(device));
      sources.insert(lowering.cuda_sources().begin(), lowering.cuda_sources().end());
    } catch (const fusion::Unfusable&) {
      return;
    }
  };
  try {
    fusion::for_each_cuda_body(graph, sizes, collect);
    cuda::load_all({sources.begin(), sources.end()}, device, cache);
  } catch (const Error&) {
    return;
  }
}

}  // namespace lowtide
