#pragma once

#include <ATen/core/ivalue.h>

#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/fusion/body_key.h"
#include "core/fusion/lowering.h"
#include "core/io/disk_cache.h"
#include "core/lru_cache.h"
#include "orttraining/kernels/cuda_program.h"
#include "orttraining/kernels/tiled_loop.h"

namespace lowtide {

// A fused body, ready to run at one set of sizes and strides.
struct Specialization {
  struct Output {
    std::vector<std::int64_t> shape, strides;
  };

  fusion::LoopProgram program;
  std::vector<Output> outputs;
  std::vector<bool> may_overwrite;  // By operand.
  std::vector<fusion::TiledLoop> tiled;
  std::optional<fusion::CudaProgram> cuda;
};

// The lowerings and specializations that all fused nodes with equal bodies share. Thread-safe.
class SharedBody {
 public:
  // The values of the symbols, and the operands' types, devices, sizes, strides and alignment.
  using CallKey = std::vector<std::int64_t>;

  // From the process's one cache. `key` is that of `body`.
  static std::shared_ptr<SharedBody> of(const std::shared_ptr<const Body>& body,
                                        const fusion::BodyKey& key);

  SharedBody(std::shared_ptr<const Body> body, std::vector<std::string> symbols);

  // Null if there is none for this call yet.
  std::shared_ptr<const Specialization> find(const CallKey& key);

  // Binds a lowering to the sizes, and lowers the body only if none serves them. `names` are those
  // that `sizes` has for the symbols of the body's key. `device` must be the current one, and
  // `cache` may be null. Throws Error.
  std::shared_ptr<const Specialization> specialize(const CallKey& key, fusion::CallSizes sizes,
                                                   std::span<const std::string> names,
                                                   c10::Device device, const DiskCache* cache);

 private:
  struct Compiled {
    Compiled(const Graph& body, const fusion::CallSizes& sizes, c10::Device device,
             const DiskCache* cache);

    fusion::Lowering lowering;
    std::vector<cuda::Function> functions;  // By launch.
  };

  std::shared_ptr<const Body> body_;
  std::vector<std::string> symbols_;

  std::mutex mutex_;
  std::list<Compiled> lowerings_;  // The one that was used last is first.
  LruCache<CallKey, std::shared_ptr<const Specialization>> specializations_;
};

// Since the process began.
struct KernelCacheCounts {
  std::int64_t lowered = 0;  // Bodies lowered.
  std::int64_t bound = 0;    // Specializations made of a lowering.
};

KernelCacheCounts kernel_cache_counts();

}  // namespace lowtide
