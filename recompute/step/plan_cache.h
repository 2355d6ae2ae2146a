#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "core/memory/arena_plan.h"
#include "core/schedule/simulate.h"
#include "recompute/cost/cost_model.h"
#include "recompute/select/constraints.h"
#include "recompute/step/memory_budget.h"

namespace lowtide {

// What was decided for one size serves another while the shares of their unoptimized peaks that fit
// the budget are within this factor. Beyond it, the step would recompute or chunk too much.
inline constexpr double kPressureTolerance = 1.15;

class DiskCache;

struct LoweredPlan {
  Schedule schedule;
  Program program;
};

struct Choice {
  std::shared_ptr<const LoweredPlan> plan;
  Bytes peak = 0;
  double transfer_seconds = 0;
  std::shared_ptr<const ArenaPlan> arena;  // If set, `peak` is by its count.
};

// Gives the link as it is now. It may take `spare` bytes of the device to measure it.
using LinkSource = std::function<Link(Bytes spare, bool demanded)>;

// Chooses the schedule of each call of one graph. Planning is rare: a schedule serves other sizes
// for which it fits and was planned under about the same pressure. Holds a bounded number of each.
class PlanCache {
 public:
  static constexpr std::size_t kMaxCalls = 256;
  static constexpr std::size_t kMaxPlans = 32;

  // `preferred` is taken wherever it fits; `demands` bind every other schedule. The graph and the
  // costs must outlive the cache.
  PlanCache(const Graph& graph, const CostModel& costs, Schedule preferred,
            std::vector<Demand> demands, std::function<void()> poll = {}, LinkSource link = {});

  // The planner's answers are kept there, for other processes.
  void store_in(std::shared_ptr<const DiskCache> disk) { disk_ = std::move(disk); }

  // Later choices come with a plan for the arena, and keep their limits in reserved bytes.
  void use_arena() { has_arena_ = true; }

  // Whether such a call has been seen since the costs last changed.
  [[nodiscard]] bool knows(const Bindings& sizes, const Usage& usage) const;
  Bytes unoptimized_peak(const Bindings& sizes, const Usage& usage);
  // Throws BudgetError if nothing fits `limit.hard`.
  Choice choose(const Bindings& sizes, const Usage& usage, Limit limit);
  void forget_costs();
  // With the link, which this may measure.
  [[nodiscard]] CostTable costs_at(const Bindings& sizes) const;

  [[nodiscard]] const LoweredPlan& preferred() const { return *preferred_; }
  [[nodiscard]] const std::vector<Demand>& demands() const { return demands_; }

 private:
  struct KnownCall {
    std::vector<Number> sizes;
    Usage usage;
    Bytes unoptimized = 0;
    Limit limit;
    Choice choice;
    bool borrowed = false;  // Its schedule was planned for other sizes.
    int uses = 0;
  };

  struct KnownPlan {
    std::shared_ptr<const LoweredPlan> plan;
    Usage usage;
    Bytes unoptimized = 0;  // At the sizes that it was planned for.
    Bytes budget = 0;       // Zero for the smallest schedule.
  };

  [[nodiscard]] std::vector<Number> key_of(const Bindings& sizes) const;
  KnownCall& call_for(const Bindings& sizes, const Usage& usage);
  [[nodiscard]] Link link_at(const Bindings& sizes) const;
  // The search for a layout ends within `goal`.
  [[nodiscard]] Choice laid_out(Choice choice, const KnownCall& call, const Bindings& sizes,
                                const CostTable& costs, Bytes goal) const;
  [[nodiscard]] Choice as_preferred(const Bindings& sizes, const Usage& usage,
                                    const CostTable& costs) const;
  [[nodiscard]] Choice borrow(const KnownCall& call, const Bindings& sizes,
                              const CostTable& costs) const;
  Choice plan(const KnownCall& call, const Bindings& sizes, const CostTable& costs, bool exactly);

  const Graph& graph_;
  const CostModel& costs_;
  std::vector<Demand> demands_;
  std::function<void()> poll_;
  LinkSource link_;
  bool asks_offload_;  // The demands or the preferred schedule do.
  bool has_arena_ = false;
  std::vector<std::string> size_symbols_;  // Those that the size of some value depends on.
  std::shared_ptr<const LoweredPlan> captured_, preferred_;
  std::shared_ptr<const DiskCache> disk_;
  std::list<KnownCall> calls_;  // The most recently used first.
  std::deque<KnownPlan> plans_;
};

}  // namespace lowtide
