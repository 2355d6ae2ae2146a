#include "orttraining/kernels/kernel_cache.h"

#include <atomic>
#include <utility>

#include "core/fusion/op_call.h"

namespace lowtide {
namespace {

// A node keeps its own SharedBody alive, so this bounds only what outlives the nodes.
constexpr std::size_t kCachedBodies = 256;
// Of each body.
constexpr std::size_t kCachedLowerings = 32, kCachedSpecializations = 32;

std::atomic<std::int64_t> lowered_count, bound_count;

std::shared_ptr<const Specialization> specialization_of(
    fusion::LoweredBody body, const std::vector<cuda::Function>& functions, c10::Device device) {
  auto made = std::make_shared<Specialization>();
  made->program = std::move(body.program);
  for (const auto& [type, shape, strides] : body.outputs) {
    made->outputs.push_back({{shape.begin(), shape.end()}, {strides.begin(), strides.end()}});
  }
  for (int i = 0; i < made->program.inputs; ++i) {
    made->may_overwrite.push_back(made->program.may_overwrite(i));
  }
  if (device.is_cpu()) {
    for (const fusion::Loop& loop : made->program.loops) {
      made->tiled.emplace_back(made->program, loop);
    }
  } else {
    made->cuda.emplace(std::move(body.cuda), functions);
  }
  ++bound_count;
  return made;
}

fusion::CudaLimits limits_of(c10::Device device) {
  if (device.is_cpu()) return {};
  fusion::require(device.is_cuda() && device.has_index(), "a CPU or a CUDA device");
  return cuda::limits(device);
}

}  // namespace

std::shared_ptr<SharedBody> SharedBody::of(const std::shared_ptr<const Body>& body,
                                           const fusion::BodyKey& key) {
  static std::mutex mutex;
  static LruCache<std::string, std::shared_ptr<SharedBody>> bodies(kCachedBodies);
  const std::scoped_lock lock(mutex);
  if (const auto* known = bodies.find(key.structure)) return *known;
  return bodies.put(key.structure, std::make_shared<SharedBody>(body, key.symbols));
}

SharedBody::SharedBody(std::shared_ptr<const Body> body, std::vector<std::string> symbols)
    : body_(std::move(body)),
      symbols_(std::move(symbols)),
      specializations_(kCachedSpecializations) {}

SharedBody::Compiled::Compiled(const Graph& body, const fusion::CallSizes& sizes,
                               c10::Device device, const DiskCache* cache)
    : lowering(body, sizes, limits_of(device)) {
  ++lowered_count;
  for (const std::string& source : lowering.cuda_sources()) {
    functions.emplace_back(source, device, cache);
  }
}

std::shared_ptr<const Specialization> SharedBody::find(const CallKey& key) {
  const std::scoped_lock lock(mutex_);
  const auto* found = specializations_.find(key);
  return found == nullptr ? nullptr : *found;
}

std::shared_ptr<const Specialization> SharedBody::specialize(const CallKey& key,
                                                             fusion::CallSizes sizes,
                                                             std::span<const std::string> names,
                                                             c10::Device device,
                                                             const DiskCache* cache) {
  const Bindings given = std::exchange(sizes.symbols, {});
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (given.contains(names[i])) sizes.symbols.emplace(symbols_[i], given.at(names[i]));
  }
  const std::scoped_lock lock(mutex_);
  std::optional<fusion::LoweredBody> bound;
  for (auto at = lowerings_.begin(); at != lowerings_.end(); ++at) {
    bound = at->lowering.bind(sizes);
    if (!bound) continue;
    lowerings_.splice(lowerings_.begin(), lowerings_, at);
    break;
  }
  if (!bound) {
    bound = lowerings_.emplace_front(body_->graph, sizes, device, cache).lowering.bind(sizes);
    if (lowerings_.size() > kCachedLowerings) lowerings_.pop_back();
    if (!bound) throw Error("a lowering does not serve the sizes that it was made for");
  }
  return specializations_.put(
      key, specialization_of(std::move(*bound), lowerings_.front().functions, device));
}

KernelCacheCounts kernel_cache_counts() {
  return {lowered_count, bound_count};
}

}  // namespace lowtide
