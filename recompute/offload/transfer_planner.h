#pragma once

#include <optional>
#include <vector>

#include "core/schedule/program.h"
#include "core/schedule/schedule.h"
#include "core/schedule/simulate.h"
#include "recompute/cost/cost_table.h"
#include "recompute/select/constraints.h"

namespace lowtide {

struct OffloadPlan {
  Schedule schedule;
  Bytes peak = 0;      // As simulate() gives it.
  double seconds = 0;  // What its transfers add to the step.
};

// Adds transfers to schedules; docs/offload.md has the method. Its arguments must outlive it.
class TransferPlanner {
 public:
  // Pass this as the budget to get only the transfers that are demanded.
  static constexpr Bytes kAnyPeak = INT64_MAX;

  // `demands` is by value, or empty. The link is that of `costs`.
  TransferPlanner(const Graph& graph, const Bindings& sizes, const Usage& usage,
                  const CostTable& costs, const std::vector<Demand>& demands);

  // False if no schedule gets a transfer that is not demanded.
  [[nodiscard]] bool has_choices() const;

  // `schedule` has no transfers. It gets the demanded ones, and then, of those that the link can
  // hide, the fewest that reach `budget` or else the lowest peak.
  [[nodiscard]] OffloadPlan place(Schedule schedule, Bytes budget) const;

  // What the transfers add to the step: waits, and the slowing of kernels beside a copy.
  [[nodiscard]] double seconds(const Schedule& schedule, const Program& program) const;
  // The host block of these transfers is within the link's capacity.
  [[nodiscard]] bool fits_host(const Schedule& schedule) const;

 private:
  struct Stay;

  [[nodiscard]] bool is_demanded(ValueId storage) const;
  [[nodiscard]] Bytes host_bytes(ValueId storage) const;
  [[nodiscard]] std::vector<double> start_times(const Program& program,
                                                const std::vector<bool>& running) const;
  [[nodiscard]] std::vector<Stay> stays(const Program& program,
                                        const std::vector<bool>& running) const;
  [[nodiscard]] std::vector<Transfer> queue(const Schedule& schedule, const Program& program) const;

  const Graph& graph_;
  const Bindings& sizes_;
  const Usage& usage_;
  const CostTable& costs_;
  const std::vector<Demand>& demands_;
  std::vector<Bytes> bytes_;  // By value; zero if it cannot be offloaded. Empty without a link.
  // Made by the first place().
  mutable std::optional<Lowerer> lowerer_;
  mutable std::vector<Bytes> allocated_bytes_;
};

// The size of the largest storage that could be offloaded.
Bytes largest_offloadable(const Graph& graph, const Bindings& sizes);

}  // namespace lowtide
