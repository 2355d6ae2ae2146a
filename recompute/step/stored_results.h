#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/io/disk_cache.h"
#include "core/schedule/measurement.h"
#include "recompute/budget/budget_planner.h"

// What `cache_dir` keeps of measuring and planning. With a null cache, nothing is found or kept.
namespace lowtide {

// Stands between the cache and the measurements that a process remembers, by an op's signature.
class StoredCosts {
 public:
  StoredCosts(const DiskCache* cache, std::unordered_map<std::string, Measurement>& remembered)
      : cache_(cache), remembered_(remembered) {}

  // Afterwards the op is remembered as the cache has it, or not at all.
  void fetch(const std::string& signature);
  // Stores those that the cache lacked, and that have been measured since.
  void keep() const;

 private:
  const DiskCache* cache_;
  std::unordered_map<std::string, Measurement>& remembered_;
  std::unordered_set<std::string> fetched_;
  std::vector<std::string> missing_;
};

// The budget planner's answer to one question. Times are left out of the key: they differ from one
// measuring to the next, and decide only how good a schedule is. The arguments must outlive it.
class StoredPlan {
 public:
  StoredPlan(const DiskCache* cache, const Graph& graph, const Bindings& sizes, const Usage& usage,
             const CostTable& costs, const std::vector<Demand>& demands, Bytes budget);

  // A schedule is served only if it passes the verifier and has the peak that it had.
  [[nodiscard]] std::optional<BudgetPlan> find() const;
  void keep(const BudgetPlan& plan) const;

 private:
  const DiskCache* cache_;
  const Graph& graph_;
  const Bindings& sizes_;
  const Usage& usage_;
  const CostTable& costs_;
  const std::vector<Demand>& demands_;
  std::string key_;
};

}  // namespace lowtide
